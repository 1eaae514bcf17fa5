"""The spec as arguments of `map_batches`. They are built here and nowhere else."""

from __future__ import annotations

from curator_exec.backend import Cluster, PipelineSpec, Plan, StepPlan, StepSpec, worker_count
from curator_exec_backends._ray.translate import hosted_max_calls, remote_options, shared_notes


def translate(spec: PipelineSpec, cluster: Cluster) -> Plan:
    """A `map_batches` for each step. `compute` holds the arguments of its `ActorPoolStrategy`."""
    return Plan(steps=[_step(step, spec, cluster) for step in spec.steps])


def _step(step: StepSpec, spec: PipelineSpec, cluster: Cluster) -> StepPlan:
    count, settings = worker_count(step, spec, cluster), step.settings
    sizes = {"min_size": count.minimum, "initial_size": count.initial, "max_size": count.maximum}
    native = {
        "compute": {name: max(size, 1) for name, size in sizes.items()},
        "map_batches": {"batch_size": None, "batch_format": "pyarrow", "zero_copy_batch": True},
        "options": remote_options(step, cluster),
        "max_calls": settings.max_calls,
        "child_process": bool(settings.max_calls or settings.timeout_s),
    }
    return StepPlan(native=native, notes=[*shared_notes(step), *hosted_max_calls(step)])
