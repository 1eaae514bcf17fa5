"""One run from start to end: check, connect, run the phases and their barriers, and clean up."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
import pickle
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from curator_exec._authoring.context import RunInfo
from curator_exec._driver import hooks
from curator_exec._driver.changes import Description, changes, describe_pipeline, phase_to_redo
from curator_exec._driver.engine import Connection
from curator_exec._driver.inputs import InputReader, Inputs
from curator_exec._driver.interrupts import interruptible, orderly_sigterm
from curator_exec._driver.options import RunOptions
from curator_exec._driver.outputs import Batch, in_input_order, opened
from curator_exec._driver.phase import Outputs
from curator_exec._driver.sources import Claims, SourceTracker
from curator_exec._driver.stats import StatsCollector, new_result
from curator_exec._model.errors import UnsupportedError
from curator_exec._model.paths import PathUse
from curator_exec._planning.engine import Notice
from curator_exec._planning.paths import own_paths
from curator_exec._planning.registry import find_backend
from curator_exec._reporting.observer import Observer
from curator_exec._reporting.result import RunResult
from curator_exec._spec.spec import BarrierSpec, PhaseSpec, PipelineSpec
from curator_exec._util.identity import source_key
from curator_exec._util.scratch import scratch_folder
from curator_exec._worker.codec import dumps
from curator_exec._worker.ids import Ids

if TYPE_CHECKING:
    from curator_exec._driver.checkpoint import Checkpoint


class Run:
    """A pipeline with its inputs and options. Nothing starts until `execute` is iterated.

    Args:
        watch: For a `Pool`, whose inputs never block. It is called before each poll, and may raise.
        paths: Files of the caller's own, to be checked against the stages' paths.
    """

    def __init__(
        self,
        spec: PipelineSpec,
        inputs: Iterable[Any] | None,
        options: RunOptions,
        watch: Callable[[], None] | None = None,
        *,
        paths: Sequence[PathUse] = (),
    ) -> None:
        self._paths = paths
        self._backend = find_backend(options.backend)
        if missing := self._backend.missing():
            raise UnsupportedError(missing)
        spec = attrs.evolve(spec, has_source=inputs is None)
        self._spec, self._inputs, self._options, self._watch = spec, inputs, options, watch
        self._checkpoint: Checkpoint | None = None
        self._claims = Claims()
        self.result = new_result(spec, self._backend.name, os.urandom(8).hex())

    def collect(self) -> RunResult:
        """Run to the end, and put the outputs in the result."""
        self.result.outputs = in_input_order(list(self.execute()))
        return self.result

    def execute(self, *, streaming: bool = False) -> Generator[Batch, None, None]:
        """Yields outputs with their ids, as they finish. Closing it stops the run."""
        options = self._options
        observer = Observer(
            self.result, progress=options.progress, report=options.report, streaming=streaming
        )
        self._stats = StatsCollector(self.result, observer)
        try:
            with contextlib.ExitStack() as stack:
                yield from self._execute(stack)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                observer.tell(self._how_to_resume())
            self._stats.close(error)
            raise
        self._stats.close(None)

    def _execute(self, stack: contextlib.ExitStack) -> Iterator[Batch]:
        spec, options = self._spec, self._options
        hooks.preflight(spec)
        stack.enter_context(own_paths(spec, *self._paths, *self._own_paths()))
        self._stats.observer.report_path_checked = True
        hooks.pack(spec)
        description = describe_pipeline(spec, exact=options.checkpoint_dir is not None)
        if options.checkpoint_dir is not None:
            self._open_checkpoint(options.checkpoint_dir, description, stack)
        inputs = None
        if self._inputs is not None:
            identify = functools.partial(source_key, key=options.key) if self._checkpoint else None
            inputs = Inputs(self._inputs, spec.stages[0].name, identify, never_blocks=bool(self._watch))
            stack.callback(inputs.close)
            if inputs.is_empty():
                return

        connection = Connection(self._backend, spec, options, self._stats, self._watch or (lambda: None))
        stack.callback(connection.close)
        stack.enter_context(orderly_sigterm())
        connection.check()
        run = RunInfo(
            run_id=self.result.run_id,
            stage="",
            fingerprint=description.fingerprint,
            work_dir=self._checkpoint.work_dir()
            if self._checkpoint
            else stack.enter_context(scratch_folder()),
            checkpointed=self._checkpoint is not None,
            resumed=bool(self._checkpoint and self._checkpoint.holds_work),
        )
        with interruptible():
            hooks.before_run(spec, run, self._checkpoint)
        connection.prepare(run.run_id)

        # A stream that is still open when the program ends must stop before the engine's own clean-up.
        atexit.register(stack.close)
        try:
            yield from self._phases(connection, inputs, stack)
        finally:
            atexit.unregister(stack.close)

        if self._checkpoint:
            self._checkpoint.forget_unseen()
        if not self._watch:
            writers = [stage.name for stage in spec.stages if self._claims.of(stage.name)]
            self._stats.observer.check_rows(writers, collected=options.collect)
        with interruptible():
            hooks.after_run(spec, run, self._claims, self._stats)

    def _own_paths(self) -> Iterator[PathUse]:
        if self._options.report is not None:
            yield PathUse(os.fspath(self._options.report), "file", argument="report")
        if self._options.checkpoint_dir is not None:
            yield PathUse(os.fspath(self._options.checkpoint_dir), "shared", argument="checkpoint_dir")

    def _open_checkpoint(
        self, folder: str | os.PathLike[str], now: Description, stack: contextlib.ExitStack
    ) -> None:
        from curator_exec._driver.checkpoint import Checkpoint

        checkpoint = self._checkpoint = stack.enter_context(contextlib.closing(Checkpoint(folder)))
        before = checkpoint.description()
        found = list(changes(before, now, self._spec)) if before else []
        on_change = self._options.on_change if checkpoint.holds_work else "redo"
        first_void = phase_to_redo(found, on_change, checkpoint.folder)
        checkpoint.bind(now, first_void)
        if found and checkpoint.holds_work:
            then = (
                "the old work is kept"
                if first_void is None
                else 'what that affects is done again (on_change="keep" would keep it)'
            )
            self._stats.notice(Notice(f"{'; '.join(change.text for change in found)}: {then}"))

    def _phases(
        self,
        connection: Connection,
        inputs: Inputs | None,
        stack: contextlib.ExitStack,
    ) -> Iterator[Batch]:
        digest, tasks, suffixes = None, list[Any](), list[tuple[int, ...]]()
        for position, phase in enumerate(self._spec.phases):
            for repeat in itertools.count():
                number = position + repeat / (
                    repeat + 1
                )  # In the checkpoint, repeats lie between two phases.
                sources = SourceTracker(
                    self._checkpoint, self._claims, phase=number, before=digest, gathers=bool(phase.barrier)
                )
                if number:
                    inputs = Inputs(tasks, next(s for s in (*phase.steps, phase.barrier) if s).name)
                reader = InputReader(inputs, sources, suffixes)
                outputs = self._outputs(connection, phase, reader, sources)
                try:
                    for ids, items in stack.enter_context(contextlib.closing(outputs)):
                        if phase.barrier:
                            sources.gather(ids, items)
                        else:
                            yield opened(ids, items, self._spec.stages[-1].name, connection.policy, sources)
                finally:
                    if not number:
                        self._stats.skipped(sources.skipped)
                if phase.barrier is None:
                    return
                tasks, digest = self._regroup(number, phase.barrier, sources), sources.digest
                repeats, suffixes = hooks.repeats(phase.barrier, tasks), []
                if phase.barrier.branch:
                    suffixes, tasks = [suffix for suffix, _ in tasks], [task for _, task in tasks]
                if not repeats:
                    break
        if self._options.collect:
            yield Ids((), range(len(tasks))), tasks

    def _outputs(
        self,
        connection: Connection,
        phase: PhaseSpec,
        reader: InputReader,
        sources: SourceTracker,
    ) -> Generator[Outputs, None, None]:
        if phase.steps:
            resumed = bool(self._checkpoint and self._checkpoint.holds_work)
            yield from connection.run_phase(phase, reader, sources, resumed=resumed)
        while not reader.exhausted:  # A barrier with no stage before it gets the inputs as they are.
            if (bundle := reader.draw(10_000)) and bundle.ids[0]:
                yield bundle.ids, bundle.payload.items
            elif reader.paused:
                time.sleep(0.005)

    def _regroup(self, number: float, barrier: BarrierSpec, sources: SourceTracker) -> list[Any]:
        if self._checkpoint and (stored := self._checkpoint.regrouped(number, sources.digest)):
            return list(pickle.loads(stored))
        with interruptible():
            tasks = hooks.regroup(barrier, sources.gathered, self._stats)
        if self._checkpoint:
            with hooks.blamed_on(barrier.name, "regroup"):
                self._checkpoint.record_regrouped(number, sources.digest, dumps(tasks))
        return tasks

    def _how_to_resume(self) -> str:
        if self._checkpoint:
            return (
                f"stopped. Finished work is kept in {self._checkpoint.folder}: run the same command to resume"
            )
        return "stopped. To be able to resume, run with checkpoint_dir=FOLDER (--checkpoint-dir FOLDER)"
