"""The queues of one phase, and the back-pressure between them."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from curator_exec._authoring.context import TaskId
from curator_exec._planning.bundle_size import BundleSizer
from curator_exec._scheduler.autoscaler import StepSnapshot
from curator_exec._scheduler.workers import WorkerPool
from curator_exec._worker.bundle import MOST_BYTES
from curator_exec._worker.coordinator import StepCoordinator
from curator_exec._worker.queues import StepQueue

_FEWEST_QUEUED = 8
_QUEUED_BYTES_PER_WORKER = 2 * MOST_BYTES
_TURN_TASKS, _TURN_BYTES = 200_000, 2**30  # What may wait for a step that has no worker until its turn comes.


@attrs.define(eq=False)
class StepState:
    """The queue, workers and counters of one step.

    Attributes:
        delivered: For each paused call, wherever its task is now: how many outputs it has given.
        awaits_turn: Set by the resource manager while the step has no room.
        expected_workers: Set by the resource manager: how many workers the queue should be able to feed.
        missing_workers, waiting: Set by the resource manager: what it lacks, and what it waits for.
    """

    pool: WorkerPool
    sizer: BundleSizer
    coordinator: StepCoordinator
    queue: StepQueue = attrs.field(factory=StepQueue)
    delivered: dict[TaskId, int] = attrs.field(factory=dict)
    running: int = 0
    consumed: int = 0
    awaits_turn: bool = False
    expected_workers: int = 1
    missing_workers: int = 0
    waiting: str | None = None

    @property
    def backlog(self) -> int:
        """The tasks that are queued or running."""
        return self.queue.tasks + self.running

    @property
    def capacity(self) -> int:
        """How many tasks may wait."""
        size = max(self.sizer.size, self.pool.step.first_credit)
        usual = max(_FEWEST_QUEUED, 2 * size * max(self.pool.size, self.expected_workers))
        return max(usual, _TURN_TASKS) if self.awaits_turn else usual

    @property
    def full(self) -> bool:
        """Whether what comes before must pause."""
        most_bytes = _TURN_BYTES if self.awaits_turn else _QUEUED_BYTES_PER_WORKER * max(1, self.pool.size)
        enough = self.queue.tasks >= self.pool.step.batch_size * (self.pool.size + 1)
        return self.queue.tasks >= self.capacity or (enough and self.queue.nbytes >= most_bytes)


class PhaseState:
    """The steps of one phase, and what is known about its inputs."""

    def __init__(self, pools: Sequence[WorkerPool], latency_s: float) -> None:
        self.steps = [
            StepState(
                pool,
                BundleSizer(pool.step.batch_size, latency_s),
                StepCoordinator(pool.step.settings),
            )
            for pool in pools
        ]
        self.outputs = StepQueue()
        """The last step's outputs, until the driver has been given them."""
        self.input_ended = self.input_stalled = False
        self.following: int | None = None
        """How many more inputs will come, if that is known."""

    @property
    def wants_input(self) -> bool:
        """Whether more inputs may come, and there is room for them."""
        return not self.input_ended and not self.steps[0].full

    def queue_at(self, position: int) -> StepQueue:
        """The queue of a step or, behind the last, that of the outputs."""
        return self.steps[position].queue if position < len(self.steps) else self.outputs

    def is_fed(self, position: int) -> bool:
        """Whether more tasks may yet reach this step."""
        return not self.input_ended or any(step.backlog for step in self.steps[:position])

    def is_finished(self, position: int) -> bool:
        """Whether the step has nothing left to do."""
        return not self.steps[position].backlog and not self.is_fed(position)

    def is_held_back(self, position: int) -> bool:
        """Whether the next step's queue is full."""
        return position + 1 < len(self.steps) and self.steps[position + 1].full

    def is_starved_after(self, position: int) -> bool:
        """Whether a later step has tasks and no worker, and so may be waiting for this step's resources."""
        return any(step.queue.tasks and not step.pool.size for step in self.steps[position + 1 :])

    def can_send(self, position: int) -> bool:
        """Whether the step has work that a free worker could start now."""
        queue = self.steps[position].queue
        if not queue.tasks or self.is_held_back(position):
            return False
        if queue.tasks >= self.steps[position].pool.step.batch_size or queue.has_apart:
            return True
        return (self.input_ended or self.input_stalled) and not any(s.backlog for s in self.steps[:position])

    def snapshot(self, position: int, now: float) -> StepSnapshot:
        """What the autoscaler is told about a step."""
        step = self.steps[position]
        pool, batch, measured = step.pool, step.pool.step.batch_size, step.sizer.seconds_per_task
        at_work = [now - worker.since for worker in pool.workers.values() if worker.bundles]
        longest_s = max([*at_work, *(w.unfinished.seconds for w in pool.workers.values())], default=0)
        return StepSnapshot(
            now=now,
            ready=pool.states["ready"],
            starting=pool.coming,
            idle_s=[now - w.since for w in pool.workers.values() if w.state == "ready" and not w.bundles],
            busy_s=pool.busy_s + sum(at_work),
            startup_s=pool.startup_s,
            queued=step.queue.tasks,
            running=step.running,
            queue_capacity=step.capacity,
            bundle_size=step.sizer.size,
            batch_size=batch,
            measured=measured is not None,
            seconds_per_task=longest_s / batch if measured is None else measured,
            remaining=None if position or self.following is None else step.backlog + self.following,
            fed=self.is_fed(position),
            held_back=self.is_held_back(position),
        )
