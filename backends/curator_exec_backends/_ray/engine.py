"""A run on an engine that has a scheduler of its own, with the actor pool beside it for what it cannot run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import cast

import attrs

from curator_exec.backend import Cluster, PhasePlan, PhaseRun, PipelineSpec, StepSpec
from curator_exec_backends._ray.actor_pool import ActorPoolEngine
from curator_exec_backends._ray.autoscaler import Autoscaler
from curator_exec_backends._ray.engine_plan import EnginePlan
from curator_exec_backends._ray.host import host_actor
from curator_exec_backends._ray.native import NativeScheduler, translate_phases
from curator_exec_backends._ray.nodes import NodeReader
from curator_exec_backends._ray.phase import NativePhase
from curator_exec_backends._ray.planner import PhasePlanner
from curator_exec_backends._ray.translate import ActorPoolPlan


class RayEngine(ActorPoolEngine):
    """Gives each phase to `scheduler` or to the actor pool, as the plan says."""

    def __init__(
        self,
        spec: PipelineSpec,
        scheduler: NativeScheduler,
        nodes: NodeReader,
        autoscaler: Autoscaler,
        exits: contextlib.ExitStack,
    ) -> None:
        self._spec, self._scheduler = spec, scheduler
        self._first_seen: Cluster | None = None  # It is what `translate` gets.
        self._phase: NativePhase | None = None
        host_actor()  # It starts while the driver imports the engine.
        super().__init__(nodes, autoscaler, exits)

    def cluster(self) -> Cluster:
        cluster = super().cluster()
        self._first_seen = self._first_seen or cluster
        return cluster

    def start_phase(self, phase: PhasePlan) -> PhaseRun:
        if any(isinstance(plan, ActorPoolPlan) for plan in phase.plans):
            return super().start_phase(phase)
        plans, cluster = cast(Sequence[EnginePlan], phase.plans), self._first_seen or self.cluster()
        steps = [self._spec.steps[step.index] for step in phase.steps]
        own = translate_phases(self._scheduler, self._spec, cluster).steps
        if is_edited := list(plans) != [own[step.index] for step in steps]:
            steps = [step.with_settings(plan.as_settings) for step, plan in zip(steps, plans, strict=True)]
        planner = PhasePlanner(self._scheduler, self._spec, steps, plans, cluster.nodes, is_edited=is_edited)
        self._phase = NativePhase(self, phase, planner, functools.partial(self._start_on_pool, phase, steps))
        return self._phase

    def close(self) -> None:
        try:
            if self._phase:  # A second Ctrl-C may have cut its own closing short.
                self._phase.close(0)
        finally:
            super().close()

    def _start_on_pool(self, phase: PhasePlan, steps: Sequence[StepSpec]) -> PhaseRun:
        plans = [ActorPoolPlan.of(step) for step in steps]
        runners = [runner.following(plan) for runner, plan in zip(phase.runners, plans, strict=True)]
        return super().start_phase(attrs.evolve(phase, steps=steps, plans=plans, runners=runners))
