"""Steps as arguments of `map_batches`. They are built here and nowhere else."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from curator_exec.backend import Autoscale, Node, Note, PerNode, PhaseRun, PoolLayout, Settings, StepSpec
from curator_exec_backends._ray.engine_plan import EnginePlan, shared_fields
from curator_exec_backends._ray.translate import NODE_LABEL

# Every node has 1.0 of each resource whose name starts with this. It is how Ray Serve limits replicas per node.
IMPLICIT_RESOURCE = "node:__internal_implicit_resource_"
_RESOLUTION = 10_000


@attrs.frozen(kw_only=True)
class ActorPool:
    """The arguments of an `ActorPoolStrategy`."""

    min_size: int
    initial_size: int
    max_size: int
    max_tasks_in_flight_per_actor: int
    max_concurrent_calls_per_actor: int | None = None


@attrs.frozen(kw_only=True)
class TaskPool:
    """A `TaskPoolStrategy` of this `size`. Ray ends each of its processes after `max_calls`, which must be 1."""

    size: int
    max_calls: int = attrs.field(default=1, validator=attrs.validators.in_([1]))


@attrs.frozen(kw_only=True)
class MapBatchesPlan(EnginePlan):
    """A step as one `map_batches`."""

    compute: ActorPool | TaskPool

    @property
    def pool(self) -> Autoscale:
        if isinstance(self.compute, TaskPool):
            return Autoscale(0, self.compute.size, 0)
        return Autoscale(self.compute.min_size, self.compute.max_size, self.compute.initial_size)

    def as_settings(self, settings: Settings) -> Settings:
        if isinstance(self.compute, TaskPool):
            return attrs.evolve(
                super().as_settings(settings), sizing=Autoscale(1, self.compute.size, 1), max_calls=1
            )
        return super().as_settings(settings)


def translate(
    steps: Sequence[StepSpec], pools: Sequence[PoolLayout], nodes: Sequence[Node]
) -> list[MapBatchesPlan]:
    """A `map_batches` for each step."""
    plans = [_step(step, pool, nodes) for step, pool in zip(steps, pools, strict=True)]
    return [_as_tasks(plans[0])] if _is_counted_exactly(steps) else plans


def _is_counted_exactly(steps: Sequence[StepSpec]) -> bool:
    """Ray's `max_calls` counts a task pool's messages, and leaves a process alive that has had fewer.

    So it is exact where each message is one call, none is only passed on for another step, and the count is 1.
    """
    if len(steps) != 1 or len(steps[0].stages) != 1:
        return False
    settings = steps[0].settings
    is_plain = not (settings.sizing or settings.timeout_s or settings.concurrent)
    return settings.max_calls == steps[0].batch_size == 1 and is_plain


def _as_tasks(plan: MapBatchesPlan) -> MapBatchesPlan:
    notes = [note for note in plan.notes if note.setting not in ("max_calls", "workers")]
    return MapBatchesPlan(compute=TaskPool(size=plan.most_workers), options=plan.options, notes=notes)


def _step(step: StepSpec, pool: PoolLayout, nodes: Sequence[Node]) -> MapBatchesPlan:
    settings, most = step.settings, pool.maximum
    fields = shared_fields(step, pool, nodes, "a label selector and a limit for each node")
    # Ray Data fuses operators with equal options. A selector that every node meets keeps each apart.
    selector, resources = (
        {**settings.labels, "curator-exec/step": f"!s{step.index}"},
        dict(settings.resources.custom),
    )
    follows_nodes = (
        isinstance(settings.sizing, PerNode)
        and pool.minimum == settings.sizing.count * len(pool.nodes)
        and not (settings.placement.node or settings.resources.gpu_memory_gb or NODE_LABEL in settings.labels)
    )
    if follows_nodes:  # The workers for one more node may wait for it.
        most += pool.per_node or 0
        if barred := [node.id for node in nodes if node.id not in pool.nodes]:
            selector[NODE_LABEL] = f"!in({','.join(barred)})"
    elif pool.nodes and (len(pool.nodes) < len(nodes) or settings.placement.node):
        selector[NODE_LABEL] = f"in({','.join(pool.nodes)})"
    if pool.per_node:
        resources[f"{IMPLICIT_RESOURCE}step{step.index}"] = _RESOLUTION // pool.per_node / _RESOLUTION
    fields["options"] = attrs.evolve(fields["options"], label_selector=selector, resources=resources)
    if not settings.sizing and not pool.shares_cpus:
        text = "the core chose the size. Fewer start for fewer inputs, and a long run is resized by measured times"
        fields["notes"].append(Note("workers", "emulated", text))
    at_once = PhaseRun.CONCURRENT_BUNDLES if settings.concurrent else None
    compute = ActorPool(
        min_size=pool.minimum,
        initial_size=pool.initial,
        max_size=most,
        # It looks for finished calls ten times a second. With one worker, a longer queue unbalances nothing.
        max_tasks_in_flight_per_actor=2 * at_once if at_once else 2 if most > 1 else 8,
        max_concurrent_calls_per_actor=at_once,
    )
    return MapBatchesPlan(compute=compute, **fields)
