"""Gives each worker the ids of its accelerators."""

from __future__ import annotations

import math

from curator_exec import Resources
from curator_exec.backend import Node
from curator_exec.toolkit import DEVICE_VARIABLES, gpu_ids, listed_devices


class Devices:
    """The free share of each device. The scheduler has seen to it that every request has room."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._free: dict[str, dict[str, float]] = {}
        self._held: dict[str, list[tuple[str, str, float]]] = {}

    def take(self, worker_id: str, resources: Resources) -> dict[str, tuple[str, ...]]:
        """The fullest devices that have room, by resource name, so that whole ones stay free."""
        taken = {}
        for name, amount in {**resources.custom, "GPU": resources.gpus}.items():
            if amount and name in DEVICE_VARIABLES:
                free, share = (
                    self._free.get(name) or self._free.setdefault(name, self._all(name)),
                    min(amount, 1),
                )
                order = sorted(
                    free, key=lambda d: (True, -free[d]) if free[d] < share - 1e-9 else (False, free[d])
                )
                chosen = order[: math.ceil(amount)]
                taken[name] = tuple(device for device in free if device in chosen)
                for device in chosen:
                    free[device] -= share
                    self._held.setdefault(worker_id, []).append((name, device, share))
        return taken

    def release(self, worker_id: str) -> None:
        """The worker has ended."""
        for name, device, share in self._held.pop(worker_id, ()):
            self._free[name][device] = round(self._free[name][device] + share, 6)

    def _all(self, name: str) -> dict[str, float]:
        """The devices that the caller may see. Any more that were declared are numbered."""
        count = math.ceil(self._node.gpus if name == "GPU" else self._node.custom[name])
        visible = gpu_ids() if name == "GPU" else listed_devices(name)
        ids = dict.fromkeys([*visible, *map(str, range(count))])
        return dict.fromkeys(list(ids)[:count], 1.0)
