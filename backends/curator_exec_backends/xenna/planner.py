"""Asks Xenna's planner for workers, and asks again until its answer is within each stage's bounds.

The planner knows only two kinds of stage: those with a fixed count, and those that share all the remaining room.
"""

from __future__ import annotations

import contextlib
import math
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from cosmos_xenna.pipelines.private import autoscaling_algorithms as algorithms
from cosmos_xenna.pipelines.private import data_structures, resources

from curator_exec.backend import Node

Layout = list[dict[str, Any]]  # For each stage, its workers by id.

_HEADROOM = 1.5  # Xenna's own: how much faster than the slowest stage the others may be made.
_UNIT = 2**-16  # Xenna's resolution. It rounds to the nearest, so that ten times 0.1 would not fit in 1.
_SPARE_CPUS = 1024 * _UNIT  # It refuses a worker that needs nothing. These get one unit each, from this.


def view_of(nodes: Sequence[Node], needs: Sequence[resources.Resources]) -> resources.ClusterResources:
    """What other jobs have left of `nodes`, in Xenna's terms."""
    spare = _SPARE_CPUS * any(need.cpus == _UNIT for need in needs)
    return resources.ClusterResources(
        {
            node.id: resources.NodeResources(
                used_cpus=0,
                total_cpus=max(0, node.cpus - node.in_use.get("CPU", 0)) + spare,
                gpus=[
                    resources.GpuResources(n, uuid.uuid4(), used) for n, used in enumerate(_used_shares(node))
                ],
                name=node.id,
            )
            for node in nodes
        }
    )


def _used_shares(node: Node) -> list[float]:
    """How much of each GPU is taken. Ray packs them, and the planner's numbers for them are never used."""
    whole, part = divmod(max(0, node.gpus - node.in_use.get("GPU", 0)), 1)
    return [0.0] * int(whole) + [1 - part] * bool(part)


def needs_of(cpus: float, gpus: float) -> resources.Resources:
    """One worker's request, in amounts that Xenna counts exactly."""
    cpus, gpus = (math.floor(amount / _UNIT) * _UNIT for amount in (cpus, gpus))
    return resources.Resources(cpus=cpus if cpus or gpus else _UNIT, gpus=gpus)


class Planner:
    """For one pipeline on one view of the cluster. Its methods raise `RuntimeError` if workers do not fit."""

    def __init__(self, needs: Sequence[resources.Resources], view: resources.ClusterResources) -> None:
        self._view, self._ids = view, algorithms.WorkerIdFactory()
        self._are_free = [need.cpus == _UNIT for need in needs]
        self._shapes = [need.to_worker_shape(view) for need in needs]

    def grow(self, layout: Layout, counts: Sequence[int], start_on: Sequence[Mapping[str, int]]) -> Layout:
        """`layout` with up to `counts` workers, as far as `start_on` has places for the new ones."""
        for key, node in self._view.nodes.items():
            here = [
                {name: w for name, w in workers.items() if w.resources[0].node == key} for workers in layout
            ]
            more = [
                max(0, min(on.get(key, 0) - len(local), count - len(workers)))
                for on, local, count, workers in zip(start_on, here, counts, layout, strict=True)
            ]
            if any(more):
                pins = [len(local) + n for local, n in zip(here, more, strict=True)]
                placed = self._solve(here, pins, view=resources.ClusterResources({key: node}))
                layout = [old | new for old, new in zip(layout, placed, strict=True)]
        return layout

    def start(self, counts: Sequence[int], start_on: Sequence[Mapping[str, int]]) -> Layout:
        """The first workers. Those that `start_on` names go to its nodes, and the rest where the planner likes."""
        return self._solve(self.grow([{} for _ in counts], counts, start_on), counts)

    def rebalance(
        self, layout: Layout, bounds: Sequence[tuple[int, int]], estimates: Sequence[algorithms.Estimate]
    ) -> Layout:
        """The best layout whose counts are within `bounds`. No stage may be below its least now."""
        after = self._solve(
            layout, [min(len(now), most) for now, (_, most) in zip(layout, bounds, strict=True)]
        )
        with contextlib.suppress(RuntimeError):  # Often there is room for all that every stage can use.
            return self._solve(after, [most for _, most in bounds])
        pins: list[int | None] = [
            most if least == most or is_free else None
            for (least, most), is_free in zip(bounds, self._are_free, strict=True)
        ]
        while None in pins:
            solved = self._solve(after, pins, estimates)
            if short := [n for n, (least, _) in enumerate(bounds) if len(solved[n]) < least]:
                for n in short:
                    pins[n] = bounds[n][0]
                continue
            after, over = solved, [n for n, (_, most) in enumerate(bounds) if len(solved[n]) > most]
            if not over:
                break
            for n in over:
                pins[n] = bounds[n][1]
        return [
            _without_moves(old, new)
            for old, new in zip(layout, self._solve(after, pins, estimates), strict=True)
        ]

    def _solve(
        self,
        layout: Layout,
        pins: Sequence[int | None],
        estimates: Sequence[algorithms.Estimate] = (),
        view: resources.ClusterResources | None = None,
    ) -> Layout:
        stages = [
            data_structures.ProblemStage(str(n), 1, shape, pin, None)
            for n, (shape, pin) in enumerate(zip(self._shapes, pins, strict=True))
        ]
        states = [
            data_structures.ProblemStageState(str(n), list(workers.values()), 1, False)
            for n, workers in enumerate(layout)
        ]
        solution = algorithms.run_fragmentation_autoscaler(
            data_structures.Problem(view or self._view, stages),
            data_structures.ProblemState(states),
            algorithms.Estimates(list(estimates) or [algorithms.Estimate(1, 1) for _ in layout]),
            _HEADROOM,
            self._ids,
        )
        solved = [dict(workers) for workers in layout]
        for workers, stage in zip(solved, solution.stages, strict=True):
            workers.update((worker.id, worker) for worker in stage.new_workers)
            for worker in stage.deleted_workers:
                workers.pop(worker.id, None)
        return solved


def _without_moves(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """`new`, but a running worker stays where one pass removed it and a later one added its like."""
    kept, removed = dict(new), [worker for name, worker in old.items() if name not in new]
    for name in new.keys() - old.keys():
        if twin := next((worker for worker in removed if worker.resources == new[name].resources), None):
            removed.remove(twin)
            del kept[name]
            kept[twin.id] = twin
    return kept
