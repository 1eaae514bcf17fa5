"""What a stage can ask for. These types only hold values; `rules` checks them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import attrs


@attrs.frozen(kw_only=True)
class Resources:
    """What one worker reserves. These are reservations and not limits: nothing stops a worker from using more.

    The values are checked when a stage that uses them is made.

    Attributes:
        cpus: CPUs, which may be a fraction. OpenMP, BLAS, Rayon and Polars get a thread for each whole one.
        gpus: Whole GPUs, or a share of one. The worker sees only these in `CUDA_VISIBLE_DEVICES`.
        gpu_memory_gb: In place of `gpus`, the share of one GPU that has this much memory, rounded up. A GPU's memory is
            read on its node, or from the node's label `curator-exec/gpu-memory-gb`. It is never guessed.
        memory_gb: RAM.
        custom: Any other resources that nodes declare. For "neuron_cores", the worker gets `NEURON_RT_VISIBLE_CORES`
            and `NEURON_RT_NUM_CORES`.
    """

    cpus: float = 1
    gpus: float = 0
    gpu_memory_gb: float = 0
    memory_gb: float = 0
    custom: Mapping[str, float] = attrs.field(factory=dict, hash=False)

    def with_(self, **changes: Any) -> Resources:
        """A changed copy."""
        return attrs.evolve(self, **changes)

    def __str__(self) -> str:
        named = {
            "CPU": self.cpus,
            "GPU": self.gpus,
            "GB of GPU memory": self.gpu_memory_gb,
            "GB of RAM": self.memory_gb,
            **self.custom,
        }
        return ", ".join(f"{amount:g} {name}" for name, amount in named.items() if amount) or "no resources"


@attrs.frozen(kw_only=True)
class Placement:
    """Where a stage's workers may go, beyond its `labels`.

    Attributes:
        exclude_head: Keep off the cluster's head node.
        node: Run on the node with this id.
        soft: With `node`: use other nodes for the workers that do not fit there.
        spread: "even" shares the workers evenly among the nodes that have room. "strict" allows one
            worker on a node, and refuses a pool that needs more nodes than there are.
        group: A Ray placement group that the caller reserved. The workers run inside its bundles.
    """

    exclude_head: bool = False
    node: str | None = None
    soft: bool = False
    spread: Literal["even", "strict"] | None = None
    group: Any = attrs.field(default=None, hash=False)

    @property
    def group_id(self) -> str | None:
        """The id of `group`, as text."""
        return None if self.group is None else str(self.group.id.hex())


@attrs.frozen
class Fixed:
    """A pool of exactly `count` workers."""

    count: int

    def __str__(self) -> str:
        return f"num_workers={self.count}"


@attrs.frozen
class PerNode:
    """`count` workers on each eligible node, and never more."""

    count: float

    def __str__(self) -> str:
        return f"num_workers_per_node={self.count:g}"


@attrs.frozen
class Autoscale:
    """A pool that starts at `initial` and moves between its bounds. No `maximum` means what fits."""

    minimum: int
    maximum: int | None
    initial: int

    def __str__(self) -> str:
        return f"min_workers={self.minimum}, max_workers={self.maximum}, initial_workers={self.initial}"


Sizing = Fixed | PerNode | Autoscale | None


@attrs.frozen(kw_only=True)
class Settings:
    """A stage's checked settings. `concurrency` and `fan_out` hold the value in force, given or not."""

    name: str
    resources: Resources
    sizing: Sizing
    batch_size: int
    max_calls: int | None
    retries: int
    retry_backoff_s: float
    on_error: Literal["raise", "skip"]
    max_failures: int | None
    timeout_s: float | None
    labels: Mapping[str, str] = attrs.field(hash=False)
    placement: Placement
    env: Mapping[str, str] = attrs.field(hash=False)
    fan_out: bool
    concurrency: int = 1
    rate_limit: float | None = None
    branch: tuple[int, ...] = ()  # Set by the compiler: see `routes`.
    is_async: bool = False
    per_row: bool = False

    @property
    def concurrent(self) -> bool:
        """Whether calls run on their worker's event loop, so that it can hold several bundles at once."""
        return (
            self.is_async
            or self.concurrency > 1
            or self.rate_limit is not None
            or (self.per_row and self.timeout_s is not None)
        )

    @property
    def cancels_calls(self) -> bool:
        """Whether a worker ends a late call itself. Otherwise the call is its only one, and its process is killed."""
        return self.is_async or self.concurrency > 1 or self.per_row
