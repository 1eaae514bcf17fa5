"""What one worker needs of one node, and what a node has left."""

from __future__ import annotations

import math
from collections.abc import Mapping

from curator_exec._model.cluster import Node
from curator_exec._model.settings import Resources, Settings

UNIT = 10_000  # Amounts are whole multiples of Ray's resolution, so that sums are exact.
Amounts = Mapping[str, int]


def amounts_of(resources: Resources) -> dict[str, int]:
    """Resources by name, in units."""
    named = {"CPU": resources.cpus, "GPU": resources.gpus, "memory": resources.memory_gb, **resources.custom}
    return {name: units for name, amount in named.items() if (units := math.floor(amount * UNIT + 1e-6))}


def label_matches(selector: str, value: str | None) -> bool:
    """Whether a node's label, or its absence, satisfies a selector in Ray's syntax."""
    wanted = selector.removeprefix("!")
    options = [v.strip() for v in wanted[3:-1].split(",")] if wanted.startswith("in(") else [wanted]
    return (value in options) != selector.startswith("!")


def allows(settings: Settings, node: Node) -> bool:
    """Whether labels and placement let a worker go to `node`, whatever its size."""
    placement = settings.placement
    return (
        node.group == placement.group_id
        and not (placement.exclude_head and node.head)
        and (placement.node in (None, node.id) or placement.soft)
        and all(label_matches(selector, node.labels.get(name)) for name, selector in settings.labels.items())
    )


def need_on(settings: Settings, node: Node) -> Amounts | None:
    """What one worker takes of `node`, or None if the node is not eligible even when empty."""
    resources = node.resolve(settings.resources)
    if resources is None or not allows(settings, node):
        return None
    if not node.cpus and not resources.gpus and not resources.custom and settings.placement.node != node.id:
        return None  # A node without CPUs is kept free on purpose, also from workers that ask for none.
    need = amounts_of(resources)
    return need if Room(node).fits(need) else None


class Room:
    """What is left of one node. GPUs are kept apart, as a share cannot span two of them."""

    __slots__ = ("_free", "_gpus")

    def __init__(self, node: Node, held_by_others: Amounts | None = None) -> None:
        others = held_by_others or {}
        self._free = {name: units - others.get(name, 0) for name, units in amounts_of(node.resources).items()}
        whole, part = divmod(max(0, self._free.pop("GPU", 0)), UNIT)
        self._gpus = [UNIT] * whole + [part] * bool(part)

    def copy(self) -> Room:
        """An independent copy."""
        room = object.__new__(Room)
        room._free, room._gpus = dict(self._free), list(self._gpus)
        return room

    @property
    def cpus(self) -> int:
        """The free CPUs, in units."""
        return self._free.get("CPU", 0)

    @property
    def state(self) -> tuple[object, ...]:
        """Equal for two rooms that have the same left."""
        return (*sorted(self._free.items()), *sorted(self._gpus))

    def fits(self, need: Amounts) -> bool:
        """Whether one more such worker has room."""
        return all(
            self._devices(units) is not None if name == "GPU" else self._free.get(name, 0) >= units
            for name, units in need.items()
        )

    def take(self, need: Amounts) -> None:
        """Book one worker."""
        for name, units in need.items():
            if name != "GPU":
                self._free[name] = self._free.get(name, 0) - units
            else:
                for device in self._devices(units) or ():
                    self._gpus[device] -= min(units, UNIT)

    def _devices(self, units: int) -> list[int] | None:
        """The fullest GPUs that have room, which is how Ray packs them."""
        share, count = min(units, UNIT), math.ceil(units / UNIT)
        found = sorted((d for d, free in enumerate(self._gpus) if free >= share), key=self._gpus.__getitem__)
        return found[:count] if len(found) >= count else None
