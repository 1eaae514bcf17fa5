"""The spec in the local backend's terms."""

from __future__ import annotations

from curator_exec import Placement
from curator_exec.backend import Note, PipelineSpec, Plan, StepPlan, StepSpec


def translate(spec: PipelineSpec) -> Plan:
    """One worker for each step."""
    return Plan(steps=[_step(step) for step in spec.steps])


def _step(step: StepSpec) -> StepPlan:
    settings, resources = step.settings, step.settings.resources
    hosted = [name for name in ("max_calls", "timeout_s", "env") if getattr(settings, name)]
    notes = [Note(name, "emulated", "the stage runs in a child process") for name in hosted]
    if settings.sizing:
        notes.append(Note("sizing", "approximate", "the local backend has one worker for each stage"))
    if resources.gpus or resources.gpu_memory_gb or resources.memory_gb or resources.custom:
        notes.append(
            Note("resources", "approximate", "the local backend reserves nothing and hides no device")
        )
    if settings.labels or settings.placement != Placement():
        notes.append(Note("placement", "approximate", "the local backend runs on this machine"))
    return StepPlan(native={"workers": 1, "child_process": bool(hosted)}, notes=notes)
