"""Chooses, for each phase, between an engine's own scheduler and the actor pool. Nothing here imports Ray."""

from __future__ import annotations

import abc
import enum
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import attrs

from curator_exec.backend import (
    Cluster,
    Node,
    PipelineSpec,
    Plan,
    PoolLayout,
    StepPlan,
    StepSpec,
)
from curator_exec_backends._ray.engine_plan import EnginePlan, source_plan, usable
from curator_exec_backends._ray.translate import ActorPoolPlan

if TYPE_CHECKING:
    from curator_exec_backends._ray.execution import Execution, Launch


class Fallback(enum.Enum):
    """Every reason for which the actor pool runs a phase in place of Ray Data or Xenna. The manual lists these."""

    POOL = "it is a Pool, whose workers come and go with its calls"
    PLACEMENT_GROUP = "{} runs in a placement group"
    GPU_SHARES = "{} needs a different share of a GPU on different nodes"
    NO_ROOM = "its steps must all have their workers at once, and these nodes cannot promise them room"
    STALLED = "some of its workers do not start, although the nodes had room for them"
    KEEPS_FAILING = "it keeps failing: {}"


@attrs.frozen
class Refusal:
    """Why an engine's scheduler cannot run some steps. As text, it follows the word "because"."""

    fallback: Fallback
    subject: str = ""

    def __str__(self) -> str:
        return self.fallback.value.format(self.subject)


class NativeScheduler(abc.ABC):
    """An engine's own scheduler."""

    name: ClassVar[str]

    latency_s: ClassVar[float]
    """What it costs to move a bundle through one step."""

    spare_bundles: ClassVar[int] = 1
    """How many short bundles, for each worker, must be queued or travelling so that it never waits for one."""

    waits_for_room: ClassVar[bool] = False
    """Whether Ray chooses its workers' nodes, so that they may be asked for while a source stage still runs."""

    @abc.abstractmethod
    def translate(
        self, steps: Sequence[StepSpec], pools: Sequence[PoolLayout], nodes: Sequence[Node]
    ) -> Sequence[EnginePlan]:
        """The engine's settings for steps that run together. Pure. Without `nodes`, they are yet to come."""

    @abc.abstractmethod
    def launch(self, launch: Launch) -> Execution:
        """Import the engine and start workers."""

    def load(self) -> None:  # noqa: B027
        """Import the engine ahead of `launch`, while the driver has nothing else to do."""

    def most_tasks(self, plans: Sequence[EnginePlan]) -> int | None:
        """The most tasks that one bundle may hold under these plans, if there is a limit."""
        return None


def translate_phases(scheduler: NativeScheduler, spec: PipelineSpec, cluster: Cluster) -> Plan:
    """The plan of a backend whose engine schedules each phase that it can."""
    plans: list[StepPlan] = []
    reasons: list[str] = []
    phases = [phase.steps for phase in spec.phases if phase.steps]
    for steps in phases:
        planned = translate_phase(scheduler, steps, spec, cluster.nodes)
        if planned == Refusal(Fallback.NO_ROOM) and _may_get_room(steps, spec, cluster):
            planned = translate_phase(scheduler, steps, spec, None)
        if isinstance(planned, Refusal):
            where = f"the phase that starts at {steps[0].name!r}" if phases[1:] else "this pipeline"
            reasons.append(f"{scheduler.name} cannot schedule {where}, because {planned}")
            plans += (ActorPoolPlan.of(step, cluster.at_most) for step in steps)
        else:
            plans += planned
    names = [scheduler.name] * (len(reasons) < len(phases) or not phases) + [Plan.CORE_SCHEDULER] * bool(
        reasons
    )
    return Plan(steps=plans, scheduler=" and ".join(names), reason="; ".join(reasons))


def translate_phase(
    scheduler: NativeScheduler,
    steps: Sequence[StepSpec],
    spec: PipelineSpec,
    nodes: Sequence[Node] | None,
    weights: Sequence[float] | None = None,
) -> list[EnginePlan] | Refusal:
    """One phase's steps, on `nodes` or else on nodes yet to come. `weights` are the engine's steps' measured times."""
    for step in steps:
        if step.settings.placement.group_id:
            return Refusal(Fallback.PLACEMENT_GROUP, repr(step.name))
    first = int(starts_with_source(steps, spec))
    source_pool, pools = (
        PoolLayout.for_steps(steps[:first], nodes),
        PoolLayout.for_steps(steps[first:], nodes, weights),
    )
    if source_pool is None or pools is None:
        return Refusal(Fallback.NO_ROOM)
    for step, pool in zip(steps[first:], pools, strict=True):
        if len({node.resolve(step.settings.resources) for node in usable(pool, nodes or ())}) > 1:
            return Refusal(Fallback.GPU_SHARES, repr(step.name))
    source = [source_plan(steps[0], pool, nodes or ()) for pool in source_pool]
    return [*source, *scheduler.translate(steps[first:], pools, nodes or ())]


def starts_with_source(steps: Sequence[StepSpec], spec: PipelineSpec) -> bool:
    """Whether the first of a phase's steps runs once, before the others start."""
    is_first = bool(spec.phases[0].steps) and not steps[0].index
    return spec.has_source and is_first and len(steps) > 1 and not steps[0].settings.sizing


def _may_get_room(steps: Sequence[StepSpec], spec: PipelineSpec, cluster: Cluster) -> bool:
    pooled = steps[starts_with_source(steps, spec) :]
    return cluster.can_grow and (
        not cluster.spare or PoolLayout.for_steps(pooled, cluster.at_most) is not None
    )
