"""A per-node snapshot of a cluster."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import attrs

from curator_exec._model.errors import SpecError, suggest
from curator_exec._model.settings import Resources
from curator_exec._util import checks, machine

_GPU_SHARES = 10_000  # Ray's resolution.
_MOST_NODES = 10_000


@attrs.frozen(kw_only=True)
class Node:
    """One machine, or one bundle of a placement group on it.

    Attributes:
        gpu_memory_gb: The memory of its smallest GPU, if known.
        in_use: What all jobs together hold right now, by resource: "CPU", "GPU", "memory" (in GB) or custom.
        group: The placement group that this bundle belongs to. Only stages that name it run here.
    """

    GPU_MEMORY_LABEL: ClassVar[str] = "curator-exec/gpu-memory-gb"

    id: str
    cpus: float = 0
    gpus: float = 0
    gpu_memory_gb: float | None = None
    memory_gb: float = 0
    custom: Mapping[str, float] = attrs.field(factory=dict, hash=False)
    labels: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    head: bool = False
    in_use: Mapping[str, float] = attrs.field(factory=dict, hash=False)
    group: str | None = None
    bundle: int | None = None

    @property
    def key(self) -> str:
        """Tells the bundles on one machine apart."""
        return self.id if self.group is None else f"{self.group}/{self.bundle}"

    @property
    def resources(self) -> Resources:
        """All that the node has."""
        return Resources(cpus=self.cpus, gpus=self.gpus, memory_gb=self.memory_gb, custom=self.custom)

    def resolve(self, resources: Resources) -> Resources | None:
        """A request with `gpu_memory_gb` turned into a share of one of the node's GPUs. None if no GPU holds it."""
        if not resources.gpu_memory_gb:
            return resources
        if not self.gpu_memory_gb or resources.gpu_memory_gb > self.gpu_memory_gb:
            return None
        share = math.ceil(resources.gpu_memory_gb / self.gpu_memory_gb * _GPU_SHARES - 1e-9)
        return resources.with_(gpus=max(share, 1) / _GPU_SHARES, gpu_memory_gb=0)


@attrs.frozen(kw_only=True)
class Cluster:
    """The nodes that are up, and what is known about those that may come.

    Attributes:
        can_grow: Whether an autoscaler may add nodes.
        spare: The nodes that it may add, if they were declared. Empty means that their shapes are unknown.
        has_silent_nodes: Some nodes are left out because they have stopped answering, but may yet come back.
    """

    nodes: Sequence[Node]
    can_grow: bool = False
    spare: Sequence[Node] = ()
    has_silent_nodes: bool = False

    @property
    def at_most(self) -> list[Node]:
        """The nodes that are up and the spare ones."""
        return [*self.nodes, *self.spare]

    @classmethod
    def this_machine(cls, *, gpus: bool = True) -> Cluster:
        """One node with the CPUs, RAM and, unless `gpus` is false, the GPUs that this process may use."""
        ids = machine.gpu_ids() if gpus else []
        sizes = machine.gpu_memory_gb() if ids else []
        if all(device.isdigit() and int(device) < len(sizes) for device in ids):
            sizes = [sizes[int(device)] for device in ids]
        node = Node(
            id="this-machine",
            cpus=machine.usable_cpus(),
            gpus=len(ids),
            gpu_memory_gb=min(sizes, default=None),
            memory_gb=round(machine.usable_memory_gb(), 1),
            head=True,
        )
        return cls(nodes=[node])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Cluster:
        """Read a cluster file, which is YAML or JSON with a list of `nodes`.

        An optional list `spare` has the nodes that an autoscaler may add. An entry of either list may have these keys:

        - `name` is the node's id. With a `count`, of up to 10,000, the ids are `NAME-0`, `NAME-1` and so on.
        - `cpus`, `gpus`, `memory_gb` and the mapping `custom` say what each node has.
        - `gpu_memory_gb` is the memory of its smallest GPU.
        - `labels` is a mapping of texts, and `head` says whether it is the head node.
        """
        from curator_exec._config.documents import read_document

        document = read_document(path)
        return cls._checked(document.plain(), document.place_of)

    @classmethod
    def from_dict(cls, data: Any, origin: str = "cluster") -> Cluster:
        """Build a cluster from what a cluster file holds."""
        return cls._checked(data, lambda *_: origin)

    @classmethod
    def _checked(cls, data: Any, place: Callable[..., str]) -> Cluster:
        if not isinstance(data, Mapping) or not data:
            raise SpecError(f"{place()}: expected a list of nodes under the key 'nodes'")
        keys = ("nodes", "spare")
        problems = [
            f"{place(key)}: unknown key {key!r}. {suggest(key, keys)}" for key in data if key not in keys
        ]
        nodes, spare = (_nodes(key, data.get(key, []), place, problems) for key in keys)
        ids = [node.id for node in nodes + spare]
        if len(set(ids)) < len(ids):
            problems.append(f"{place()}: two nodes have one name: give each entry its own")
        if problems:
            raise SpecError(*problems)
        return cls(nodes=nodes, spare=spare, can_grow=bool(spare))


_AMOUNT = checks.number(0)
_NODE_RULES = {
    "name": checks.Rule(lambda v: isinstance(v, str), "text"),
    "count": checks.whole(0, _MOST_NODES),
    "cpus": _AMOUNT,
    "gpus": checks.Rule(
        lambda v: _AMOUNT.test(v) and (v < 1 or v % 1 == 0), "a whole number, or a fraction of one GPU"
    ),
    "gpu_memory_gb": _AMOUNT,
    "memory_gb": _AMOUNT,
    "custom": checks.AMOUNTS,
    "labels": checks.Rule(
        lambda v: isinstance(v, Mapping) and all(isinstance(text, str) for text in v.values()),
        "names mapped to text (put numbers in quotes)",
    ),
    "head": checks.Rule(checks.FLAG.test, "true or false"),
}


def _problems_with(key: str, value: Any) -> list[str]:
    if key not in _NODE_RULES:
        return [f"unknown key {key!r}. {suggest(key, _NODE_RULES)}"]
    is_quoted = isinstance(value, str) and value.replace(".", "", 1).isdigit()
    return [
        problem + ", without quotes" * is_quoted for problem in checks.problems({key: value}, _NODE_RULES)
    ]


def _nodes(section: str, entries: Any, place: Callable[..., str], problems: list[str]) -> list[Node]:
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, Mapping) for entry in entries):
        problems.append(
            f"{place(section)}: {section!r} must be a list of entries such as {{cpus: 8, count: 2}}"
        )
        return []
    nodes = []
    for position, entry in enumerate(entries):
        faults = [
            f"{place(section, position, key)}: {section}[{position}]: {problem}"
            for key, value in entry.items()
            for problem in _problems_with(key, value)
        ]
        problems += faults
        if not faults:
            fields = dict(entry)
            name, count = fields.pop("name", f"{section.rstrip('s')}{position}"), fields.pop("count", 1)
            nodes += [Node(id=name if count == 1 else f"{name}-{n}", **fields) for n in range(count)]
    return nodes
