"""What `translate` returns: a pipeline in an engine's own terms. The run follows it, and not the stages' settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import attrs

from curator_exec._model.settings import Autoscale, Fixed, PerNode, Resources, Settings, Sizing
from curator_exec._spec.spec import PipelineSpec, StepSpec


@attrs.frozen
class Note:
    """How a backend meets a setting that its engine does not have. The core refuses "unsupported"."""

    setting: str
    kind: Literal["emulated", "approximate", "unsupported"]
    text: str


@attrs.frozen(kw_only=True)
class StepPlan:
    """One step. An adapter's subclass adds its engine's own settings as fields, which `explain` shows.

    Attributes:
        max_calls: After this many calls the stages' process is replaced.
        child_process: The stages run in a child of the worker, which the worker can kill and replace.
    """

    WORKERS_ARE: ClassVar[str | None] = None
    """Under the core's scheduler: the engine's word for workers, under which `explain` shows how many there will be."""

    max_calls: int | None = None
    child_process: bool = False
    notes: Sequence[Note] = ()

    def applied_to(self, settings: Settings) -> Settings:
        """A stage's settings, with those that this plan decides replaced by the plan's."""
        return attrs.evolve(settings, max_calls=self.max_calls)

    @property
    def native(self) -> dict[str, Any]:
        """The plan as plain data, without the notes and the fields that are not set."""
        fields: dict[str, Any] = _plain(self)
        fields.pop("notes", None)
        return {name: fields[name] for name in sorted(fields, key=attrs.fields_dict(StepPlan).__contains__)}


@attrs.frozen(kw_only=True)
class PoolPlan(StepPlan):
    """A step under the core's scheduler.

    Attributes:
        workers: How many workers it gets. With None, the scheduler decides by the load.
        resources: What each worker reserves.
    """

    workers: Sizing
    resources: Resources

    @classmethod
    def of(cls, step: StepSpec, **fields: Any) -> Self:
        """The plan that gives a step what it asks for, except where `fields` say otherwise."""
        settings = step.settings
        asked = {"workers": settings.sizing, "resources": settings.resources, "max_calls": settings.max_calls}
        return cls(**{**asked, **fields})

    def applied_to(self, settings: Settings) -> Settings:
        return attrs.evolve(super().applied_to(settings), sizing=self.workers, resources=self.resources)


@attrs.frozen(kw_only=True)
class Plan:
    """One `StepPlan` for each of the spec's steps, in order.

    Attributes:
        scheduler: Who places workers and queues tasks: the core's scheduler, or else the engine, by name.
        reason: Why an engine that has a scheduler of its own cannot use it for this pipeline.
    """

    CORE_SCHEDULER: ClassVar[str] = "curator-exec"

    steps: Sequence[StepPlan]
    scheduler: str = CORE_SCHEDULER
    reason: str = ""

    def applied_to(self, spec: PipelineSpec) -> PipelineSpec:
        """The pipeline as this plan runs it."""
        phases = (
            attrs.evolve(
                phase,
                steps=tuple(step.with_settings(self.steps[step.index].applied_to) for step in phase.steps),
            )
            for phase in spec.phases
        )
        return attrs.evolve(spec, phases=tuple(phases))


def _plain(value: Any) -> Any:
    if isinstance(value, Fixed | PerNode | Autoscale | Resources):
        return str(value)
    if attrs.has(type(value)):
        fields = attrs.asdict(value, recurse=False).items()
        return {name: _plain(field) for name, field in fields if field is not None and field != {}}
    return dict(value) if isinstance(value, Mapping) else value
