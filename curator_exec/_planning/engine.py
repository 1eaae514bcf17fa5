"""The contract between the driver and an engine. The driver owns meaning; the engine owns scheduling."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs

from curator_exec._authoring.context import TaskId
from curator_exec._model.cluster import Cluster
from curator_exec._planning.plan import StepPlan
from curator_exec._spec.spec import StepSpec
from curator_exec._worker.bundle import Account, Bundle
from curator_exec._worker.events import WorkerEvent
from curator_exec._worker.step_runner import StepRunner


@attrs.frozen
class Lost:
    """Some bundles with this `origin` may never arrive. The driver submits its tasks again."""

    origin: int


@attrs.frozen
class Notice:
    """Something that the user should be told. With `kept`, it also goes into the result's notes, once."""

    text: str
    kept: bool = True


@attrs.frozen(kw_only=True)
class StepLoad:
    """For the progress display: where the step with this index in the pipeline stands.

    Attributes:
        pending: Workers that are starting, or for which there is no room yet.
        waiting: What keeps it from starting, if anything does.
        held_back: It gets no work until the next step's queue has room.
    """

    step: int
    queued: int = 0
    pending: int = 0
    waiting: str | None = None
    held_back: bool = False


@attrs.frozen(eq=False)
class Processed:
    """The tasks `ids` have left the step at `position`. `produced` says what now waits at which position."""

    position: int
    ids: Sequence[TaskId]
    produced: Sequence[tuple[int, Sequence[TaskId]]]
    account: Account


@attrs.frozen
class Drained:
    """The engine holds no task, and will report nothing more."""


@attrs.frozen
class Handover:
    """The engine has stopped its workers and cannot go on. All that is unfinished goes to `run` instead.

    `run` is what `ScheduledEngine.start_phase` returned for the same phase.
    """

    run: PhaseRun


PhaseEvent = Bundle | Handover | WorkerEvent | Lost | Notice | StepLoad | Processed | Drained


@attrs.frozen(kw_only=True)
class PhasePlan:
    """The steps between two barriers. The three sequences have an entry for each.

    Attributes:
        steps: With the settings that their plans give them.
        runners: Each of a step's workers needs a copy of its runner.
        resumed: A checkpoint may hold all the work, so later steps need no workers until they get a task.
        startup_timeout_s: How long a step may wait for room before `CapacityError`.
        grace_s: How long a worker may take to tear down.
    """

    steps: Sequence[StepSpec]
    plans: Sequence[StepPlan]
    runners: Sequence[StepRunner]
    resumed: bool = False
    startup_timeout_s: float = 300
    grace_s: float = 60


class PhaseRun(abc.ABC):
    """One phase on an engine. The driver calls it from one thread, and only `poll` and `close` may wait.

    Each submitted bundle goes through the `StepRunner`s in order, and what the last returns comes out of `poll`:
    at least once, in any order.
    """

    CONCURRENT_BUNDLES: ClassVar[int] = 8
    """How many bundles a worker of a concurrent step should be given at once. The driver sizes them to fill its slots."""

    latency_s: float = 0.0
    """What it costs to move one bundle. The driver sizes bundles to hide that."""

    awaiting_nodes: Sequence[StepSpec] = ()
    """The steps that cannot start until the cluster has grown. The driver says so, and ends a wait that is too long."""

    window: int = 8
    """How many submissions may be under way. It is read anew for each, so it can follow the workers."""

    most_tasks: int | None = None
    """The most tasks that one submission may hold, if the engine has a limit."""

    pending_workers: Mapping[int, int] = {}
    """For the progress display: how many workers are not ready yet, by the step's index in the pipeline."""

    @abc.abstractmethod
    def submit(self, bundle: Bundle) -> None:
        """Take a bundle."""

    def settle(self, origin: int) -> None:  # noqa: B027
        """The driver has all that it needs of the submission with this `origin`."""

    @abc.abstractmethod
    def poll(self, timeout_s: float) -> Sequence[PhaseEvent]:
        """What has happened. Waits up to `timeout_s` if nothing has."""

    @abc.abstractmethod
    def close(self, grace_s: float) -> Sequence[PhaseEvent]:
        """Stop each worker's runner, whatever it is doing, and wait up to `grace_s`. Returns the last events.

        A worker that was ready, and has no "ended" or "died" event by then, counts as too slow in teardown.
        """


class QueueingPhaseRun(PhaseRun):
    """A phase that regroups tasks itself. It reports each step as `Processed`, and only outputs as bundles."""

    @abc.abstractmethod
    def wanted(self) -> int:
        """How many more inputs it has room for."""

    @abc.abstractmethod
    def flush(self) -> None:
        """The inputs have stalled. Until the next comes, run batches that are not full."""

    @abc.abstractmethod
    def end_input(self) -> None:
        """Nothing more will be submitted."""


class Engine(abc.ABC):
    """One run on an engine."""

    @abc.abstractmethod
    def cluster(self) -> Cluster:
        """The nodes as they are now."""

    @abc.abstractmethod
    def start_phase(self, phase: PhasePlan) -> PhaseRun:
        """Begin a phase. The one before it has been closed."""

    @abc.abstractmethod
    def close(self) -> None:
        """End every process of this run and release all that it holds."""

    def observe(self, metrics: Sequence[tuple[str, Mapping[str, str], float]]) -> None:  # noqa: B027
        """Publish gauges, each a name, tags and a value, if the engine has an exporter."""
