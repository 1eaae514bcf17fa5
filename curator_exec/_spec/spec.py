"""The frozen, backend-neutral description of a pipeline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import attrs

from curator_exec._authoring.stage import Barrier, ProcessingStage
from curator_exec._model.routes import Markers
from curator_exec._model.settings import Settings


@attrs.frozen(kw_only=True)
class StageSpec:
    """A processing stage with its checked settings. `batches` says that it defines `process_batch`."""

    stage: ProcessingStage[Any, Any] = attrs.field(eq=False, repr=False)
    settings: Settings
    batches: bool

    @property
    def name(self) -> str:
        """The stage's name, unique in its pipeline."""
        return self.settings.name

    @property
    def branch(self) -> Markers:
        """The branches that it is in."""
        return self.settings.branch


@attrs.frozen(kw_only=True)
class BarrierSpec:
    """A barrier under its unique name."""

    stage: Barrier[Any, Any] = attrs.field(eq=False, repr=False)
    name: str
    branch: Markers = ()


@attrs.frozen
class StageGroup:
    """A stage as the user wrote it, with the names of the compiled stages that stand for it."""

    name: str
    stages: tuple[str, ...]
    kind: Literal["stage", "composite", "fork"] = "stage"


@attrs.frozen(kw_only=True)
class StepSpec:
    """Stages that share their workers.

    Attributes:
        boundary: Why they are not fused with the step before.
        is_source: The last of them finds the sources that a checkpoint records.
    """

    index: int
    stages: tuple[StageSpec, ...]
    boundary: str
    is_source: bool = False

    @property
    def name(self) -> str:
        """The names of the step's stages."""
        return "+".join(stage.name for stage in self.stages)

    @property
    def settings(self) -> Settings:
        """The first stage's settings. All that concern workers are equal throughout a step."""
        return self.stages[0].settings

    @property
    def batch_size(self) -> int:
        """How many tasks one call takes."""
        return self.settings.batch_size if self.stages[0].batches else 1

    @property
    def first_credit(self) -> int:
        """How many tasks a worker that holds nothing can begin at once. One task's rows may keep it busy."""
        return self.batch_size * (1 if self.settings.per_row else self.settings.concurrency)

    def with_settings(self, change: Callable[[Settings], Settings]) -> StepSpec:
        """A copy in which each stage has the settings that `change` makes of its own."""
        stages = (attrs.evolve(stage, settings=change(stage.settings)) for stage in self.stages)
        return attrs.evolve(self, stages=tuple(stages))


@attrs.frozen(kw_only=True)
class PhaseSpec:
    """Steps that run together, and the barrier that ends them, if any."""

    steps: tuple[StepSpec, ...]
    barrier: BarrierSpec | None


@attrs.frozen(kw_only=True)
class PipelineSpec:
    """What `Pipeline.compile` returns, and all that a backend is told about a pipeline.

    `has_source` says that the run has no inputs, so that its first step is called once. Until a run sets it, that is
    assumed of a first stage that fans out. `dropped_writer` is set by a run that keeps dropped rows.
    """

    name: str
    phases: tuple[PhaseSpec, ...]
    groups: tuple[StageGroup, ...] = ()
    dropped_writer: StageSpec | None = None
    has_source: bool = attrs.field()

    @has_source.default
    def _starts_with_fan_out(self) -> bool:
        return any(step.settings.fan_out for step in self.phases[0].steps[:1])

    @property
    def steps(self) -> tuple[StepSpec, ...]:
        """The steps of all phases, in order."""
        return tuple(step for phase in self.phases for step in phase.steps)

    @property
    def with_hooks(self) -> tuple[StageSpec | BarrierSpec, ...]:
        """All whose hooks the driver calls: the stages, and the writer of dropped rows."""
        return (*self.stages, self.dropped_writer) if self.dropped_writer else self.stages

    @property
    def stages(self) -> tuple[StageSpec | BarrierSpec, ...]:
        """Every stage and barrier, in order."""
        found: list[StageSpec | BarrierSpec] = []
        for phase in self.phases:
            found += (stage for step in phase.steps for stage in step.stages)
            if phase.barrier:
                found.append(phase.barrier)
        return tuple(found)

    def name_as_written(self, stage: str) -> str:
        """The name of the user's stage that a compiled stage stands for, or is a part of."""
        return next((g.name for g in self.groups if g.kind != "fork" and stage in g.stages), stage)
