"""Compiles stages into a frozen spec: it expands, checks and names them, splits them into phases and fuses them."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from curator_exec._authoring.composite import Fork, Member, Parent, expand, why_not_a_stage
from curator_exec._authoring.settings import read_settings
from curator_exec._authoring.stage import Barrier, Stage
from curator_exec._model import routes
from curator_exec._model.errors import SpecError, suggest
from curator_exec._spec import naming
from curator_exec._spec.spec import BarrierSpec, PhaseSpec, PipelineSpec, StageGroup, StageSpec, StepSpec

_Spec = StageSpec | BarrierSpec


def compile_pipeline(
    name: str, stages: Iterable[Any], *, fuse: bool = True, split_source: bool = False
) -> PipelineSpec:
    """Compile `stages`, or raise one `SpecError` with every problem. It does no I/O.

    `split_source` ends a step at each source stage, so that a checkpoint can see its outputs.
    """
    return compile_members(name, expand(stages), fuse=fuse, split_source=split_source)


def compile_members(
    name: str, members: Sequence[Member], *, fuse: bool = True, split_source: bool = False
) -> PipelineSpec:
    """As `compile_pipeline`, for stages that are expanded already."""
    if not members:
        raise SpecError(f"pipeline {name!r} has no stages: pass stages=[...] or call add_stage")
    problems = [problem for member in members if (problem := why_not_a_stage(member.stage))]
    members = [member for member in members if isinstance(member.stage, Stage)]
    names = naming.unique_names(members)
    problems += naming.name_problems(names)
    specs: list[_Spec] = []
    forks: dict[Parent, int] = {}
    for member, unique in zip(members, names, strict=True):
        stage = copy.copy(member.stage)
        if isinstance(stage, Fork):
            number = forks[member.parents[-1]] = len(forks)
            stage.first_marker = routes.marker(number, 0)
        try:
            specs.append(
                spec_of(stage, unique, tuple(routes.marker(forks[a.fork], a.position) for a in member.arms))
            )
        except SpecError as error:
            problems += error.problems
    problems += _column_problems(specs)
    if problems:
        raise SpecError(*problems)
    specs = _branches_in_line(specs) if forks else specs
    return line_up(name, specs, naming.groups(members, names), fuse=fuse, split_source=split_source)


def line_up(
    name: str,
    specs: Sequence[_Spec],
    groups: Iterable[StageGroup] = (),
    *,
    fuse: bool = True,
    split_source: bool = False,
) -> PipelineSpec:
    """Checked stages, split into phases and fused into steps."""
    return PipelineSpec(name=name, phases=tuple(_phases(specs, fuse, split_source)), groups=tuple(groups))


def spec_of(stage: Any, name: str, branch: routes.Markers) -> _Spec:
    """A stage or a barrier, with its checked settings."""
    if isinstance(stage, Barrier):
        return BarrierSpec(stage=stage, name=name, branch=branch)
    settings = attrs.evolve(read_settings(stage), name=name, branch=branch)
    return StageSpec(stage=stage, settings=settings, batches=stage._batches())


def _column_problems(specs: Sequence[_Spec]) -> Iterator[str]:
    """Columns are knowable from a first stage that reads none and names its own, until one does not say."""
    by_branch: dict[routes.Markers, set[str] | None] = {}
    for position, spec in enumerate(specs):
        reads, adds = spec.stage.inputs(), spec.stage.outputs()
        for method, columns in (("inputs", reads), ("outputs", () if adds is None else adds)):
            if (
                isinstance(columns, str)
                or not isinstance(columns, Iterable)
                or not all(isinstance(column, str) for column in columns)
            ):
                yield f'stage {spec.name!r}: {method}()={columns!r}: return a list of column names, as in ["text"]'
                return
        # What came before in this branch, and in the branches inside it, which have merged by now.
        merged = [by_branch.pop(b) for b in list(by_branch) if b[: len(spec.branch)] == spec.branch]
        known = _union(merged or [by_branch.get(spec.branch[:-1])])
        if known is not None:
            for column in reads:
                if column not in known:
                    yield (
                        f"stage {spec.name!r} reads the column {column!r}, which no earlier stage provides. "
                        f"{suggest(column, known)}"
                    )
        if position == 0 and adds and not reads:
            known = set()
        by_branch[spec.branch] = _union([known, adds])


def _union(sets: Sequence[Iterable[str] | None]) -> set[str] | None:
    return None if None in sets else {column for columns in sets for column in columns or ()}


def _branches_in_line(specs: Sequence[_Spec]) -> list[_Spec]:
    """An order in which few rows wait at another branch's barrier, where the driver would hold them.

    After a fork, every branch runs up to its first barrier. All other stages run as late as they can.
    """
    line: list[_Spec] = []
    waiting = list(specs)
    while barrier := next((spec for spec in waiting if isinstance(spec, BarrierSpec)), None):
        forked: set[int] = set()
        held: list[_Spec] = []
        passed = False
        for spec in waiting:
            passed |= spec is barrier
            needed = not passed and not routes.apart(spec.branch, barrier.branch)
            free = isinstance(spec, StageSpec) and all(
                routes.apart(spec.branch, other.branch) for other in held
            )
            if needed or (free and forked.intersection(spec.branch)):
                line.append(spec)
                if isinstance(fork := spec.stage, Fork):
                    forked.update(range(fork.first_marker, fork.first_marker + len(fork.branches)))
            else:
                held.append(spec)
        line.append(barrier)
        waiting = [spec for spec in held if spec is not barrier]
    return line + waiting


def _phases(specs: Sequence[_Spec], fuse: bool, split_source: bool) -> Iterator[PhaseSpec]:
    steps: list[StepSpec] = []
    indices, sources = itertools.count(), set(_source_names(specs) if split_source else ())
    for position, spec in enumerate(specs):
        if isinstance(spec, BarrierSpec):
            yield PhaseSpec(steps=tuple(steps), barrier=spec)
            steps = []
            continue
        boundary: str | None
        if not steps:
            boundary = "it follows a barrier" if position else "it is the first stage"
        elif not fuse:
            boundary = "fusion is off"
        elif steps[-1].is_source:
            boundary = "the checkpoint records the source's outputs"
        else:
            boundary = _why_apart(steps[-1], spec)
        if boundary:
            steps.append(StepSpec(index=next(indices), stages=(spec,), boundary=boundary))
        else:
            steps[-1] = attrs.evolve(steps[-1], stages=(*steps[-1].stages, spec))
        steps[-1] = attrs.evolve(steps[-1], is_source=spec.name in sources)
    if steps:
        yield PhaseSpec(steps=tuple(steps), barrier=None)


def _source_names(specs: Sequence[_Spec]) -> Iterator[str]:
    """The first stage or, if the pipeline begins with a `Branch`, the first stage of each branch."""
    unread: set[routes.Markers] = {()}
    for spec in specs:
        reached = {branch for branch in unread if branch[: len(spec.branch)] == spec.branch}
        unread -= reached
        if isinstance(fork := spec.stage, Fork):
            unread |= {
                (*branch, fork.first_marker + n) for branch in reached for n in range(len(fork.branches))
            }
        elif reached:
            yield spec.name


def _why_apart(step: StepSpec, after: StageSpec) -> str | None:
    first, before = step.stages[0], step.stages[-1]
    if step.batch_size > 1 and after.branch[: len(first.branch)] != first.branch:
        return f"the batches of {first.name} hold only its own branch's tasks"
    if before.settings.fan_out:
        return f"{before.name} fans out"
    for settings in (before.settings, after.settings):
        resources = settings.resources
        if settings.sizing:
            return f"{settings.name} has {settings.sizing}"
        if settings.concurrent:
            return f"{settings.name} runs its calls concurrently (async, concurrency or rate_limit)"
        if settings.max_calls or settings.timeout_s:
            return f"{settings.name} has its process replaced (max_calls or timeout_s)"
        if resources.gpus or resources.gpu_memory_gb or resources.memory_gb or resources.custom:
            return f"{settings.name} reserves more than CPUs"
    if after.batches and after.settings.batch_size > 1:
        return f"{after.name} needs its tasks regrouped into batches"
    for field in ("resources", "labels", "placement", "env"):
        if getattr(before.settings, field) != getattr(after.settings, field):
            return f"{before.name} and {after.name} differ in {field}"
    return None
