"""Steps as Xenna's `StageSpec`s. Their values are chosen here and nowhere else."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from curator_exec import Placement
from curator_exec.backend import Autoscale, Node, Note, PerNode, PhaseRun, PoolLayout, StepSpec
from curator_exec_backends._ray.engine_plan import EnginePlan, shared_fields

_SLOTS = 2  # A worker fetches its next bundle while it works on one.


@attrs.frozen(kw_only=True)
class StageSpec:
    """The arguments of Xenna's `StageSpec`. Without `num_workers`, its autoscaler sizes the stage."""

    num_workers: int | None
    slots_per_actor: int


@attrs.frozen(kw_only=True)
class Bounds:
    """What Xenna's autoscaler is kept within."""

    min: int
    initial: int
    max: int


@attrs.frozen(kw_only=True)
class XennaPlan(EnginePlan):
    """A step as a stage of Xenna's. Its planner counts the CPUs and GPUs of `options`, and Ray reserves all of them.

    Attributes:
        autoscaler: For a stage without `num_workers`.
        start_on: How many workers may start on each node. Without it, the planner chooses.
        pinned: Later workers go by `start_on` too, as the planner does not know all that they need.
    """

    stage_spec: StageSpec
    autoscaler: Bounds | None = None
    start_on: Mapping[str, int] = attrs.field(factory=dict)
    pinned: bool | None = None

    @property
    def pool(self) -> Autoscale:
        if (count := self.stage_spec.num_workers) is not None:
            return Autoscale(count, count, count)
        assert self.autoscaler is not None
        return Autoscale(self.autoscaler.min, self.autoscaler.max, self.autoscaler.initial)


def translate(
    steps: Sequence[StepSpec], pools: Sequence[PoolLayout], nodes: Sequence[Node]
) -> list[XennaPlan]:
    """A stage for each step."""
    alone = [_alone(step, nodes) or pool for step, pool in zip(steps, pools, strict=True)]
    shown = shown_nodes(steps, nodes)
    pinned = [_needs_pinning(step, most, shown) for step, most in zip(steps, alone, strict=True)]
    # Xenna's planner packs greedily. Where that could leave a stage without room, it is told where to start.
    is_tight = any(pinned) or any(
        not isinstance(step.settings.sizing, PerNode) and (pool.per_node or pool.nodes != most.nodes)
        for step, pool, most in zip(steps, pools, alone, strict=True)
    )
    return [
        _step(step, pool, most.maximum, nodes, is_tight=is_tight, is_pinned=is_pinned)
        for step, pool, most, is_pinned in zip(steps, pools, alone, pinned, strict=True)
    ]


def shown_nodes(steps: Sequence[StepSpec], nodes: Sequence[Node]) -> list[Node]:
    """The nodes that Xenna is shown: those that any of the steps may use."""
    ids = {node_id for step in steps if (pool := _alone(step, nodes)) for node_id in pool.nodes}
    return [node for node in nodes if node.id in ids and node.group is None]


def _alone(step: StepSpec, nodes: Sequence[Node]) -> PoolLayout | None:
    """The pool that a step would have if it had the nodes to itself."""
    return pools[0] if (pools := PoolLayout.for_steps([step], nodes, [1.0])) else None


def _needs_pinning(step: StepSpec, alone: PoolLayout, shown: Sequence[Node]) -> bool:
    """Whether a planner that knows only CPUs and GPUs could put a worker in a wrong place."""
    resources, placement = step.settings.resources, step.settings.placement
    if resources.memory_gb or resources.custom or placement.spread or placement.soft:
        return bool(shown)
    anywhere = _alone(step.with_settings(lambda s: attrs.evolve(s, labels={}, placement=Placement())), shown)
    return bool(shown) and (anywhere is None or anywhere.nodes != alone.nodes)


def _step(
    step: StepSpec, pool: PoolLayout, room: int, nodes: Sequence[Node], *, is_tight: bool, is_pinned: bool
) -> XennaPlan:
    sizing, bounds = step.settings.sizing, Bounds(min=pool.minimum, initial=pool.initial, max=pool.maximum)
    fields = shared_fields(step, pool, nodes, "Xenna's planner is told which nodes to use")
    if is_pinned:
        text = "Xenna's planner knows only CPUs and GPUs, so it is told how many workers go to each node"
        fields["notes"].append(Note("resources", "emulated", text))
    elif not sizing and not pool.shares_cpus:
        bounds = Bounds(min=1, initial=pool.initial, max=max(room, pool.initial))
    elif isinstance(sizing, Autoscale) and not sizing.maximum:
        bounds = attrs.evolve(bounds, max=max(room, pool.initial))
    is_fixed = bounds.min == bounds.max
    if sizing and not is_fixed:
        fields["notes"].append(
            Note("min/max/initial_workers", "emulated", "Xenna's autoscaler is kept within them")
        )
    slots = PhaseRun.CONCURRENT_BUNDLES if step.settings.concurrent else _SLOTS
    fields["options"] = attrs.evolve(fields["options"], label_selector={})  # Xenna names each actor's node.
    return XennaPlan(
        stage_spec=StageSpec(num_workers=bounds.max if is_fixed else None, slots_per_actor=slots),
        autoscaler=None if is_fixed else bounds,
        start_on=pool.layout if is_tight or isinstance(sizing, PerNode) else {},
        pinned=is_pinned or None,
        **fields,
    )
