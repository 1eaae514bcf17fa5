"""The base of the global steps, and the stages and barriers that one stands for.

    SetAside -> Start -> Work -> Advance -> Emit
                          ^--------'

Only the names of files cross the barriers. NumPy is imported when there is work for it.
"""

from __future__ import annotations

import abc
import contextlib
import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import attrs

from curator_exec import (
    Barrier,
    CompositeStage,
    PathUse,
    PreviewInfo,
    ProcessingStage,
    RunInfo,
    SpecError,
    WorkerInfo,
    storage,
)
from curator_exec.toolkit import checks, masked
from curator_exec_stages._base.exchange.folder import Folder
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.rounds import Done, Job, Program, Rounds
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._base.reading import ReadPieces
from curator_exec_stages._base.storage import Options
from curator_exec_stages._base.text_stage import checked_batch
from curator_exec_stages._base.writing import DocumentWriter, batch_name
from curator_exec_stages._documents.batch import DocumentBatch, renamed


def absolute_if_path(path: Any) -> Any:
    """A path or URL made absolute. Anything else is left for the checks to name."""
    return storage.locate(path).path if isinstance(path, os.PathLike) or checks.TEXT.test(path) else path


@attrs.define(kw_only=True, slots=False)
class GlobalStage(CompositeStage):
    """A stage that needs all rows before it can pass any on."""

    _is_base = True
    _kind: ClassVar[str] = "exchange"  # Names the folder of work files.
    _job_modules: ClassVar[Sequence[str]] = (f"{__package__}.reducing",)  # What its workers will import.

    work_dir: str | os.PathLike[str] | None = attrs.field(default=None, converter=absolute_if_path)
    storage_options: Options = attrs.field(default=None, repr=False)
    name: str | None = None
    _preview: PreviewInfo | None = attrs.field(default=None, init=False, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        owner = f"stage {self._label!r}"
        storage.locate(".", self.storage_options, owner=owner)  # It checks the options.
        if problems := list(self._problems()):
            raise SpecError(*(f"{owner}: {problem}" for problem in problems))

    def decompose(self) -> Sequence[Any]:
        frozen = copy.copy(self)
        return [kind(frozen) for kind in self._steps()]

    def for_preview(self, preview: PreviewInfo) -> Self:
        changed = copy.copy(self)
        changed.work_dir, changed._preview = None, preview
        return changed

    @property
    def _label(self) -> str:
        return self.name or type(self).__name__

    def _problems(self) -> Iterator[str]:
        rule = checks.Rule(checks.TEXT.test, "a folder or an object-store URL")
        yield from checks.attribute_problems(self, work_dir=checks.optional(rule))

    def _steps(self) -> Sequence[type[Step]]:
        return SetAside, Start, Work, Advance, Emit

    def _fields(self) -> Sequence[str]:
        """The fields that it reads."""
        return ()

    def _outputs(self) -> Sequence[str] | None:
        """The fields that it adds, or None if they cannot be known beforehand."""
        return ()

    @abc.abstractmethod
    def _params(self) -> Mapping[str, Any]:
        """The arguments that decide its results."""

    def _emit_params(self) -> Mapping[str, Any]:
        """The arguments that only `_emit` depends on. After a change to them, the rounds need not be run again."""
        return {}

    def _before_run(self, run: RunInfo) -> None:
        """On the driver. What it stores on the stage reaches `_index`."""

    @abc.abstractmethod
    def _index(self, store: Store, batch: DocumentBatch) -> Part:
        """On a worker: store a batch, and what the jobs will need to know about it."""

    @abc.abstractmethod
    def _program(self, parts: Sequence[Any]) -> Program[list[Any]]:
        """On the driver: the rounds of jobs, and then the tasks for `_emit`."""

    def _emit(self, store: Store, task: Any) -> DocumentBatch | Iterator[DocumentBatch] | None:
        """On a worker: rows for the next stage. A stage with a last step of its own need not define it."""
        raise NotImplementedError


class Step:
    """One of the stages or barriers that a `GlobalStage` stands for."""

    suffix: ClassVar[str]
    _folder: Folder

    def __init__(self, stage: GlobalStage) -> None:
        self._stage = stage
        self.name = None if stage.name is None else self._default_name()

    def _default_name(self) -> str:
        return self._stage._label + self.suffix

    @property
    def _work_dir(self) -> str | None:
        return self._stage.work_dir and os.fspath(self._stage.work_dir)  # type: ignore[return-value]

    def params(self) -> Mapping[str, Any]:
        where = self._work_dir
        return {**self._stage._params(), "work_dir": where and masked(where)}

    def outputs(self) -> Sequence[str] | None:
        return ()

    def before_run(self, run: RunInfo) -> None:
        self._folder = Folder.find(run, self._stage._kind, self._work_dir, self._stage.storage_options)


class OnWorkers(Step):
    """A step that workers run."""

    @property
    def _preload(self) -> Sequence[str]:
        """Each phase has new workers, which would all import these again."""
        return type(self._stage).__module__, *self._stage._job_modules

    def setup(self, worker: WorkerInfo) -> None:
        self._folder.check_shared(worker.node_id)


class _Cleanup(contextlib.ExitStack):
    """What the driver undoes after the run. A worker's copy is empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cleanup, ()


def refuse_skipping(stage: ProcessingStage[Any, Any]) -> None:
    """For the `preflight` of a step whose tasks bear on all rows."""
    if stage.on_error == "skip":
        raise SpecError(
            f'stage {stage.name or stage._default_name()!r}: on_error="skip": other rows depend on every one '
            "of its tasks, so leaving one out would lose rows or let duplicates through"
        )


def _input_stays(run: RunInfo) -> bool:
    """Whether the input files can stand in for a copy of their rows in the run's own folder.

    That folder is on this machine, so all work is. But a checkpoint outlasts the run, and the user's code may remove
    a file that it takes to be done with, once it has been handed that file's rows.
    """
    others = (*run.earlier_stages, *run.later_stages)
    are_ours = all(kind.__module__.startswith("curator_exec_stages.") for kind in others)
    is_read = run.earlier_stages[-1:] == (ReadPieces,)
    return are_ours and is_read and issubclass(others[-1], DocumentWriter) and not run.checkpointed


class SetAside(OnWorkers, ProcessingStage[DocumentBatch, Part]):
    """Stores each batch."""

    suffix = ".index"

    def __init__(self, stage: GlobalStage) -> None:
        super().__init__(stage)
        self._cleanup = _Cleanup()

    def inputs(self) -> Sequence[str]:
        return self._stage._fields()

    def declared_paths(self) -> Iterator[PathUse]:
        if self._work_dir:
            yield PathUse(
                self._work_dir,
                "shared",
                argument="work_dir",
                storage_options=self._stage.storage_options,
                guard=lambda: self._cleanup,
            )

    def before_run(self, run: RunInfo) -> None:
        super().before_run(run)
        self._folder.prepare(run, self._work_dir, self._cleanup)
        if not self._work_dir and _input_stays(run):
            self._folder = attrs.evolve(
                self._folder, store=attrs.evolve(self._folder.store, refers_to_input=True)
            )
        self._stage._before_run(run)

    def process(self, task: DocumentBatch) -> Part:
        checked_batch(task)
        # Task ids start again after a barrier, so the name must take over what they say about splits.
        return self._stage._index(self._folder.store, renamed(task, batch_name(task)))


class _Plans(Step):
    def before_run(self, run: RunInfo) -> None:
        super().before_run(run)
        self._rounds = Rounds(self._folder.store, self._stage._program)


class Start(_Plans, Barrier[Any, Any]):
    """Fixes the order of all rows, and plans the first round."""

    suffix = ".plan"

    def regroup(self, tasks: list[Any]) -> list[Any]:
        return self._rounds.start(tasks) if tasks else []


class Work(OnWorkers, ProcessingStage[Any, Any]):
    """Runs the jobs of every round. A program that needs none has given its value instead, which passes by."""

    suffix = ".exchange"

    def preflight(self) -> None:
        refuse_skipping(self)

    def process(self, task: Any) -> Any:
        return task.run(self._folder.store) if isinstance(task, Job) else task


class Advance(_Plans, Barrier[Any, Any]):
    """Plans the next round, or ends the rounds."""

    suffix = ".next_round"

    def regroup(self, tasks: list[Any]) -> list[Any]:
        return self._rounds.advance(tasks) if tasks and isinstance(tasks[0], Done) else tasks

    def runs_phase_again(self, outputs: list[Any]) -> bool:
        return bool(outputs) and isinstance(outputs[0], Job)


class Emit(OnWorkers, ProcessingStage[Any, DocumentBatch]):
    """Reads rows back for the stages that follow, and fuses with them."""

    suffix = ""

    def params(self) -> Mapping[str, Any]:
        return {**super().params(), **self._stage._emit_params()}

    def outputs(self) -> Sequence[str] | None:
        return self._stage._outputs()

    def process(self, task: Any) -> DocumentBatch | Iterator[DocumentBatch] | None:
        return self._stage._emit(self._folder.store, task)
