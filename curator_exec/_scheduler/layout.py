"""Which workers to stop and start to reach a layout, in an order that never oversubscribes a node. Pure."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from curator_exec._model.cluster import Node
from curator_exec._planning.fit import ceiling_of
from curator_exec._planning.needs import Amounts, Room, amounts_of, need_on
from curator_exec._planning.placement import per_node_cap
from curator_exec._scheduler.workers import WorkerHandle, WorkerPool

Layout = dict[int, Counter[str]]  # By the step's position in the phase: workers by node key.


def surplus(pools: Sequence[WorkerPool], layout: Layout) -> list[WorkerHandle]:
    """The workers that the layout has no place for. Those that are ready, and at work, stay first."""
    found = []
    for position, pool in enumerate(pools):
        places = Counter(layout.get(position, ()))
        for worker in sorted(pool.staying(), key=lambda w: (w.state != "ready", not w.bundles)):
            places[worker.slot.node.key] -= 1
            if places[worker.slot.node.key] < 0:
                found.append(worker)
    return found


def vacancies(
    pools: Sequence[WorkerPool], layout: Layout, nodes: Sequence[Node], others: Mapping[str, Amounts]
) -> tuple[list[tuple[WorkerPool, Node]], list[WorkerPool]]:
    """The missing workers that have room now, and the pools that lack one that has none."""
    by_key, missing = {node.key: node for node in nodes}, []
    for position, pool in enumerate(pools):
        places = Counter(layout.get(position, ())) - Counter(w.slot.node.key for w in pool.staying())
        missing += [
            (pool, by_key[k], need_on(pool.step.settings, by_key[k]) or {}) for k in places.elements()
        ]
    if not missing:
        return [], []

    # An engine packs GPU shares as they come, so the large ones must be in place before smaller ones are asked for.
    workers = [worker for pool in pools for worker in pool.workers.values()]
    rooms = {key: Room(node, others.get(key)) for key, node in by_key.items()}
    unplaced: dict[str, int] = {}
    for worker in sorted(workers, key=lambda w: -w.slot.resources.gpus):
        key, held = worker.slot.node.key, amounts_of(worker.slot.resources)
        if key in rooms:
            rooms[key].take(held)
        if worker.state == "asked":
            unplaced.setdefault(key, held.get("GPU", 0))
    # A worker that is leaving counts against the limits until it has gone.
    on_machine = Counter((worker.pool, worker.slot.node.id) for worker in workers)
    left = {
        p: ceiling_of(p.step, nodes) - len(p.workers) if p.step.settings.sizing else math.inf for p in pools
    }
    to_start, unfilled = [], []
    for pool, node, need in sorted(missing, key=lambda vacancy: -vacancy[2].get("GPU", 0)):
        share = need.get("GPU", 0)
        allowed = on_machine[pool, node.id] < per_node_cap(pool.step.settings) and left[pool] > 0
        if allowed and rooms[node.key].fits(need) and not 0 < share < unplaced.get(node.key, 0):
            rooms[node.key].take(need)
            on_machine[pool, node.id] += 1
            left[pool] -= 1
            unplaced[node.key] = max(share, unplaced.get(node.key, 0))
            to_start.append((pool, node))
        else:
            unfilled.append(pool)
    return to_start, unfilled
