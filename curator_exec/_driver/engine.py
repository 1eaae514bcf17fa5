"""The driver's connection to a backend: it opens the engine, checks the plan and runs phases on it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence

import attrs

from curator_exec._driver import hooks
from curator_exec._driver.failures import FailurePolicy
from curator_exec._driver.inputs import InputReader
from curator_exec._driver.options import RunOptions
from curator_exec._driver.phase import Outputs, Phase, RunContext
from curator_exec._driver.sources import SourceTracker
from curator_exec._driver.stats import StatsCollector
from curator_exec._planning.backend import Backend
from curator_exec._planning.engine import Notice, PhasePlan
from curator_exec._planning.fit import check_fit, fit_notes
from curator_exec._planning.registry import refuse_unsupported
from curator_exec._spec.spec import PhaseSpec, PipelineSpec
from curator_exec._worker.node_check import SharedPath
from curator_exec._worker.step_runner import StepRunner


class Connection:
    """One run on one backend. Call `check`, `prepare`, and then `run_phase` for each phase.

    Args:
        watch: Called before each poll of the engine. It may raise to end the run.
    """

    def __init__(
        self,
        backend: Backend,
        spec: PipelineSpec,
        options: RunOptions,
        stats: StatsCollector,
        watch: Callable[[], None],
    ) -> None:
        self._backend, self._spec, self._options = backend, spec, options
        self._stats, self._watch = stats, watch
        self.policy = FailurePolicy(spec, stats)
        self._engine = backend.open(spec, options.address, options.verbose)

    def check(self) -> None:
        """Translate the pipeline for the cluster, and refuse it if it cannot run there."""
        spec, cluster, notice = self._spec, self._engine.cluster(), self._stats.notice
        plan = self._plan = self._backend.translate(spec, cluster)
        refuse_unsupported(self._backend, plan, spec, cluster)
        spec = self._spec = plan.applied_to(spec)
        if not self._backend.single_process:
            check_fit(spec, cluster)
            for step, text in fit_notes(spec, cluster):
                notice(Notice(f"stage {step.name!r} {text}"), aloud=bool(step.settings.sizing))
        if plan.reason:
            notice(Notice(f"scheduled by {plan.scheduler}: {plan.reason}"), aloud=False)
        for step, planned in zip(spec.steps, plan.steps, strict=True):
            for note in planned.notes:
                if note.kind == "approximate":
                    notice(Notice(f"stage {step.name!r}, {note.setting}: {note.text}"))

    def prepare(self, run_id: str, shared: Sequence[SharedPath]) -> None:
        """Pack the stages for the workers, as they are after `before_run`."""
        self._assignments = hooks.assignments(self._spec, run_id, self._options, shared, self._backend)

    def run_phase(
        self, phase: PhaseSpec, reader: InputReader, sources: SourceTracker, *, resumed: bool
    ) -> Generator[Outputs, None, None]:
        """Yields the outputs of the phase's last step. `resumed` says that a checkpoint holds finished work."""
        keeps_outputs = self._options.collect or phase.barrier is not None
        runners = [
            StepRunner(
                assignment=attrs.evolve(
                    self._assignments[step.index],
                    discards=step is phase.steps[-1] and not keeps_outputs,
                    finished=sources.finished_keys() if step.is_source else None,
                ),
                position=position,
                batch_sizes=tuple(each.batch_size for each in phase.steps),
                echo=self._stats.observer.relay if self._backend.single_process else None,
            ).following(self._plan.steps[step.index])
            for position, step in enumerate(phase.steps)
        ]
        plan = PhasePlan(
            steps=[self._spec.steps[step.index] for step in phase.steps],
            plans=[self._plan.steps[step.index] for step in phase.steps],
            runners=runners,
            resumed=resumed,
            startup_timeout_s=self._options.startup_timeout_s,
            grace_s=self._options.grace_s,
        )
        context = RunContext(engine=self._engine, stats=self._stats, policy=self.policy, watch=self._watch)
        return Phase(context, plan, reader, sources).run()

    def close(self) -> None:
        """End every process of the run."""
        self._engine.close()
