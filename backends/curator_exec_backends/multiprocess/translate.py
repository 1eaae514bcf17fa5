"""Makes the multiprocess backend's plan."""

from __future__ import annotations

from curator_exec.backend import Note, PipelineSpec, Plan, PoolPlan, StepSpec

_IN_CHILD = {
    "timeout_s": "the stage runs in a child process, which is killed and replaced",
    "env": "the stage runs in a child process, so that the variables are set before Python starts",
}


class ProcessPoolPlan(PoolPlan):
    """A step as a pool of forked processes. After `max_calls`, a process ends and another is forked."""

    WORKERS_ARE = "processes"


def translate(spec: PipelineSpec) -> Plan:
    """A pool of processes for each step."""
    return Plan(steps=[_step(step) for step in spec.steps])


def _step(step: StepSpec) -> ProcessPoolPlan:
    notes = [Note(name, "emulated", text) for name, text in _IN_CHILD.items() if getattr(step.settings, name)]
    return ProcessPoolPlan.of(step, child_process=bool(notes), notes=notes)
