"""Checks a whole pipeline against a cluster before any worker starts, and says what would fit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import attrs

from curator_exec._model.cluster import Cluster, Node
from curator_exec._model.errors import CapacityError
from curator_exec._model.settings import Autoscale, Fixed, PerNode
from curator_exec._planning.needs import allows, need_on
from curator_exec._planning.placement import Request, per_node_total, place
from curator_exec._spec.spec import PipelineSpec, StepSpec

_WITHOUT_RESERVATION = 4  # Workers per CPU of an elastic step whose workers reserve nothing.


@attrs.frozen
class WorkerCount:
    """The bounds of a step's pool on a given cluster."""

    minimum: int
    initial: int
    maximum: int


def floor_of(step: StepSpec) -> int:
    """The workers without which a step does not start."""
    match step.settings.sizing:
        case Fixed(count) | Autoscale(initial=count):
            return count
    return 1


def ceiling_of(step: StepSpec, nodes: Sequence[Node]) -> int:
    """An upper bound for the workers that a step can have on `nodes`."""
    match step.settings.sizing:
        case Fixed(count) | Autoscale(maximum=int() as count):
            return count
        case PerNode():
            return per_node_total(step.settings, nodes)
    cpus = step.settings.resources.cpus or 1 / _WITHOUT_RESERVATION
    usable = [node for node in nodes if need_on(step.settings, node) is not None]
    return max(floor_of(step), sum(max(1, int(node.cpus / cpus + 1e-9)) for node in usable))


def _floors(steps: Sequence[StepSpec]) -> list[Request]:
    return [Request(settings=step.settings, floor=floor_of(step), want=floor_of(step)) for step in steps]


def _company(step: StepSpec, steps: Sequence[StepSpec]) -> list[StepSpec]:
    """`step`, followed by the sized steps of its phase, which keep their workers throughout."""
    return [step, *(other for other in steps if other.settings.sizing and other is not step)]


def worker_count(step: StepSpec, spec: PipelineSpec, cluster: Cluster) -> WorkerCount:
    """The pool that `step` gets on `cluster`, spare nodes included."""
    nodes, floor, sizing = cluster.at_most, floor_of(step), step.settings.sizing
    steps = next(phase.steps for phase in spec.phases if step in phase.steps)
    requests = _floors(_company(step, steps))
    requests[0] = attrs.evolve(requests[0], want=ceiling_of(step, nodes))
    most = layout[0].total() if (layout := place(requests, nodes)) else floor
    if isinstance(sizing, Autoscale):
        return WorkerCount(sizing.minimum, sizing.initial, sizing.maximum or most)
    return WorkerCount(most, most, most) if sizing else WorkerCount(1, 1, most)


def shortfalls(spec: PipelineSpec, nodes: Sequence[Node]) -> list[str]:
    """Why the pipeline cannot run on `nodes`. Empty if it can."""
    return [problem for phase in spec.phases for problem in phase_shortfalls(phase.steps, nodes)]


def phase_shortfalls(steps: Sequence[StepSpec], nodes: Sequence[Node]) -> list[str]:
    """Why the steps of one phase cannot run on `nodes`."""
    return [problem for step in steps if (problem := _alone(step, nodes))] or _together(steps, nodes)


def check_fit(spec: PipelineSpec, cluster: Cluster) -> None:
    """Raise `CapacityError` unless the pipeline fits, or nodes that may yet come could make it fit."""
    if cluster.can_grow and not cluster.spare:
        return
    nodes = cluster.at_most
    if problems := shortfalls(spec, nodes):
        spare = " (spare nodes included)" if cluster.spare else ""
        raise CapacityError("\n".join([*problems, f"The cluster has{spare}: {describe(nodes)}."]))


def fit_notes(spec: PipelineSpec, cluster: Cluster) -> Iterator[tuple[StepSpec, str]]:
    """Where a pipeline that fits gets less than one might expect."""
    nodes = cluster.nodes
    for phase in spec.phases:
        if not phase.steps or phase_shortfalls(phase.steps, nodes):
            continue
        unsized = [step for step in phase.steps if not step.settings.sizing]
        together = list(phase.steps)
        if place(_floors(together), nodes) is None:
            for step in unsized:
                yield step, "takes turns with the other unsized stages, as they do not all fit at once"
            together = _company(unsized[0], phase.steps)
        for step, counts in zip(together, place(_floors(together), nodes) or (), strict=False):
            if isinstance(step.settings.sizing, PerNode):
                full = per_node_total(step.settings, nodes)
                if counts.total() < full:
                    where = ", ".join(
                        f"{counts[node.key]} on {node.id[:12]}"
                        for node in nodes
                        if need_on(step.settings, node) is not None
                        and counts[node.key] < step.settings.sizing.count
                    )
                    yield (
                        step,
                        f"has {step.settings.sizing}, but only {counts.total()} of {full} workers fit at first ({where})",
                    )


def describe(nodes: Sequence[Node]) -> str:
    """The nodes, with equal ones counted."""
    shapes = Counter(
        ("placement group bundle" if node.group else "head" if node.head and len(nodes) > 1 else "node")
        + f" with {node.resources.with_(memory_gb=round(node.memory_gb, 1), gpu_memory_gb=node.gpu_memory_gb or 0)}"
        + ("" if node.cpus else " and no CPU")
        for node in nodes
    )
    return "; ".join(f"{count} x {shape}" for shape, count in shapes.most_common(8)) or "no nodes"


