"""A step's settings as Ray's own options, and the plan of a step on the actor pool. Nothing here imports Ray."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from curator_exec import Resources
from curator_exec.backend import Autoscale, Fixed, Node, Note, PerNode, Settings, StepPlan, StepSpec
from curator_exec.toolkit import thread_variables

NODE_LABEL = "ray.io/node-id"


@attrs.frozen(kw_only=True)
class ActorOptions:
    """The arguments of `ray.remote` for each of a step's workers."""

    num_cpus: float
    num_gpus: float | None = None
    memory: int | None = None
    resources: Mapping[str, float] = attrs.field(factory=dict)
    label_selector: Mapping[str, str] = attrs.field(factory=dict)
    runtime_env: Mapping[str, Mapping[str, str]] = attrs.field(factory=dict)

    @classmethod
    def of(cls, step: StepSpec, nodes: Sequence[Node] = ()) -> ActorOptions:
        """What a step asks for. `gpu_memory_gb` becomes the largest share of a GPU that it is on any of `nodes`."""
        settings, resources = step.settings, step.settings.resources
        shares = [found.gpus for node in nodes if (found := node.resolve(resources))]
        # A runtime_env doubles a worker's start-up time, so it is kept for what must be set before Python starts.
        variables = {**(thread_variables(resources.cpus) if resources.cpus >= 2 else {}), **settings.env}
        return cls(
            num_cpus=resources.cpus,
            num_gpus=max(shares, default=resources.gpus) or None,
            memory=int(resources.memory_gb * 2**30) or None,
            resources=dict(resources.custom),
            label_selector=dict(settings.labels),
            runtime_env={"env_vars": variables} if variables else {},
        )

    def as_arguments(self) -> dict[str, Any]:
        """The options that are set."""
        return {name: value for name, value in attrs.asdict(self).items() if value or name == "num_cpus"}

    def as_resources(self) -> Resources:
        """What a worker with these options reserves."""
        return Resources(
            cpus=self.num_cpus,
            gpus=self.num_gpus or 0,
            memory_gb=round((self.memory or 0) / 2**30, 6),
            custom={name: amount for name, amount in self.resources.items() if not name.startswith("node:")},
        )


@attrs.frozen(kw_only=True)
class ActorPoolPlan(StepPlan):
    """A step as a pool of plain actors under the core's scheduler. After `max_calls`, the actor is replaced.

    Attributes:
        workers: How many actors it gets. With None, the scheduler decides by the load.
        options: The scheduler adds the node that it has chosen.
        gpu_memory_gb: If set, each actor gets this much of a GPU of its node, in place of `num_gpus`.
    """

    WORKERS_ARE = "actors"

    workers: Fixed | PerNode | Autoscale | None
    options: ActorOptions
    gpu_memory_gb: float | None = None

    @classmethod
    def of(cls, step: StepSpec, nodes: Sequence[Node] = ()) -> ActorPoolPlan:
        """The plan that gives a step what it asks for."""
        settings = step.settings
        return cls(
            workers=settings.sizing,
            options=ActorOptions.of(step, nodes),
            gpu_memory_gb=settings.resources.gpu_memory_gb or None,
            max_calls=settings.max_calls,
            child_process=bool(settings.timeout_s),
            notes=shared_notes(step, "each actor is pinned to a node that the planner chose"),
        )

    def applied_to(self, settings: Settings) -> Settings:
        resources = self.options.as_resources()
        if self.gpu_memory_gb:
            resources = resources.with_(gpus=0, gpu_memory_gb=self.gpu_memory_gb)
        settings = super().applied_to(settings)
        return attrs.evolve(
            settings, sizing=self.workers, resources=resources, labels=self.options.label_selector
        )


def shared_notes(step: StepSpec, pinned: str) -> list[Note]:
    """How settings that no Ray engine has are met. `pinned` says how workers are kept to their nodes."""
    settings, placement = step.settings, step.settings.placement
    emulated = {
        "num_workers_per_node": (isinstance(settings.sizing, PerNode), pinned),
        "placement": (placement.exclude_head or placement.node or placement.spread, pinned),
        "gpu_memory_gb": (settings.resources.gpu_memory_gb, "it becomes a share of each node's smallest GPU"),
        "timeout_s": (settings.timeout_s, "the stage runs in a child process, which is killed and replaced"),
    }
    return [Note(setting, "emulated", text) for setting, (used, text) in emulated.items() if used]
