"""The spec as pools of Ray actors."""

from __future__ import annotations

from curator_exec.backend import Cluster, PipelineSpec, Plan, StepPlan, StepSpec, worker_count
from curator_exec_backends._ray.translate import remote_options, shared_notes


def translate(spec: PipelineSpec, cluster: Cluster) -> Plan:
    """A pool for each step. `max_calls` replaces the actor."""
    return Plan(steps=[_step(step, spec, cluster) for step in spec.steps])


def _step(step: StepSpec, spec: PipelineSpec, cluster: Cluster) -> StepPlan:
    count = worker_count(step, spec, cluster)
    native = {
        "actors": {"min": count.minimum, "initial": count.initial, "max": count.maximum},
        "options": remote_options(step, cluster),
        "max_calls": step.settings.max_calls,
        "child_process": bool(step.settings.timeout_s),
    }
    return StepPlan(native=native, notes=shared_notes(step))