def asks(step: StepSpec) -> str:
    """What a step needs, in words."""
    count, sizing = floor_of(step), step.settings.sizing
    workers = f"{count} workers of" if count > 1 else "a worker with"
    labels = f" on nodes labelled {dict(step.settings.labels)}" if step.settings.labels else ""
    return f"{workers} {step.settings.resources}{labels}" + (f" ({sizing})" if sizing else "")


def _alone(step: StepSpec, nodes: Sequence[Node]) -> str | None:
    if not any(need_on(step.settings, node) is not None for node in nodes):
        return f"stage {step.name!r} needs {asks(step)}, but {_why_no_node(step, nodes)}."
    if place(_floors([step]), nodes) is None:
        most = _most_that_fit(step, [[]], nodes)
        strict = ' with spread="strict"' if step.settings.placement.spread == "strict" else ""
        return f"stage {step.name!r} needs {asks(step)}, but only {most} fit{strict}: {_smaller(step, most)}."
    return None


def _together(steps: Sequence[StepSpec], nodes: Sequence[Node]) -> list[str]:
    sized = [step for step in steps if step.settings.sizing]
    companies = [_company(step, steps) for step in steps if not step.settings.sizing] or [sized]
    crowded = next((c for c in companies if c and place(_floors(c), nodes) is None), None)
    if crowded is None:
        return []
    fix = "ask for less in resources, remove the sizing so that they take turns, or add nodes"
    for step in sorted(sized, key=floor_of, reverse=True):
        if most := _most_that_fit(step, [[s for s in c if s is not step] for c in companies], nodes):
            fix = f"on {step.name!r}, {_smaller(step, most)}"
            break
    needs = "; ".join(
        f"stage {step.name!r} needs {asks(step)}" for step in sorted(crowded, key=lambda s: s.index)
    )
    return [f"these stages must run at the same time and would starve each other: {needs}. To fit, {fix}."]


def _most_that_fit(step: StepSpec, companies: Sequence[Sequence[StepSpec]], nodes: Sequence[Node]) -> int:
    """The largest pool below the one asked for that fits beside each company."""
    low, high = 0, floor_of(step) - 1
    while low < high:
        count = (low + high + 1) // 2
        request = Request(settings=step.settings, floor=count, want=count)
        fits = all(place([request, *_floors(company)], nodes) is not None for company in companies)
        low, high = (count, high) if fits else (low, count - 1)
    return low


def _smaller(step: StepSpec, most: int) -> str:
    sizing = step.settings.sizing
    if isinstance(sizing, Autoscale):
        return f"use with_(min_workers={min(sizing.minimum, most)}, initial_workers={most})"
    return f"use with_(num_workers={most})"


def _why_no_node(step: StepSpec, nodes: Sequence[Node]) -> str:
    settings = step.settings
    wanted, placement = settings.resources, settings.placement
    allowed = [node for node in nodes if allows(settings, node)]
    if not allowed:
        if placement.node and not placement.soft and all(node.id != placement.node for node in nodes):
            return f"no live node has the id {placement.node!r}: correct it, or use Placement(soft=True)"
        if placement.group_id and all(node.group != placement.group_id for node in nodes):
            return "its placement group holds no bundles: wait for group.ready() before the run"
        if settings.labels:
            seen = {
                name: sorted({n.labels[name] for n in nodes if name in n.labels})[:8]
                for name in settings.labels
            }
            return f"no node that it may use matches; the nodes' values are {seen}: change labels, or label a node"
        return f"{placement} leaves no node: relax the placement, or add a node"
    if wanted.cpus:
        allowed = [node for node in allowed if node.cpus] or allowed
    if wanted.gpu_memory_gb and any(node.gpus for node in allowed):
        sizes = [node.gpu_memory_gb for node in allowed if node.gpus and node.gpu_memory_gb]
        if not sizes:
            return (
                "the memory of the GPUs is unknown and is never guessed: use Resources(gpus=...), "
                f"or give the nodes the label {Node.GPU_MEMORY_LABEL}"
            )
        if max(sizes) < wanted.gpu_memory_gb:
            return f"the largest GPU has {max(sizes):g} GB: ask for that at most, or for whole GPUs with gpus=..."
    for field, amount, have in (
        ("cpus", wanted.cpus, [node.cpus for node in allowed]),
        ("gpus", wanted.gpus or bool(wanted.gpu_memory_gb) / 10_000, [node.gpus for node in allowed]),
        ("memory_gb", wanted.memory_gb, [node.memory_gb for node in allowed]),
        *(
            (f"custom[{n!r}]", a, [node.custom.get(n, 0) for node in allowed])
            for n, a in wanted.custom.items()
        ),
    ):
        if not max(have) and amount:
            return f"no node that it may use has any {field}: add such a node, or take that out of Resources"
        if max(have) < amount:
            return (
                f"the most {field} on one node is {max(have):g}: ask for that at most, or add a larger node"
            )
    return "no single node has all of that: ask for less, or add a node that has"
