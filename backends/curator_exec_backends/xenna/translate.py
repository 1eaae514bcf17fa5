"""The spec in Xenna's terms."""

from __future__ import annotations

from curator_exec.backend import Cluster, Note, PipelineSpec, Plan, StepPlan, StepSpec, worker_count
from curator_exec_backends._ray.translate import hosted_max_calls, remote_options, shared_notes

_SLOTS = 4  # More than the driver ever gives a worker.


def translate(spec: PipelineSpec, cluster: Cluster) -> Plan:
    """A `StageSpec` for each step. Xenna's own actors reserve nothing in Ray; with `options`, these do."""
    return Plan(steps=[_step(step, spec, cluster) for step in spec.steps])


def _step(step: StepSpec, spec: PipelineSpec, cluster: Cluster) -> StepPlan:
    count, settings, options = worker_count(step, spec, cluster), step.settings, remote_options(step, cluster)
    fixed = settings.sizing is not None and count.minimum == count.maximum
    native = {
        "stage_spec": {"num_workers": count.maximum if fixed else None, "slots_per_actor": _SLOTS},
        "workers": {"min": count.minimum, "initial": count.initial, "max": count.maximum},
        "required_resources": {"cpus": options["num_cpus"], "gpus": options.get("num_gpus", 0)},
        "options": options,
        "max_calls": settings.max_calls,
        "child_process": bool(settings.max_calls or settings.timeout_s),
    }
    notes = [*shared_notes(step), *hosted_max_calls(step)]
    if settings.sizing and not fixed:
        notes.append(
            Note("min/max/initial_workers", "emulated", "the planner keeps Xenna's pool within bounds")
        )
    for setting in ("memory_gb", "custom"):
        if getattr(settings.resources, setting):
            notes.append(Note(setting, "emulated", "Xenna counts only CPUs and GPUs, so Ray reserves it"))
    if settings.labels:
        notes.append(Note("labels", "emulated", "each actor is pinned to a node that the planner chose"))
    return StepPlan(native=native, notes=notes)
