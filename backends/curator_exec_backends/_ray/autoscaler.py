"""Tells whether a cluster can grow, and asks it to.

Demand takes the form of pending placement groups, which add to that of other jobs and end with this process.
They bar the nodes that are known, so they never take a worker's room, and are replaced when a node arrives.
"""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import ray
from ray.exceptions import RayError

from curator_exec.backend import Cluster, Fixed, Node, Settings, StepSpec
from curator_exec_backends._ray.internals import autoscaler_version, infeasible_groups
from curator_exec_backends._ray.translate import NODE_LABEL

_MOST_WORKERS = 1000  # Asked for at a time, for one step.
_MOST_BARS = 50_000  # Each bundle lists the known nodes, so a large cluster is asked for fewer at a time.
_TOKEN_BUNDLE = {"CPU": 0.01}  # A worker that reserves nothing still needs a node with CPUs.
_SETTLE_S = 1.0  # A shorter lack of room is only workers changing places.
_VERDICT_S = 1.0
_DETECT_S = 10.0


@attrs.frozen
class _Placeholder:
    """A pending placement group: `count` bundles for the step `name`."""

    name: str
    bundle: tuple[tuple[str, float], ...]
    labels: tuple[tuple[str, str], ...]
    count: int
    strict: bool


class Autoscaler:
    """One run's dealings with Ray's autoscaler. `enabled` is None if that has to be detected."""

    def __init__(self, enabled: bool | None, spare: Sequence[Node]) -> None:
        self._option, self._enabled, self._declared = enabled, enabled, spare
        self._version: int | None = None
        self._cluster = Cluster(nodes=())
        self._first: set[str] | None = None
        self._groups: list[tuple[_Placeholder, Any]] = []
        self._since: dict[str, float] = {}
        self._refused: set[str] = set()
        self._next_detection = self._next_verdict = 0.0

    def describe(self, nodes: Sequence[Node]) -> Cluster:
        """`nodes`, with what is known about those that may come."""
        if self._first is None:
            self._first = {node.id for node in nodes}
            if self._option is None:
                self._enabled = bool(self._declared) or not any(node.cpus for node in nodes)
        # An autoscaler may start later than its head, so it is looked for until it is found.
        if self._option is not False and self._version is None and time.monotonic() >= self._next_detection:
            self._version, self._next_detection = autoscaler_version(), time.monotonic() + _DETECT_S
            self._enabled = self._enabled or self._version is not None
        if self._groups and {node.id for node in nodes} - {node.id for node in self._cluster.nodes}:
            nodes = self._vacate(nodes)
        spare = _yet_to_come(self._declared, nodes) if self._enabled else []
        can_grow = bool(spare) if self._declared else bool(self._enabled)
        self._cluster = Cluster(nodes=nodes, can_grow=can_grow, spare=spare)
        return self._cluster

    def request(self, lacking: Mapping[StepSpec, int]) -> list[StepSpec]:
        """As `ScheduledEngine.request_nodes`."""
        now = time.monotonic()
        self._since = {step.name: self._since.get(step.name, now) for step in lacking}
        possible = [step for step in lacking if self._could_come(step.settings)]
        is_empty = not any(node.cpus for node in self._cluster.nodes)
        due = [step for step in possible if is_empty or now - self._since[step.name] >= _SETTLE_S]
        # A worker that reserves nothing can share the node that comes for another.
        due = [step for step in due if _bundle(step.settings, None) != _TOKEN_BUNDLE] or due
        self._hold(
            Counter(order for step in due for order in self._placeholders(step.settings, lacking[step]))
        )
        # Declared nodes outrank the verdict, which also covers a cluster that is only at its limit just now.
        if self._groups and self._version == 2 and not self._declared and now >= self._next_verdict:
            self._refused, self._next_verdict = infeasible_groups(), now + _VERDICT_S
        refused = {order.name for order, group in self._groups if group.id.hex() in self._refused}
        if not self._cluster.can_grow:
            return []
        return [step for step in lacking if step not in possible or step.settings.name in refused]

    def close(self) -> None:
        """Withdraw all demand."""
        with contextlib.suppress(RayError):
            self._hold(Counter())

    def _could_come(self, settings: Settings) -> bool:
        placement, cluster = settings.placement, self._cluster
        if not cluster.can_grow or (placement.node and not placement.soft):
            return False
        if placement.group_id or not cluster.spare:
            return True
        return any(_slots(node, _bundle(settings, node), {}) for node in cluster.spare)

    def _placeholders(self, settings: Settings, count: int) -> Iterator[_Placeholder]:
        if settings.placement.group_id:  # The caller's group is its own demand.
            return
        nodes = [node for node in self._cluster.nodes if node.group is None]
        model = next((n for n in self._cluster.at_most if n.resolve(settings.resources)), None)
        if model is None and settings.resources.gpu_memory_gb:
            # The share is unknown until a GPU has been seen. If the one that came is too small, so is the next.
            if any(node.gpus and node.id not in (self._first or ()) for node in nodes):
                return
            count = 1
        bundle, strict = _bundle(settings, model), settings.placement.spread == "strict"
        count = min(count, _MOST_WORKERS, max(1, _MOST_BARS // max(1, len(nodes))))
        if strict and not isinstance(settings.sizing, Fixed):
            count = 1  # Version 2 grants a group whole or not at all.
        if self._version != 2:  # Version 1 ignores labels, so it counts room that this step may not use.
            room = {node: _slots(node, bundle, node.in_use) for node in nodes}
            if strict:
                count += sum(map(bool, room.values()))
            elif settings.placement.exclude_head:
                count += min(_MOST_WORKERS, sum(slots for node, slots in room.items() if node.head))
        labels = {NODE_LABEL: f"!in({','.join(sorted(node.id for node in nodes))})", **settings.labels}
        for size in [count] if strict else _parts(count):
            yield _Placeholder(settings.name, tuple(bundle.items()), tuple(labels.items()), size, strict)

    def _hold(self, wanted: Counter[_Placeholder]) -> None:
        """Make the placeholders equal `wanted`."""
        for order, group in list(self._groups):
            wanted[order] -= 1
            if wanted[order] < 0:
                self._groups.remove((order, group))
                ray.util.remove_placement_group(group)
        for order in wanted.elements():
            bundle = {name: int(n * 2**30) if name == "memory" else n for name, n in order.bundle}
            group = ray.util.placement_group(
                [bundle] * order.count,
                strategy="STRICT_SPREAD" if order.strict else "PACK",
                bundle_label_selector=[dict(order.labels)] * order.count,
            )
            self._groups.append((order, group))

    def _vacate(self, nodes: Sequence[Node]) -> list[Node]:
        """Remove the placeholders, and return `nodes` without what they held."""
        held: dict[str, Counter[str]] = {}
        for order, group in self._groups:
            for node_id in ray.util.placement_group_table(group)["bundles_to_node_id"].values():
                held.setdefault(node_id, Counter()).update(dict(order.bundle))
        self._hold(Counter())

        def freed(node: Node) -> Node:
            left = {name: round(used - held[node.key][name], 4) for name, used in node.in_use.items()}
            return attrs.evolve(node, in_use={name: used for name, used in left.items() if used > 0})

        return [freed(node) if node.key in held else node for node in nodes]


def _bundle(settings: Settings, model: Node | None) -> dict[str, float]:
    """What one worker takes, with RAM in GB. `model` turns GPU memory into a share; without it, a whole GPU."""
    asked = settings.resources
    found = (model and model.resolve(asked)) or asked
    gpus = 1 if found.gpu_memory_gb else found.gpus
    amounts = {"CPU": found.cpus, "GPU": gpus, "memory": found.memory_gb, **found.custom}
    if not any(amount for name, amount in amounts.items() if name != "memory"):
        amounts |= _TOKEN_BUNDLE
    return {name: amount for name, amount in amounts.items() if amount}


def _slots(node: Node, bundle: Mapping[str, float], used: Mapping[str, float]) -> int:
    """How many such bundles the node has room for."""
    has = {"CPU": node.cpus, "GPU": node.gpus, "memory": node.memory_gb, **node.custom}
    return max(0, min(int((has.get(name, 0) - used.get(name, 0)) / n + 1e-9) for name, n in bundle.items()))


def _parts(count: int) -> Iterator[int]:
    """1, 2, 4 and so on, and the rest. Some of these add up to any smaller number that can be granted."""
    size = 1
    while count > 0:
        yield min(size, count)
        count, size = count - size, size * 2


def _yet_to_come(declared: Sequence[Node], nodes: Sequence[Node]) -> list[Node]:
    """The declared nodes, less one for each worker node of that shape that is up."""
    shapes: dict[object, list[Node]] = {}
    for node in sorted(declared, key=lambda node: -len(node.custom) - len(node.labels)):
        shapes.setdefault((node.cpus, node.gpus, *node.custom.items(), *node.labels.items()), []).append(node)
    for node in nodes:
        if node.head or node.group:
            continue
        for left in shapes.values():
            if (
                left
                and (left[0].cpus, left[0].gpus) == (node.cpus, node.gpus)
                and left[0].custom.items() <= node.custom.items()
                and left[0].labels.items() <= node.labels.items()
            ):
                left.pop()
                break
    return [node for left in shapes.values() for node in left]
