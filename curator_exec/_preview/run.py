"""Prepares a pipeline's stages for a preview, and runs them on the local backend."""

from __future__ import annotations

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs

from curator_exec._authoring.composite import Member, Parent, name_of
from curator_exec._authoring.preview import Log, PreviewInfo
from curator_exec._authoring.stage import RunnableStage, Stage
from curator_exec._driver.options import RunOptions
from curator_exec._driver.run import Run
from curator_exec._model import routes
from curator_exec._model.errors import SpecError
from curator_exec._preview.compare import compare
from curator_exec._preview.stages import DropLog, Probe, Unwritten, first_rows, limited
from curator_exec._preview.text import as_text
from curator_exec._reporting.result import RunResult
from curator_exec._spec.compiler import compile_members, line_up, spec_of
from curator_exec._spec.naming import unique_names
from curator_exec._spec.spec import BarrierSpec, StageGroup, StageSpec
from curator_exec._util.urls import masked
from curator_exec._worker.faults import rows_in

_Spec = StageSpec | BarrierSpec
_OPTIONS = RunOptions(backend="local", progress=False)


def preview(
    name: str,
    expand: Callable[[Callable[[Parent], Stage]], list[Member]],
    inputs: Iterable[Any] | None,
    rows: int,
) -> tuple[RunResult, str]:
    """The result, and the text to print. `expand` gives the stages, with each composite swapped as it is told."""
    with tempfile.TemporaryDirectory(prefix="curator-exec-", ignore_cleanup_errors=True) as folder:
        logs: dict[Parent | str, Log] = defaultdict(Log)

        def prepared(stage: Stage, owner: Parent | str) -> Stage:
            found = stage.for_preview(PreviewInfo(rows=rows, folder=folder, log=id(logs[owner])))
            return Unwritten(name_of(stage)) if found is None else found

        members = expand(lambda parent: prepared(parent.stage, parent))
        whole = compile_members(name, members)
        owners = dict(zip(unique_names(members), (member.parents for member in members), strict=True))
        specs = _up_to_writers([_with_stage(spec, prepared(spec.stage, spec.name)) for spec in whole.stages])
        kept = {spec.name: spec for spec in specs}
        groups = [
            attrs.evolve(g, stages=s) for g in whole.groups if (s := tuple(n for n in g.stages if n in kept))
        ]
        drop_log = DropLog({stage: logs[stage] for stage in kept})
        result, probes = _run(name, specs, groups, inputs, rows, folder, drop_log)

    effects = {}
    for group in groups:
        if group.name in probes:
            keys: list[Parent | str] = [
                *dict.fromkeys(p for s in group.stages for p in owners[s]),
                *group.stages,
            ]
            reported = [drop for key in keys for drop in logs[key]]
            regrouped = any(isinstance(kept[stage], BarrierSpec) for stage in group.stages)
            before, after = probes[group.name]
            effect = effects[group.name] = compare(before, after, reported, regrouped=regrouped)
            effect.fields = [field for stage in group.stages for field in kept[stage].stage.inputs()]
    writers = [group.name for group in groups if isinstance(kept[group.stages[-1]].stage, Unwritten)]
    unrun = [group.name for group in whole.groups if group.stages[0] not in kept]
    return result, as_text(result, rows, effects, writers, unrun)


def _with_stage(spec: _Spec, stage: Any) -> _Spec:
    if not isinstance(stage, RunnableStage):
        raise SpecError(
            f"stage {spec.name!r}: for_preview() returned {stage!r:.60}: return a copy of it, or None"
        )
    return spec_of(stage, spec.name, spec.branch)


def _up_to_writers(specs: Sequence[_Spec]) -> list[_Spec]:
    """What follows a writer would expect its files."""
    kept: list[_Spec] = []
    for spec in specs:
        if all(
            routes.apart(other.branch, spec.branch) for other in kept if isinstance(other.stage, Unwritten)
        ):
            kept.append(spec)
    return kept


def _run(
    name: str,
    specs: list[_Spec],
    groups: Sequence[StageGroup],
    inputs: Iterable[Any] | None,
    rows: int,
    folder: str,
    drop_log: DropLog,
) -> tuple[RunResult, dict[str, list[Log]]]:
    """The source runs first, alone, so that it can be stopped. Gives what went into and came out of each group."""
    source = specs[: len(groups[0].stages)] if inputs is None and groups[0].kind != "fork" else []
    earlier = None
    if source:
        earlier, inputs = _read(name, source, rows)
    elif inputs is not None:
        inputs = list(first_rows(inputs, rows))
    for spec in specs[len(source) :]:
        _refuse_writing(spec, folder)
    line, probes = _probed(specs[len(source) :], [g for g in groups[bool(source) :] if g.kind != "fork"])
    result = Run(line_up(name, line or [_probe(Log(), ())]), inputs, _OPTIONS, drop_log=drop_log).collect()
    if earlier:
        result.stages |= earlier.stages
        result.failures[:0] = earlier.failures
        result.seconds += earlier.seconds
    result.stages = {spec.name: result.stages[spec.name] for spec in specs}
    result._spec, result._steps, result._workers = line_up(name, specs, groups), [], []
    return result, probes


def _read(name: str, source: list[_Spec], rows: int) -> tuple[RunResult, list[Any]]:
    if isinstance(last := source[-1], StageSpec):
        source = [*source[:-1], attrs.evolve(last, stage=limited(last.stage, rows))]
    run = Run(line_up(name, source), None, _OPTIONS)
    with contextlib.closing(run.execute(streaming=True)) as batches:
        tasks = list(first_rows((task for _, outputs in batches for task in outputs), rows))
    stats = run.result.stages[last.name]
    stats.tasks_out, stats.rows_out = len(tasks), sum(map(rows_in, tasks))
    return run.result, tasks


def _refuse_writing(spec: _Spec, folder: str) -> None:
    for use in spec.stage.declared_paths():
        if use.kind in ("file", "folder") and not Path(use.path).is_relative_to(folder):
            raise SpecError(
                f"stage {spec.name!r} writes {masked(use.path)}, and a preview must not: "
                "define for_preview() to return None, or a copy that does not write"
            )


def _probed(specs: Sequence[_Spec], groups: Sequence[StageGroup]) -> tuple[list[_Spec], dict[str, list[Log]]]:
    """`specs` with a probe before and after each group, and the logs of those two. Neighbours share a probe."""
    line: list[_Spec] = []
    logs: dict[str, list[Log]] = defaultdict(list)
    log: Log | None = None
    for spec in specs:
        for group in (group for group in groups if group.stages[0] == spec.name):
            if log is None or line[-1].branch != spec.branch:
                line.append(_probe(log := Log(), spec.branch))
            logs[group.name].append(log)
        line.append(spec)
        log = None
        for group in (group for group in groups if group.stages[-1] == spec.name):
            line.append(_probe(log := Log(), spec.branch))
            logs[group.name].append(log)
    return line, logs


def _probe(log: Log, branch: routes.Markers) -> _Spec:
    return spec_of(Probe(log), f"preview-{id(log)}", branch)
