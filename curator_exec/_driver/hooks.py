"""The stage code that runs on the driver, and the packing of stages for workers."""

from __future__ import annotations

import contextlib
import operator
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from curator_exec._authoring.context import Call, RunInfo, TaskId, active
from curator_exec._driver.failures import error_of
from curator_exec._driver.index import Index
from curator_exec._driver.options import RunOptions
from curator_exec._driver.stats import StatsCollector
from curator_exec._model import routes
from curator_exec._model.errors import CuratorError, SpecError
from curator_exec._planning.backend import Backend
from curator_exec._planning.paths import naming_outputs
from curator_exec._spec.spec import BarrierSpec, PipelineSpec, StageSpec
from curator_exec._worker.attempts import add_reports
from curator_exec._worker.codec import dumps
from curator_exec._worker.dropped import DropTracer, write_drops
from curator_exec._worker.faults import error_info, rows_in
from curator_exec._worker.messages import Assignment, StageCounters
from curator_exec._worker.node_check import NodeCheck, SharedPath
from curator_exec._worker.shipping import LocalCode


@contextlib.contextmanager
def blamed_on(stage: str, hook: str) -> Iterator[None]:
    """Turn an exception in a driver-side hook into a `StageError`."""
    try:
        yield
    except CuratorError:
        raise
    except Exception as error:
        raise error_of(error_info(stage, error, hook=hook)) from error


@contextlib.contextmanager
def _reporting() -> Iterator[Call]:
    """Collects what a stage reports inside the block."""
    active.call = call = Call()
    try:
        yield call
    finally:
        active.call = None


def preflight(spec: PipelineSpec) -> None:
    """Let each stage refuse the run."""
    for stage in spec.with_hooks:
        with blamed_on(stage.name, "preflight"), naming_outputs(spec):
            stage.stage.preflight()


def before_run(spec: PipelineSpec, run: RunInfo, index: Index) -> None:
    """Call each stage's hook, and take what it revokes out of the checkpoint."""
    for stage in spec.with_hooks:
        info = _as_seen_by(stage.name, spec, run, index.claims_of(stage.name))
        with blamed_on(stage.name, "before_run"), naming_outputs(spec), _reporting() as call:
            stage.stage.before_run(info)
        index.revoke(stage.name, (name for kind, name, _ in call.reports if kind == "revoke"))


def after_run(spec: PipelineSpec, run: RunInfo, index: Index, stats: StatsCollector) -> None:
    """Call each stage's hook, in pipeline order."""
    for stage in spec.with_hooks:
        counts = StageCounters() if stage is spec.dropped_writer else stats.of(stage.name)
        info = attrs.evolve(
            _as_seen_by(stage.name, spec, run, index.claims_of(stage.name)),
            failures=stats.failures,
            metrics=dict(counts.metrics),
            rows_in=counts.rows_in,
        )
        with blamed_on(stage.name, "after_run"):
            stage.stage.after_run(info)


def _as_seen_by(stage: str, spec: PipelineSpec, run: RunInfo, claims: Iterable[str]) -> RunInfo:
    claimed, notes = set(), {}
    for claim in claims:
        name, _, note = claim.partition("\0")
        claimed.add(name or claim)
        if name and note:
            notes[name] = note
    names = [each.name for each in spec.with_hooks]
    branch = spec.with_hooks[position := names.index(stage)].branch
    is_last = all(routes.apart(branch, later.branch) for later in spec.stages[position + 1 :])
    classes = tuple(type(each.stage) for each in spec.stages)
    return attrs.evolve(
        run,
        stage=stage,
        claimed=frozenset(claimed),
        notes=notes,
        is_last=is_last,
        earlier_stages=classes[:position],
        later_stages=classes[position + 1 :],
        follows_barrier=any(isinstance(each, BarrierSpec) for each in spec.stages[:position]),
    )


def repeats(barrier: BarrierSpec, outputs: list[Any]) -> bool:
    """Whether the barrier's outputs, as `regroup` gives them, go through its phase again."""
    with blamed_on(barrier.name, "runs_phase_again"):
        return barrier.stage.runs_phase_again(_own(barrier, outputs))


def can_reuse(barrier: BarrierSpec, outputs: list[Any]) -> bool:
    """Whether the barrier accepts the outputs that `regroup` gave in an earlier run."""
    with blamed_on(barrier.name, "can_reuse"):
        return barrier.stage.can_reuse(_own(barrier, outputs))


def _own(barrier: BarrierSpec, outputs: list[Any]) -> list[Any]:
    if barrier.branch:
        return [task for suffix, task in outputs if routes.takes(barrier.branch, suffix)]
    return outputs


def pack(spec: PipelineSpec) -> dict[str, bytes]:
    """Each processing stage's pickle, by name."""
    packed, problems = {}, []
    for stage in (stage for step in spec.steps for stage in step.stages):
        try:
            packed[stage.name] = dumps(stage.stage)
        except Exception as error:
            problems.append(
                f"stage {stage.name!r} cannot be sent to a worker: {error}. Create that object in setup()"
            )
    if problems:
        raise SpecError(*problems)
    return packed


def assignments(
    spec: PipelineSpec, run_id: str, options: RunOptions, shared: Sequence[SharedPath], backend: Backend
) -> list[Assignment]:
    """What the workers of each step are given."""
    code = LocalCode(os.getcwd()) if backend.single_process else LocalCode.gather()
    is_here = backend.single_process or backend.single_machine
    packed, key = pack(spec), dumps(options.key) if options.key else None
    return [
        Assignment(
            run_id=run_id,
            step=step.index,
            settings=tuple(stage.settings for stage in step.stages),
            stages=tuple(packed[stage.name] for stage in step.stages),
            code=code,
            node_check=None if is_here else NodeCheck.of(step, spec, shared),
            key=key,
            keep_failed=options.keep_failed,
            counts_by_source=options.checkpoint_dir is not None,
            dropped_writer=dumps(spec.dropped_writer.stage) if spec.dropped_writer else None,
            shard=options.shard,
        )
        for step in spec.steps
    ]


def regroup(
    barrier: BarrierSpec, gathered: Iterable[tuple[TaskId, Any]], dropped_writer: StageSpec | None
) -> tuple[list[Any], StageCounters]:
    """Call a barrier on a phase's outputs, in input order.

    Inside a branch it gets that branch's tasks, and the result is that of `routes.around_barrier`. The
    counters' claims are the files of the rows that it dropped.
    """
    started = time.monotonic()
    with blamed_on(barrier.name, "regroup"), _reporting() as call:
        found = sorted(gathered, key=operator.itemgetter(0))
        tasks = [task for task_id, task in found if routes.takes(barrier.branch, task_id)]
        counters = StageCounters(tasks_in=len(tasks), rows_in=sum(map(rows_in, tasks)))
        tracer = DropTracer(call, tasks) if dropped_writer else None
        outputs = [task for task in barrier.stage.regroup(tasks) if task is not None]
        claims = []
        if tracer and dropped_writer:
            for output in outputs:
                tracer.add_output(output)
            if drops := [some for own in tracer.drops([outputs]).values() for some in own]:
                claims = write_drops(dropped_writer.stage, barrier.name, (), drops)
    counters.tasks_out, counters.rows_out = len(outputs), sum(map(rows_in, outputs))
    counters.busy_s = time.monotonic() - started
    add_reports(counters, call, ())
    counters.claims = claims
    others = (pair for pair in found if not routes.takes(barrier.branch, pair[0]))
    return routes.around_barrier(barrier.branch, others, outputs) if barrier.branch else outputs, counters
