"""The classes that users subclass."""

from __future__ import annotations

import abc
import copy
import dataclasses
import inspect
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, SupportsIndex, TypeAlias, TypeVar

import attrs

from curator_exec._authoring import settings
from curator_exec._authoring.context import NodeInfo, RunInfo, WorkerInfo
from curator_exec._authoring.preview import PreviewInfo
from curator_exec._model import rules
from curator_exec._model.paths import PathUse
from curator_exec._model.settings import Placement, Resources
from curator_exec._util import checks
from curator_exec._util.functions import is_async, is_generator

In = TypeVar("In")
Out = TypeVar("Out")
_Slot: TypeAlias = Out | Iterator[Out] | AsyncIterator[Out] | None


class _CheckedOnConstruction(abc.ABCMeta):
    if not TYPE_CHECKING:  # An editor would offer these arguments in place of each stage's own.

        def __call__(cls, *args, **kwargs):
            stage = super().__call__(*args, **kwargs)
            stage._check()
            return stage

    @property
    def __signature__(cls) -> inspect.Signature:
        """That of the class's `__init__`, for `help` and for a notebook's hints."""
        if (init := cls.__init__) is object.__init__:  # type: ignore[misc]
            return inspect.Signature()
        return inspect.Signature(list(inspect.signature(init).parameters.values())[1:])


def _new_with_changes(cls: type[Stage], changes: Mapping[str, Any]) -> Stage:
    stage = object.__new__(cls)
    settings.apply_changes(stage, changes)
    return stage


class Stage(metaclass=_CheckedOnConstruction):
    """What processing stages, barriers and composites have in common."""

    _is_base = True
    name: str | None = None

    def params(self) -> Mapping[str, Any]:
        """The values that decide this stage's results. A checkpoint refuses to resume if they change.

        By default: the stage's public fields, less the settings that only say how it runs.
        """
        names: Iterable[str] = vars(self)
        cls: type = type(self)
        if attrs.has(cls):
            names = [field.name for field in attrs.fields(cls) if field.init]
        elif dataclasses.is_dataclass(self):
            names = [field.name for field in dataclasses.fields(self) if field.init]
        return {n: getattr(self, n) for n in names if not n.startswith("_") and n not in rules.FIELDS}

    def for_preview(self, preview: PreviewInfo) -> Stage | None:
        """What `Pipeline.preview` runs in this stage's place: by default, the stage itself.

        A stage that writes returns a copy that does not, or None if writing is all that it does.
        """
        return self

    def _default_name(self) -> str:
        return type(self).__name__

    def _check(self) -> None:
        settings.refuse(self, checks.attribute_problems(self, name=rules.NAME))

    def _changed(self, changes: Mapping[str, Any]) -> Self:
        changed = copy.copy(self)
        settings.apply_changes(changed, changes)
        changed._check()
        return changed

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # Slotted attrs and dataclass stages save only their fields, which would lose what `with_` set.
        reduced = super().__reduce_ex__(protocol)
        changes = getattr(self, settings.CHANGES, None)
        if not changes or type(self).__reduce__ is not object.__reduce__:
            return reduced
        return (_new_with_changes, (type(self), changes), *reduced[2:])


class RunnableStage(Stage):
    """A stage whose own code runs: a processing stage or a barrier."""

    _is_base = True

    def inputs(self) -> Sequence[str]:
        """The fields that this stage reads. One that no earlier stage adds is refused, if they all name theirs."""
        return ()

    def outputs(self) -> Sequence[str] | None:
        """The columns that this stage adds, or None if they cannot be known beforehand."""
        return None

    def preflight(self) -> None:
        """Runs on the driver before any cluster is started. Raise to refuse the run; change nothing."""

    def declared_paths(self) -> Iterable[PathUse]:
        """The paths that this stage reads and writes. It is called on the driver after `preflight`."""
        return ()

    def before_run(self, run: RunInfo) -> None:
        """Runs on the driver once the plan is known to fit. What it stores on `self` reaches workers."""

    def after_run(self, run: RunInfo) -> None:
        """Runs on the driver after every task has ended, unless the run failed or was stopped."""

    def _async_problems(self) -> list[str]:
        hooks = [
            h for h in ("preflight", "before_run", "after_run", "regroup") if is_async(getattr(self, h, None))
        ]
        return [f"{hook} is async, but runs on the driver: make it a plain method" for hook in hooks]


