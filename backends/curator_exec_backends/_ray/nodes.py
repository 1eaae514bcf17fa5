"""Reads Ray's nodes, and the bundles of the placement groups that stages name."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from curator_exec.backend import Node, PipelineSpec
from curator_exec.toolkit import gpu_memory_gb
from curator_exec_backends._ray.internals import free_resources
from curator_exec_backends._ray.liveness import silent_nodes

_PROBE_S = 60
_GROUP_WAIT_S = 5


class NodeReader:
    """Takes snapshots of the nodes for one pipeline.

    Attributes:
        has_silent_nodes: As in `Cluster`, for the last snapshot.
    """

    def __init__(self, spec: PipelineSpec) -> None:
        placements = [step.settings.placement for step in spec.steps]
        self.groups = {placement.group_id: placement.group for placement in placements if placement.group_id}
        self._needs_gpu_memory = any(step.settings.resources.gpu_memory_gb for step in spec.steps)
        self._gpu_memory: dict[str, float | None] = {}
        self.has_silent_nodes = False
        for group in self.groups.values():
            group.wait(_GROUP_WAIT_S)

    def nodes(self) -> list[Node]:
        """The live nodes, then the bundles."""
        entries = {entry["NodeID"]: entry for entry in ray.nodes() if entry["Alive"]}
        silent = silent_nodes(entries)
        self.has_silent_nodes = bool(silent)
        entries = {node_id: entry for node_id, entry in entries.items() if node_id not in silent}
        free = free_resources()
        if self._needs_gpu_memory:
            self._learn_gpu_memory(entries)
        machines = {}
        for node_id, entry in entries.items():
            own = {name: n for name, n in entry["Resources"].items() if not name.startswith("node:")}
            own.pop("object_store_memory", None)
            machines[node_id] = Node(
                id=node_id,
                labels=entry["Labels"],
                head="node:__internal_head__" in entry["Resources"],
                gpu_memory_gb=self._gpu_memory.get(node_id),
                **_amounts(own, free.get(node_id, own)),
            )
        return [*machines.values(), *self._bundles(machines, free)]

    def _bundles(
        self, machines: Mapping[str, Node], free: Mapping[str, Mapping[str, float]]
    ) -> Iterator[Node]:
        for group_id, group in self.groups.items():
            table = ray.util.placement_group_table(group)
            for index, node_id in table["bundles_to_node_id"].items():
                if table["state"] in ("CREATED", "RESCHEDULING") and node_id in machines:
                    own, on_node = table["bundles"][index], free.get(node_id, {})
                    left = {name: on_node.get(f"{name}_group_{index}_{group_id}", 0) for name in own}
                    yield attrs.evolve(machines[node_id], group=group_id, bundle=index, **_amounts(own, left))

    def _learn_gpu_memory(self, entries: Mapping[str, Any]) -> None:
        probes = {}
        for node_id, entry in entries.items():
            if node_id not in self._gpu_memory and entry["Resources"].get("GPU"):
                try:
                    self._gpu_memory[node_id] = float(entry["Labels"][Node.GPU_MEMORY_LABEL])
                except (KeyError, ValueError):
                    self._gpu_memory[node_id] = None
                    probes[node_id] = run_on(node_id, gpu_memory_gb)
        for node_id, probe in probes.items():
            with contextlib.suppress(ray.exceptions.RayError):
                self._gpu_memory[node_id] = min(ray.get(probe, timeout=_PROBE_S), default=None)


def _amounts(total: Mapping[str, float], free: Mapping[str, float]) -> dict[str, Any]:
    """The fields of a `Node` that hold resources."""
    scale = {name: 2**-30 if name == "memory" else 1 for name in total}
    custom = {name: amount * scale[name] for name, amount in total.items()}
    used = {name: round((amount - free.get(name, 0)) * scale[name], 4) for name, amount in total.items()}
    return {
        "cpus": custom.pop("CPU", 0),
        "gpus": custom.pop("GPU", 0),
        "memory_gb": custom.pop("memory", 0),
        "custom": custom,
        "in_use": {name: amount for name, amount in used.items() if amount > 0},
    }


def _call(function: Any, *args: Any) -> Any:
    return function(*args)


_remote_call = ray.remote(num_cpus=0)(_call)


def on_node(node_id: str) -> Any:
    """The scheduling strategy for one node. Unlike a label selector, it fails on a dead node in every release."""
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def run_on(node_id: str, function: Any, *args: Any) -> Any:
    """Start `function` on a node, reserving nothing. It fails if the node is dead."""
    return _remote_call.options(scheduling_strategy=on_node(node_id)).remote(function, *args)
