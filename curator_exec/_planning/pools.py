"""Sizes the pools of an engine that places workers itself, and says how to keep them from blocking each other.

Such an engine takes a worker count, a set of nodes and a limit for each node, and then puts each worker wherever
there is room, in any order. Everything here is pure.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import attrs

from curator_exec._model.cluster import Node
from curator_exec._model.settings import Autoscale, PerNode, Resources, Settings
from curator_exec._planning.fit import ceiling_of, floor_of
from curator_exec._planning.needs import Amounts, Room, amounts_of, need_on
from curator_exec._planning.placement import Request, per_node_cap, place
from curator_exec._spec.spec import StepSpec


@attrs.frozen(kw_only=True)
class PoolLayout:
    """One step's pool.

    Attributes:
        minimum, initial, maximum: How many workers it has.
        nodes: The ids of the nodes that it may use.
        layout: One way to place all its workers beside those of the other pools: how many go to each node.
        per_node: The most workers that one node may get, if there must be a limit.
        shares_cpus: It and one other pool have one worker each. These reserve half of the CPUs that each asked
            for, and must take turns.
    """

    minimum: int
    initial: int
    maximum: int
    nodes: tuple[str, ...]
    layout: Mapping[str, int]
    per_node: int | None = None
    shares_cpus: bool = False

    @staticmethod
    def for_steps(
        steps: Sequence[StepSpec], nodes: Sequence[Node] | None, weights: Sequence[float] | None = None
    ) -> list[PoolLayout] | None:
        """Pools that all get their workers beside what is `in_use`, whichever start first. None if there are none.

        Steps without a fixed size share the room in proportion to `weights`. Until those have been measured, they
        share it equally. Without `nodes`, the pools are the smallest that the steps can start with.
        """
        if nodes is None:
            return [_plan(_Pool(s.settings, Counter({"": floor_of(s)}), {}, math.inf), False) for s in steps]
        return _plan_pools(steps, nodes, weights)

    @staticmethod
    def lacking(
        steps: Sequence[StepSpec], nodes: Sequence[Node], counts: Sequence[int] | None = None
    ) -> dict[StepSpec, int]:
        """How many of each step's workers find no room on `nodes`: of `counts`, or else of those that it starts with."""
        wanted = counts or [floor_of(step) for step in steps]
        requests = [Request(settings=s.settings, floor=0, want=n) for s, n in zip(steps, wanted, strict=True)]
        layouts = place(requests, nodes, _in_use(nodes)) or [Counter() for _ in steps]
        missing = (n - layout.total() for n, layout in zip(wanted, layouts, strict=True))
        return {step: count for step, count in zip(steps, missing, strict=True) if count > 0}


@attrs.define
class _Pool:
    """A pool in the making: `count` workers start at once, on the nodes in `needs`, `cap` at most on each."""

    settings: Settings
    layout: Counter[str]
    needs: Mapping[str, Amounts]
    cap: float

    @property
    def count(self) -> int:
        sizing = self.settings.sizing
        return sizing.initial if isinstance(sizing, Autoscale) else self.layout.total()

    def pin(self) -> None:
        self.needs, self.cap = {key: self.needs[key] for key in self.layout}, max(self.layout.values())


def _plan_pools(
    steps: Sequence[StepSpec], nodes: Sequence[Node], weights: Sequence[float] | None
) -> list[PoolLayout] | None:
    weighted = dict(enumerate(weights or [1.0] * len(steps)))
    others = _in_use(nodes)
    rooms = {node.key: Room(node, others[node.key]) for node in nodes}
    plain = [n for n, step in enumerate(steps) if _can_share(step.settings) and not step.settings.concurrent]
    pairs = [p for p in itertools.combinations(plain, 2) if _alike(*(steps[n].settings for n in p))]
    for pair in [(), *pairs[:1]]:
        requests = {
            n: Request(
                settings=step.settings,
                floor=floor_of(step),
                want=1 if n in pair else ceiling_of(step, nodes) if weights else _first_size(step, nodes),
                weight=weighted[n],
            )
            for n, step in enumerate(steps)
            if n not in pair[1:]
        }
        if (layouts := place(list(requests.values()), nodes, others)) is None:
            continue
        pools = {}
        for (n, request), layout in zip(requests.items(), layouts, strict=True):
            needs = {m.key: need for m in nodes if (need := need_on(request.settings, m)) is not None}
            pools[n] = _Pool(request.settings, layout, needs, per_node_cap(request.settings))
            if n in pair or _is_particular(request.settings):
                pools[n].pin()
        if not _constrain(list(pools.values()), rooms):
            return None
        return [_plan(pools[n if n in pools else pair[0]], n in pair) for n in range(len(steps))]
    return None


