"""What the plans of Ray Data and Xenna have in common. Nothing here imports Ray."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import attrs

from curator_exec.backend import Autoscale, Fixed, Node, Note, PoolLayout, Settings, StepPlan, StepSpec
from curator_exec_backends._ray.translate import NODE_LABEL, ActorOptions, shared_notes


@attrs.frozen(kw_only=True)
class EnginePlan(StepPlan, abc.ABC):
    """A step whose workers an engine starts. With `max_calls` its stages run in a child process, which can be replaced.

    Attributes:
        options: What each worker reserves.
        takes_turns: It shares its CPUs with another step, and works only while that does not.
    """

    options: ActorOptions
    takes_turns: bool | None = None

    @property
    @abc.abstractmethod
    def pool(self) -> Autoscale:
        """The bounds of the step's pool."""

    @property
    def most_workers(self) -> int:
        """How many workers the engine may give the step."""
        return self.pool.maximum or self.pool.initial

    def applied_to(self, settings: Settings) -> Settings:
        cpus = self.options.num_cpus * (2 if self.takes_turns else 1)
        return attrs.evolve(
            super().applied_to(settings), resources=self.options.as_resources().with_(cpus=cpus)
        )

    def as_settings(self, settings: Settings) -> Settings:
        """The settings that ask for this plan. After a user has edited it, any new plan is made from these."""
        sizing = Fixed(self.most_workers) if self.pool.minimum == self.most_workers else self.pool
        return attrs.evolve(self.applied_to(settings), sizing=sizing)


@attrs.frozen(kw_only=True)
class SourcePlan(EnginePlan):
    """A step that is called once, on a plain actor."""

    @property
    def pool(self) -> Autoscale:
        return Autoscale(1, 1, 1)

    def as_settings(self, settings: Settings) -> Settings:
        return attrs.evolve(super().as_settings(settings), sizing=None)


def usable(pool: PoolLayout, nodes: Sequence[Node]) -> list[Node]:
    """Those of `nodes` that a pool may use."""
    return [node for node in nodes if node.id in pool.nodes and node.group is None]


def shared_fields(step: StepSpec, pool: PoolLayout, nodes: Sequence[Node], pinned: str) -> dict[str, Any]:
    """The fields that every `EnginePlan` has. `pinned` says how workers are kept to their nodes."""
    settings, options, notes = (
        step.settings,
        ActorOptions.of(step, usable(pool, nodes)),
        shared_notes(step, pinned),
    )
    if settings.max_calls:
        notes.append(
            Note("max_calls", "emulated", "the stage runs in a child process of the actor, which is replaced")
        )
    if pool.shares_cpus:
        options = attrs.evolve(options, num_cpus=int(options.num_cpus * 5000) / 10_000)
        notes.append(
            Note("workers", "emulated", "for lack of CPUs it shares them with another step, by turns")
        )
    if not nodes:
        notes.append(
            Note("nodes", "emulated", "the run waits for the autoscaler, and plans for the nodes that come")
        )
    return {
        "options": options,
        "takes_turns": pool.shares_cpus or None,
        "max_calls": settings.max_calls,
        "child_process": bool(settings.max_calls or settings.timeout_s),
        "notes": notes,
    }


def source_plan(step: StepSpec, pool: PoolLayout, nodes: Sequence[Node]) -> SourcePlan:
    """The plan of a step that is called once."""
    if step.settings.resources.gpu_memory_gb:  # The share is that of one node.
        pool = attrs.evolve(pool, nodes=tuple(pool.layout)[:1])
    fields = shared_fields(step, pool, nodes, "a label selector")
    if len(nodes) > 1:
        selector = {NODE_LABEL: f"in({','.join(pool.nodes)})"}
        fields["options"] = attrs.evolve(fields["options"], label_selector=selector)
    text = (
        "with no inputs, this step is called once, on a plain actor whose room then goes to the other steps"
    )
    fields["notes"].insert(0, Note("source", "emulated", text))
    return SourcePlan(**fields)
