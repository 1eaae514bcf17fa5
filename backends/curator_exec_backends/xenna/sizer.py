"""Decides how many workers each stage should have, from its bounds, its load and its measured speed. Pure."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Mapping, Sequence

import attrs
from cosmos_xenna.pipelines.private import resources
from cosmos_xenna.pipelines.private.autoscaling_algorithms import Estimate

from curator_exec.backend import Node
from curator_exec_backends.xenna.planner import Layout, Planner, view_of

_IDLE_INTERVALS = 5  # A stage with `min_workers` shrinks to the most that it could use in this many.
_TRANSIT_S = 0.06  # For this long a bundle counts as a stage's load without needing a worker.
_MEMORY = 0.9  # How much of a stage's measurements survives an interval that brings new ones.
_LEAST_GAIN = 1.05  # In throughput, for which a worker is taken from one stage and given to another.


@attrs.frozen(kw_only=True)
class StageSizing:
    """How one stage is sized.

    Attributes:
        is_pinned: Its workers go only where `start_on` has places for them.
        shrinks: It gives up idle workers even if no other stage wants their room.
    """

    needs: resources.Resources
    minimum: int
    initial: int
    maximum: int
    start_on: Mapping[str, int] = attrs.field(factory=dict)
    is_pinned: bool = False
    shrinks: bool = False
    bundles_at_once: int = 1


@attrs.define
class _Measured:
    """A stage's recent bundles, and its loads: the mean number of bundles in it or waiting for it, by interval.

    `work_s` is the part of a bundle's time that is spent in the stage itself, once a finished bundle has told.
    """

    bundles: float = 0
    seconds: float = 0
    outputs: float = 0
    work_s: float | None = None
    loads: deque[float] = attrs.field(factory=lambda: deque(maxlen=_IDLE_INTERVALS))

    def add(self, load: float, finished: Sequence[tuple[float, int]]) -> None:
        self.loads.append(load)
        if finished:
            self.bundles = self.bundles * _MEMORY + len(finished)
            self.seconds = self.seconds * _MEMORY + sum(max(seconds, 1e-6) for seconds, _ in finished)
            self.outputs = self.outputs * _MEMORY + sum(outputs for _, outputs in finished)

    def workers_for(self, load: float) -> int:
        work_s = 1 / self.speed if self.work_s is None else self.work_s
        return math.ceil(load * work_s / (work_s + _TRANSIT_S))

    @property
    def speed(self) -> float:
        return self.bundles / self.seconds if self.bundles else 1

    @property
    def fan_out(self) -> float:
        return self.outputs / self.bundles if self.outputs else 1


class Sizer:
    """For one pipeline. `view` is what Xenna is to know of the cluster."""

    def __init__(self, stages: Sequence[StageSizing], nodes: Sequence[Node]) -> None:
        needs = [stage.needs for stage in stages]
        self.view = view_of(nodes, needs)
        self._stages, self._planner = stages, Planner(needs, self.view)
        self._measured = [_Measured() for _ in stages]

    def start(self) -> Layout:
        """The first workers."""
        return self._planner.start([s.initial for s in self._stages], [s.start_on for s in self._stages])

    def measure(self, loads: Sequence[float], finished: Sequence[Sequence[tuple[float, int]]]) -> None:
        """Take in one interval: each stage's load, and the seconds and outputs of each bundle that it finished."""
        for stage, measured, load, bundles in zip(self._stages, self._measured, loads, finished, strict=True):
            at_once = stage.bundles_at_once
            measured.add(load / at_once, [(seconds / at_once, outputs) for seconds, outputs in bundles])

    def note_work(self, position: int, seconds: float) -> None:
        """Take in a stage's own time on one bundle. Xenna's figure includes waiting for other processes."""
        measured = self._measured[position]
        measured.work_s = seconds if measured.work_s is None else 0.8 * measured.work_s + 0.2 * seconds

    def resize(self, layout: Layout, *, may_remove: bool) -> Layout:
        """The workers to have next."""
        counts = [len(workers) for workers in layout]
        may_remove = may_remove and all(measured.bundles for measured in self._measured)
        bounds = [self._bounds(n, count, may_remove) for n, count in enumerate(counts)]
        for n, stage in enumerate(self._stages):
            if stage.is_pinned:
                with contextlib.suppress(RuntimeError):  # Other stages have taken its places.
                    wanted = [*counts[:n], bounds[n][1], *counts[n + 1 :]]
                    layout = self._planner.grow(layout, wanted, [each.start_on for each in self._stages])
                counts[n] = len(layout[n])
                bounds[n] = (min(counts[n], bounds[n][1]),) * 2
        kept = [min(count, most) for count, (_, most) in zip(counts, bounds, strict=True)]
        if counts == [most for _, most in bounds]:
            return layout
        estimates = [Estimate(measured.speed, measured.fan_out) for measured in self._measured]
        best = self._planner.rebalance(layout, bounds, estimates)
        then = [len(workers) for workers in best]
        takes = any(new < old for new, old in zip(then, kept, strict=True))
        if takes and self._throughput(then) < _LEAST_GAIN * self._throughput(kept):
            bounds = [(count, most) for count, (_, most) in zip(kept, bounds, strict=True)]
            return self._planner.rebalance(layout, bounds, estimates)
        return best

    def _bounds(self, position: int, count: int, may_remove: bool) -> tuple[int, int]:
        stage, measured = self._stages[position], self._measured[position]
        least = stage.minimum if may_remove else max(stage.minimum, count)
        shrinks = stage.shrinks and len(measured.loads) == _IDLE_INTERVALS
        held = min(count, measured.workers_for(max(measured.loads))) if shrinks else count
        return least, min(max(least, held, measured.workers_for(measured.loads[-1])), stage.maximum)

    def _throughput(self, counts: Sequence[int]) -> float:
        rates, bundles_per_input = [], 1.0
        for count, measured in zip(counts, self._measured, strict=True):
            rates.append(count * measured.speed / bundles_per_input)
            bundles_per_input *= measured.fan_out
        return min(rates)
