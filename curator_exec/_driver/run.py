"""One run from start to end: check, connect, run the phases and their barriers, and clean up."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
import pkgutil
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import attrs

from curator_exec import persistence, storage
from curator_exec._authoring.context import RunInfo, TaskId
from curator_exec._authoring.stage import Stage
from curator_exec._driver import hooks
from curator_exec._driver.changes import PipelineIdentity, fingerprint
from curator_exec._driver.engine import Connection
from curator_exec._driver.incomplete import IncompleteOutputs
from curator_exec._driver.index import Index
from curator_exec._driver.inputs import InputReader, Inputs
from curator_exec._driver.interrupts import interruptible, orderly_sigterm
from curator_exec._driver.options import RunOptions
from curator_exec._driver.outputs import Batch, in_input_order, once_published, opened
from curator_exec._driver.phase import Outputs
from curator_exec._driver.provenance import sources_of
from curator_exec._driver.shares import Shares, check_divisible
from curator_exec._driver.sources import SourceTracker, owned
from curator_exec._driver.stats import StatsCollector, new_result
from curator_exec._identity.sources import SourceKeys
from curator_exec._model.errors import CuratorError, UnsupportedError
from curator_exec._model.paths import PathUse
from curator_exec._planning.engine import Notice
from curator_exec._planning.paths import OwnedPaths, own_paths
from curator_exec._planning.registry import find_backend
from curator_exec._reporting.observer import Observer
from curator_exec._reporting.result import RunResult
from curator_exec._spec.compiler import spec_of
from curator_exec._spec.spec import BarrierSpec, PhaseSpec, PipelineSpec, StageSpec
from curator_exec._util.scratch import scratch_folder
from curator_exec._worker.codec import Encoded, decode
from curator_exec._worker.dropped import WRITER
from curator_exec._worker.ids import Ids
from curator_exec._worker.stored_counts import CountsSum, packed

if TYPE_CHECKING:
    from curator_exec._driver.checkpoint import Checkpoint


class Run:
    """A pipeline with its inputs and options. Nothing starts until `execute` is iterated.

    Args:
        watch: For a `Pool`, whose inputs never block. It is called before each poll, and may raise.
        paths: Files of the caller's own, to be checked against the stages' paths.
        drop_log: For a preview. It gets the dropped rows, in place of the writer of `write_dropped`.
    """

    def __init__(
        self,
        spec: PipelineSpec,
        inputs: Iterable[Any] | None,
        options: RunOptions,
        watch: Callable[[], None] | None = None,
        *,
        paths: Sequence[PathUse] = (),
        drop_log: Stage | None = None,
    ) -> None:
        self._paths = paths
        self._backend = find_backend(options.backend, has_address=bool(options.address))
        if missing := self._backend.missing():
            raise UnsupportedError(missing)
        spec = attrs.evolve(
            spec, has_source=inputs is None, dropped_writer=_dropped_writer(options, drop_log)
        )
        self._spec, self._inputs, self._options, self._watch = spec, inputs, options, watch
        if options.shard:
            check_divisible(spec, inputs, options.shard)
        self._checkpoint: Checkpoint | None = None
        self._index = Index()
        self._why_incomplete = ""
        self.result = new_result(spec, self._backend.name, os.urandom(8).hex())

    def collect(self) -> RunResult:
        """Run to the end, and put the outputs in the result."""
        self.result.outputs = in_input_order(list(self.execute()))
        if self._why_incomplete:
            self.result.outputs = cast(list[Any], IncompleteOutputs(self._why_incomplete))
        return self.result

    def execute(self, *, streaming: bool = False) -> Generator[Batch, None, None]:
        """Yields outputs with their ids, as they finish. Closing it stops the run."""
        return once_published(self._observed(streaming))

    def _observed(self, streaming: bool) -> Generator[Batch, None, None]:
        options, self._returns_all = self._options, self._options.collect and not streaming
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
        paths = stack.enter_context(own_paths(spec, *self._paths, *self._own_paths(), shard=options.shard))
        self._shares = options.shard and Shares(options.shard, are_compared=paths.has_folder)
        hooks.pack(spec)
        stack.callback(self._index.close)
        if options.checkpoint_dir is not None:
            stack.enter_context(self._checkpointed())
        inputs = None
        if self._inputs is not None:
            is_identified = self._checkpoint or (self._shares and self._shares.are_compared)
            identify = SourceKeys(options.key) if is_identified else None
            inputs = Inputs(self._inputs, spec.stages[0].name, identify, never_blocks=bool(self._watch))
            stack.callback(inputs.close)
            if inputs.is_empty():
                return

        check = functools.partial(self._check_between_polls, paths)
        connection = Connection(self._backend, spec, options, self._stats, check)
        stack.callback(connection.close)
        stack.enter_context(orderly_sigterm())
        connection.check()
        run = RunInfo(
            run_id=self.result.run_id,
            stage="",
            pipeline=spec.name,
            inputs=paths.inputs(),
            sources=sources_of(spec, paths, self._inputs, inputs, options),
            fingerprint=fingerprint(spec),
            work_dir=self._checkpoint.work_dir()
            if self._checkpoint
            else stack.enter_context(scratch_folder()),
            checkpointed=self._checkpoint is not None,
            resumed=bool(self._checkpoint and self._checkpoint.holds_work),
            keeps_work=options.on_change == "keep",
            keeps_dropped=spec.dropped_writer is not None,
            shard=options.shard,
        )
        with interruptible():
            hooks.before_run(spec, run, self._index)
        if self._checkpoint:
            self._checkpoint.save(now=True)  # What the stages have revoked.
        connection.prepare(run.run_id, paths.shared)

        # A stream that is still open when the program ends must stop before the engine's own clean-up.
        atexit.register(stack.close)
        try:
            yield from self._phases(connection, inputs, stack)
        finally:
            atexit.unregister(stack.close)

        if self._checkpoint:
            self._index.forget_unmet()
            self._checkpoint.save(now=True)
        if options.write_dropped:
            self._stats.name_untraced_rows()
        if not self._watch:
            writers = [stage.name for stage in spec.stages if self._index.has_files(stage.name)]
            self._stats.observer.check_rows(writers, collected=options.collect)
        if self._shares:
            run = attrs.evolve(run, shares=self._shares.digests())
        with interruptible():
            hooks.after_run(spec, run, self._index, self._stats)

    def _own_paths(self) -> Iterator[PathUse]:
        if self._options.report is not None:
            yield PathUse(os.fspath(self._options.report), "file", argument="report")
        if self._options.checkpoint_dir is not None:
            yield PathUse(os.fspath(self._options.checkpoint_dir), "shared", argument="checkpoint_dir")

    @contextlib.contextmanager
    def _checkpointed(self) -> Iterator[None]:
        from curator_exec._driver.checkpoint import Checkpoint

        options = self._options
        identity = PipelineIdentity(self._spec, [options.checkpoint_dir, options.report])
        folder = storage.locate(options.checkpoint_dir, owner="checkpoint_dir")
        folder = folder / options.shard.label if options.shard else folder
        with contextlib.closing(Checkpoint(folder.path, self._index)) as checkpoint:
            verdict = identity.compare(
                checkpoint.identity,
                on_change=options.on_change,
                folder=checkpoint.folder,
                last_active=checkpoint.last_active,
                holds_work=checkpoint.holds_work,
            )
            checkpoint.bind(identity.record(), verdict.first_void)
            self._checkpoint = checkpoint
            for note in verdict.notes:
                self._stats.notice(Notice(note))
            try:
                yield
            except BaseException:
                with contextlib.suppress(CuratorError):  # The first error is the one to report.
                    checkpoint.note_end(identity.record(ended=True))
                raise
            checkpoint.note_end(identity.record(ended=True))

    def _check_between_polls(self, paths: OwnedPaths) -> None:
        paths.check()
        if self._checkpoint:
            self._checkpoint.lease.check()
        if self._watch:
            self._watch()

    def _phases(
        self, connection: Connection, inputs: Inputs | None, stack: contextlib.ExitStack
    ) -> Iterator[Batch]:
        digest, tasks, suffixes = None, list[Any](), list[tuple[int, ...]]()
        for position, phase in enumerate(self._spec.phases):
            for repeat in itertools.count():
                number = position + repeat / (repeat + 1)  # Repeats lie between two phases.
                keeps = bool(phase.barrier) or self._returns_all
                sources = SourceTracker(
                    self._checkpoint,
                    self._index,
                    phase=number,
                    before=digest,
                    keeps_outputs=keeps,
                    shares=self._shares,
                )
                if number:
                    inputs = Inputs(tasks, next(s for s in (*phase.steps, phase.barrier) if s).name)
                outputs = self._outputs(connection, phase, InputReader(inputs, sources, suffixes), sources)
                gathered: list[tuple[TaskId, Encoded]] = []
                try:
                    for ids, items in stack.enter_context(contextlib.closing(outputs)):
                        sources.keep(ids, items)
                        if phase.barrier:
                            gathered += zip(ids, map(owned, items), strict=True)
                        else:
                            yield opened(ids, items, self._spec.stages[-1].name, connection.policy, sources)
                finally:
                    self._stats.count_earlier(sources.earlier.total(), sources.without_counts)
                    if not number:
                        self._stats.skipped(sources.skipped)
                if phase.barrier is None:
                    if self._returns_all and sources.skipped:
                        yield self._earlier_outputs(sources)
                    return
                digest = sources.digest()
                found = itertools.chain(((n, decode(item)) for n, item in gathered), sources.stored_outputs())
                tasks = self._regroup(number, digest, phase.barrier, found)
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

    def _earlier_outputs(self, sources: SourceTracker) -> Batch:
        """The outputs of the skipped sources. If any are lacking, the run goes on, but it has no `outputs`."""
        if sources.without_outputs:
            self._why_incomplete = (
                f"{sources.without_outputs:,} of its sources were finished by a run that did not store their "
                "outputs (stream(), collect=False, the command, or a release before 0.3.0)"
            )
            return [], []
        try:
            found = list(sources.stored_outputs())
        except Exception as error:  # Loading runs the code of the tasks' classes, which may raise anything.
            self._why_incomplete = f"the outputs that an earlier run stored cannot be loaded: {error!r}"
            return [], []
        return [task_id for task_id, _ in found], [task for _, task in found]

    def _regroup(
        self, number: float, digest: str, barrier: BarrierSpec, found: Iterable[tuple[TaskId, Any]]
    ) -> list[Any]:
        if self._checkpoint:
            if stored := self._index.regrouped(number, digest):
                with hooks.blamed_on(barrier.name, "regroup"):
                    tasks: list[Any] = persistence.loads(stored.outputs)
                if hooks.can_reuse(barrier, tasks):
                    self._stats.count_earlier(CountsSum(filter(None, [stored.counts])).total())
                    return tasks
            self._checkpoint.void_after(number)
        with interruptible():
            tasks, counters = hooks.regroup(barrier, found, self._spec.dropped_writer)
        self._stats.count(barrier.name, counters)
        for task_id, claim in counters.claims:
            self._index.claim(WRITER, claim, task_id, None)
        # The checkpoint vouches only for the files of sources, so a barrier that wrote dropped rows must run again.
        if self._checkpoint and not counters.claims:
            with hooks.blamed_on(barrier.name, "regroup"):
                self._checkpoint.add_regrouped(
                    number, digest, persistence.dumps(tasks), packed({barrier.name: counters})
                )
        return tasks

    def _how_to_resume(self) -> str:
        if self._checkpoint:
            return (
                f"stopped. Finished work is kept in {self._checkpoint.folder}: run the same command to resume"
            )
        return "stopped. To be able to resume, run with checkpoint_dir=FOLDER (--checkpoint-dir FOLDER)"


def _dropped_writer(options: RunOptions, writer: Stage | None) -> StageSpec | None:
    """Writing rows is the stage library's job, and the core does not import that."""
    if options.write_dropped is not None:
        writer = pkgutil.resolve_name("curator_exec_stages._base.dropped:DroppedRowsWriter")(
            options.write_dropped
        )
    return cast(StageSpec, spec_of(writer, WRITER, ())) if writer else None
