"""Keeps the plans of one phase in line with the nodes and the measured load. Pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from curator_exec.backend import Autoscale, Fixed, Node, PerNode, PipelineSpec, PoolLayout, StepSpec
from curator_exec_backends._ray.engine_plan import EnginePlan
from curator_exec_backends._ray.native import NativeScheduler, Refusal, starts_with_source, translate_phase

_LEAST_GAIN = 1.2
_PAYBACK = 2  # The time saved must be this many times what the restart costs.


class PhasePlanner:
    """The plans in force, and the nodes that they were made for.

    Args:
        is_edited: The plans are not the scheduler's own, so they are replaced only if they must be.

    Attributes:
        first: The position of the first step that the engine schedules. A source step comes before it.
    """

    def __init__(
        self,
        scheduler: NativeScheduler,
        spec: PipelineSpec,
        steps: Sequence[StepSpec],
        plans: Sequence[EnginePlan],
        nodes: Sequence[Node],
        *,
        is_edited: bool,
    ) -> None:
        self.scheduler, self.spec, self.steps, self.plans, self.nodes = scheduler, spec, steps, plans, nodes
        self.first, self._is_edited = int(starts_with_source(steps, spec)), is_edited
        self._weights: Sequence[float] | None = None

    def update(self, nodes: Sequence[Node]) -> Refusal | None:
        """Plan for `nodes`, on which none of the phase's workers runs."""
        if self._is_edited and {node.id for node in self.nodes} == {node.id for node in nodes}:
            return None
        plans = translate_phase(self.scheduler, self.steps, self.spec, nodes, self._weights)
        if isinstance(plans, Refusal):
            return plans
        self.plans, self.nodes = plans, nodes
        return None

    def lacking_to_start(self, nodes: Sequence[Node]) -> Mapping[StepSpec, int]:
        """The workers without which the phase cannot start, and for which `nodes` have no room."""
        return PoolLayout.lacking(self.steps[self.first :], nodes) or PoolLayout.lacking(
            self.steps[: self.first], nodes
        )

    def lacking_to_grow(
        self, nodes: Sequence[Node], live: Mapping[int, int], saturated: Sequence[int]
    ) -> Mapping[StepSpec, int]:
        """The workers that `nodes` lack room for, if each saturated step that may grow had twice its `live` ones."""
        steps, counts = self.steps[self.first :], []
        for step in steps:
            count, sizing = live.get(step.index, 0), step.settings.sizing
            if (
                step.index in saturated
                and step.settings.resources.cpus
                and not isinstance(sizing, Fixed | PerNode)
            ):
                count = min(2 * count, (sizing and sizing.maximum) or 2 * count)
            counts.append(count)
        lacking = PoolLayout.lacking(steps, nodes, counts)
        return {step: count for step, count in lacking.items() if step.index in saturated}

    def wants_other_sizes(
        self, nodes: Sequence[Node], busy_s: Sequence[float], *, left_s: float, restart_s: float
    ) -> bool:
        """Whether new nodes, or the steps' measured times, call for pools that the running ones cannot become."""
        plans = translate_phase(self.scheduler, self.steps, self.spec, nodes, busy_s)
        if isinstance(plans, Refusal):
            return False
        now, then, outgrown = [], [], False
        for step, old, new in list(zip(self.steps, self.plans, plans, strict=True))[self.first :]:
            if isinstance(step.settings.sizing, PerNode):
                outgrown |= new.pool.initial > old.most_workers
                old = new
            now.append(_reachable(step, old, self.nodes))
            then.append(_reachable(step, new, nodes))
        if outgrown or is_worth_restarting(busy_s, now, then, left_s=left_s, restart_s=restart_s):
            self._weights = busy_s
            return True
        return False


def _reachable(step: StepSpec, plan: EnginePlan, nodes: Sequence[Node]) -> int:
    """The most workers that a step can get under a plan. Its `max_workers` may be more than fit."""
    if isinstance(step.settings.sizing, Autoscale) and (alone := PoolLayout.for_steps([step], nodes)):
        return min(plan.most_workers, sum(alone[0].layout.values()))
    return plan.most_workers


def is_worth_restarting(
    busy_s: Sequence[float], now: Sequence[int], then: Sequence[int], *, left_s: float, restart_s: float
) -> bool:
    """Whether going from the worker counts `now` to `then` pays, with `left_s` to go at today's pace.

    `busy_s` is the time that each step has spent on the same inputs. The slowest pool sets the pace.
    """
    before, after = (max(s / n for s, n in zip(busy_s, counts, strict=True)) for counts in (now, then))
    return before > after * _LEAST_GAIN and left_s * (1 - after / before) > _PAYBACK * restart_s