def _in_use(nodes: Sequence[Node]) -> dict[str, Amounts]:
    return {node.key: amounts_of(Resources(cpus=0, custom=node.in_use)) for node in nodes}


def _first_size(step: StepSpec, nodes: Sequence[Node]) -> int:
    """More workers than CPUs are only worth their start if the step proves slow."""
    most = ceiling_of(step, nodes)
    if not _can_share(step.settings):
        return most
    return min(most, sum(math.ceil(node.cpus) for node in nodes if need_on(step.settings, node) is not None))


def _can_share(settings: Settings) -> bool:
    return not settings.sizing and settings.resources == Resources(cpus=settings.resources.cpus)


def _alike(a: Settings, b: Settings) -> bool:
    return (a.resources, a.labels, a.placement) == (b.resources, b.labels, b.placement)


def _is_particular(settings: Settings) -> bool:
    """Whether it matters which of its eligible nodes the workers go to."""
    return settings.placement.soft or settings.placement.spread == "even"


def _constrain(pools: Sequence[_Pool], rooms: Mapping[str, Room]) -> bool:
    """Pin pools to their layout, and then make unsized ones smaller, until any order of starting works."""

    def is_safe() -> bool:
        return all(_sure_of(pool, pools, rooms) >= pool.count and _is_even(pool, rooms) for pool in pools)

    if is_safe():
        return True
    for pool in pools:
        pool.pin()
    while not is_safe():
        uneven = [p for p in pools if not p.settings.sizing and len(set(p.layout.values())) > 1]
        if not uneven:
            return False
        pool = min(uneven, key=lambda p: sum(count == p.cap for count in p.layout.values()) / p.count)
        pool.layout = Counter({key: min(count, int(pool.cap) - 1) for key, count in pool.layout.items()})
        pool.pin()
    return True


def _sure_of(pool: _Pool, pools: Sequence[_Pool], rooms: Mapping[str, Room]) -> float:
    """How many workers `pool` gets at least, even if it starts last. The better of two bounds."""
    rivals = [other for other in pools if other is not pool and other.needs.keys() & pool.needs.keys()]
    slots = {key: _slots(rooms[key], need, pool) for key, need in pool.needs.items()}
    if not any(pool.needs.values()):
        return sum(slots.values())

    def beside_all_that_may_come(key: str) -> int:
        room = rooms[key].copy()
        for rival in rivals:
            for _ in range(_slots(rooms[key], rival.needs[key], rival) if key in rival.needs else 0):
                room.take(rival.needs[key])
        return _slots(room, pool.needs[key], pool)

    def displaced_by(rival: _Pool) -> int:
        shared = ((rival.needs[key], need) for key, need in pool.needs.items() if key in rival.needs)
        return max(math.ceil(theirs.get(name, 0) / ours[name]) for theirs, ours in shared for name in ours)

    return max(
        sum(map(beside_all_that_may_come, pool.needs)),
        sum(slots.values()) - sum(rival.count * displaced_by(rival) for rival in rivals),
    )


def _is_even(pool: _Pool, rooms: Mapping[str, Room]) -> bool:
    """Whether a particular pool has no choice that matters."""
    if not _is_particular(pool.settings):
        return True
    choice = sum(_slots(rooms[key], need, pool) for key, need in pool.needs.items()) - pool.layout.total()
    return choice <= (not pool.settings.placement.soft)


def _slots(room: Room, need: Amounts, pool: _Pool) -> int:
    """How many of the pool's workers could go into `room`."""
    room, most = room.copy(), int(min(pool.cap, pool.layout.total()))
    for count in range(most):
        if not room.fits(need):
            return count
        room.take(need)
    return most


def _plan(pool: _Pool, shares_cpus: bool) -> PoolLayout:
    sizing, total = pool.settings.sizing, pool.layout.total()
    minimum = initial = maximum = total
    if isinstance(sizing, Autoscale):
        minimum, initial, maximum = sizing.minimum, sizing.initial, sizing.maximum or total
    is_limit = pool.cap < maximum or (isinstance(sizing, PerNode) and bool(pool.needs))
    return PoolLayout(
        minimum=minimum,
        initial=initial,
        maximum=maximum,
        nodes=tuple(pool.needs),
        layout={key: pool.layout[key] for key in pool.needs if pool.layout[key]},
        per_node=int(pool.cap) if is_limit else None,
        shares_cpus=shares_cpus,
    )
