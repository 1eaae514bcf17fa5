"""Sizes a step's messages from what has been measured. Pure: a new measurement gives a new value."""

from __future__ import annotations

import math

import attrs

from curator_exec._worker.bundle import MOST_BYTES

MOST_TASKS = 10_000
MOST_IN_FLIGHT = 3
_SHORTEST_WORK_S, _LONGEST_WORK_S = 0.1, 5.0
_SHORTEST_BUDGET_S = 0.5
_MOST_DRIVER_S = 0.02  # More than a message costs the driver on any engine. Its latency is a bound too.
_USUAL_BYTES = 16 * 2**20
_FEW = 3  # Tasks that share a message even if that makes it larger than usual.
_RAMP = 32  # Messages start at one task, and grow by this factor at most, as early tasks may not be typical.
_MEMORY = 0.7  # How much of the measurements survives each new one.


@attrs.frozen
class Sample:
    """Some tasks, how long they took and what they gave."""

    tasks: float = 0
    seconds: float = 0
    outputs: float = 0
    output_bytes: float = 0

    def __add__(self, other: Sample) -> Sample:
        return Sample(*map(sum, zip(attrs.astuple(self), attrs.astuple(other), strict=True)))


@attrs.frozen
class BundleSizer:
    """How long a step's tasks take, and what follows from that.

    Attributes:
        size: How many tasks one message should hold.
        depth: How many messages a worker should hold, to have the next at hand while an answer travels.
        budget_s: How long a worker may spend on one message before it hands the rest back.
    """

    batch: int
    latency_s: float
    size: int = attrs.Factory(lambda self: self.batch, takes_self=True)
    depth: int = 1
    budget_s: float = _SHORTEST_BUDGET_S
    recent: Sample = Sample()
    largest: float = 0

    @property
    def seconds_per_task(self) -> float | None:
        """None until a task has finished."""
        return self.recent.seconds / self.recent.tasks if self.recent.tasks else None

    @property
    def outputs_per_task(self) -> float:
        """1 until a task has finished."""
        return self.recent.outputs / self.recent.tasks if self.recent.tasks else 1

    def after(self, sample: Sample, workers: int) -> BundleSizer:
        """With one more answer. A message should last while the driver serves each of its `workers` once."""
        if not sample.tasks:
            return self
        recent = Sample(
            self.recent.tasks * _MEMORY + sample.tasks,
            self.recent.seconds * _MEMORY + max(sample.seconds, 1e-6),
            self.recent.outputs * _MEMORY + sample.outputs,
            self.recent.output_bytes * _MEMORY + sample.output_bytes,
        )
        largest, each_s = max(self.largest, sample.tasks), recent.seconds / recent.tasks
        round_s = min(workers * min(self.latency_s, _MOST_DRIVER_S), _LONGEST_WORK_S)
        by_time = max(_SHORTEST_WORK_S, 2 * self.latency_s, round_s) / each_s
        each_bytes = max(recent.output_bytes / recent.tasks, 1)
        by_bytes = max(_USUAL_BYTES / each_bytes, min(_FEW, MOST_BYTES / each_bytes))
        size = int(min(by_time, by_bytes, largest * _RAMP, MOST_TASKS))
        size = max(self.batch, size - size % self.batch)
        work_s = size * each_s
        worth_hiding = self.latency_s > 0.002 * work_s
        depth = min(MOST_IN_FLIGHT, 1 + math.ceil(self.latency_s / work_s)) if worth_hiding else 1
        budget_s = max(_SHORTEST_BUDGET_S, 2 * round_s)
        return BundleSizer(self.batch, self.latency_s, size, depth, budget_s, recent, largest)