class ProcessingStage(RunnableStage, Generic[In, Out]):
    """A stage that works on one task, or one batch of tasks, at a time. Define `process` or `process_batch`.

    Plain classes, dataclasses and attrs classes all work. The methods that run on workers may be `async def`. A task
    arrives equal to what was sent, and the stage may change it, but must not change an object after returning or
    yielding it. A call's outputs count all or not at all.

    Each setting below is a class attribute, a keyword of `with_` and a keyword of `@stage(...)`. In a class,
    `num_workers` and `num_workers_per_node` are methods. A bad value raises `SpecError` when the stage is made.

    Attributes:
        name: Its name in reports and in `--set`. By default the class's, with `_2` and so on for repeats.
        batch_size: How many tasks `process_batch` gets. It gets fewer at the end of the input, after a failure, and
            sometimes inside a `Branch`.
        resources: What each worker reserves.
        min_workers: The fewest workers of a pool that grows while tasks wait. By default 1.
        max_workers: The most workers of such a pool. By default as many as fit.
        initial_workers: How many it starts with. By default the minimum.
        labels: The labels that a node must have. A value may also be "!a", "in(a,b)" or "!in(a,b)".
        placement: Further rules about the nodes, as a `Placement`.
        env: Environment variables for the workers.
        max_calls: A process gets no more calls than this. It then tears down, and a new one runs `setup`. Retries do
            not count.
        concurrency: How many calls each worker has in flight: on one event loop for an async stage (by default 32), or
            on threads for a plain one (by default 1). A call keeps its place while it waits for a retry.
        rate_limit: How many calls start each second over all workers, retries included. They are evenly spaced, so no
            second has more than 1.2 times as many. Each stage has its own limit, even if two call one server.
        retries: How many more attempts follow an exception or a timeout, each on a fresh copy of the input. A worker's
            death is always retried, and a task fails after it has killed four.
        retry_backoff_s: The wait before the first retry. It doubles each time, up to 30 seconds.
        timeout_s: How long a call may take. A generator is one call. A plain stage then runs in a child process, which
            is killed; actor handles cannot be sent to it. An async call is cancelled. A thread is interrupted when it
            next runs Python code, and its process is then replaced without `teardown`.
        on_error: "raise" ends the run with `StageError`. "skip" lists the task in the run's `failures`, and goes on.
        max_failures: The run ends when the stage has skipped more tasks than this.
        fan_out: Whether the next stage gets workers of its own. It is true for a generator, and never changes results.
    """

    _is_base = True
    resources: Resources = Resources()
    batch_size: int = 1
    min_workers: int | None = None
    max_workers: int | None = None
    initial_workers: int | None = None
    max_calls: int | None = None
    concurrency: int | None = None
    rate_limit: float | None = None
    retries: int = 0
    retry_backoff_s: float = 0.1
    on_error: Literal["raise", "skip"] = "raise"
    max_failures: int | None = None
    timeout_s: float | None = None
    labels: Mapping[str, str] | None = None
    placement: Placement | None = None
    env: Mapping[str, str] | None = None
    fan_out: bool | None = None
    # For a generator that yields the same outputs whenever it is given the same task. See `_worker.pausing`.
    _can_pause = False

    def num_workers(self) -> int | None:
        """The size of a fixed pool. If that many workers cannot fit, the run raises `CapacityError`."""
        return None

    def num_workers_per_node(self) -> float | None:
        """How many workers each eligible node gets if it has room. No node ever gets more.

        A node is eligible if, when empty, it has the labels and resources for one worker. The run says where fewer fit.
        A fraction such as 0.5 puts one worker on that share of the nodes, rounded up.
        """
        return None

    def setup_on_node(self, node: NodeInfo) -> Awaitable[None] | None:
        """Runs once per node and run, before any worker there. What it stores on `self` is discarded."""

    def setup(self, worker: WorkerInfo) -> Awaitable[None] | None:
        """Runs once per worker process, before its first task.

        If it fails, it is tried on a few new workers before the run ends.
        """

    def process(self, task: In) -> _Slot[Out] | Awaitable[Out | None]:
        """Return one task, return None to drop it, or yield any number of tasks."""
        raise NotImplementedError

    def process_batch(self, tasks: list[In]) -> Iterable[_Slot[Out]] | Awaitable[Iterable[_Slot[Out]]]:
        """Return one result for each task, in order: a task, None or a generator. Any other number ends the run."""
        return [self.process(task) for task in tasks]  # type: ignore[misc]

    def teardown(self) -> Awaitable[None] | None:
        """Runs once after each successful `setup`, unless the worker crashed or timed out.

        It also runs after an error or Ctrl-C. If a call is still going three seconds after that, it runs beside the
        call. If it fails, so does the run.
        """

    def with_(self, **changes: Any) -> Self:
        """A copy with changed settings. A kind of sizing replaces the earlier kind."""
        return self._changed(settings.merged_changes(self, changes))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in rules.SIZING_METHODS and not callable(value):
            settings.refuse(self, [settings.method_only(name, value)])
        super().__setattr__(name, value)

    def _batches(self) -> bool:
        return type(self).process_batch is not ProcessingStage.process_batch

    def _is_async(self) -> bool:
        return is_async(self.process_batch if self._batches() else self.process)

    def _yields(self) -> bool:
        return not self._batches() and is_generator(self.process)

    def _check(self) -> None:
        settings.read_settings(self)
        problems = self._async_problems()
        if not self._batches() and type(self).process is ProcessingStage.process:
            problems.append("define process(self, task) or process_batch(self, tasks)")
        settings.refuse(self, problems)


class Barrier(RunnableStage, Generic[In, Out]):
    """A stage that waits for all earlier tasks, and sees them at once.

    `regroup` runs on the driver, so the tasks should be small: paths or counts, and not documents.
    """

    _is_base = True

    @abc.abstractmethod
    def regroup(self, tasks: list[In]) -> Iterable[Out]:
        """Turn all of the phase's outputs, in input order, into the next phase's inputs."""

    def runs_phase_again(self, outputs: list[Out]) -> bool:
        """Whether these outputs of `regroup` go through the same phase again, instead of on to the next."""
        return False

    def can_reuse(self, outputs: list[Out]) -> bool:
        """Whether a resumed run may go on from these stored outputs of `regroup`. If not, all from here on is redone."""
        return True

    def _check(self) -> None:
        super()._check()
        settings.refuse(self, self._async_problems())

    def with_(self, **changes: Any) -> Self:
        """A copy with another `name`."""
        settings.refuse(
            self,
            [
                f"{k}={v!r}: a barrier has no workers; only name can change"
                for k, v in changes.items()
                if k != "name"
            ],
        )
        return self._changed(changes)
