"""Makes the local backend's plan."""

from __future__ import annotations

import attrs

from curator_exec import Placement, Resources
from curator_exec.backend import Fixed, Note, PipelineSpec, Plan, Settings, StepPlan, StepSpec


@attrs.frozen(kw_only=True)
class LocalPlan(StepPlan):
    """A step whose `workers` are objects in the caller's process. They reserve nothing."""

    workers: int = 1

    def applied_to(self, settings: Settings) -> Settings:
        return attrs.evolve(
            super().applied_to(settings),
            sizing=Fixed(self.workers),
            resources=Resources(cpus=0),
            labels={},
            placement=Placement(),
        )


def translate(spec: PipelineSpec) -> Plan:
    """One worker for each step."""
    return Plan(steps=[_step(step) for step in spec.steps])


def _step(step: StepSpec) -> LocalPlan:
    settings, resources = step.settings, step.settings.resources
    in_child = [name for name in ("max_calls", "timeout_s", "env") if getattr(settings, name)]
    notes = [Note(name, "emulated", "the stage runs in a child process") for name in in_child]
    if settings.sizing:
        notes.append(Note("sizing", "approximate", "the local backend has one worker for each stage"))
    if resources.gpus or resources.gpu_memory_gb or resources.memory_gb or resources.custom:
        notes.append(
            Note("resources", "approximate", "the local backend reserves nothing and hides no device")
        )
    if settings.labels or settings.placement != Placement():
        notes.append(Note("placement", "approximate", "the local backend runs on this machine"))
    return LocalPlan(max_calls=settings.max_calls, child_process=bool(in_child), notes=notes)
