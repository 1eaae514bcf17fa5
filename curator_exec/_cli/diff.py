"""`curator-exec diff`: two JSON reports side by side."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from curator_exec import storage
from curator_exec._model.errors import SpecError
from curator_exec._reporting.formatting import clip, duration, grid, number, printable
from curator_exec._reporting.saving import FORMAT_VERSION


class _Stage(msgspec.Struct):
    """An entry of a report's `funnel` or `stages`. Releases up to 0.2.0 recorded no `arguments` and no `code`."""

    stage: str = ""
    parts: list[str] = []
    rows_in: int = 0
    rows_out: int = 0
    failed: int = 0
    busy_s: float = 0
    drops: dict[str, float | None] = {}
    arguments: dict[str, str] | None = None
    code: dict[str, str] = {}


class _Report(msgspec.Struct):
    format_version: int
    name: str
    backend: str
    status: str
    seconds: float
    stages: dict[str, _Stage]
    funnel: list[_Stage] = []


def diff(first: str, second: str) -> str:
    """The text to print."""
    reports = _read(first), _read(second)
    a, b = map(_stages, reports)
    names = _in_order(list(a), list(b))
    lines = [
        f"{side}  {storage.shown(path)}: {run.name}, {run.status} after {duration(run.seconds)} on {run.backend}"
        for side, path, run in zip("AB", (first, second), reports, strict=True)
    ]
    changes = [change for name in names for change in _changes(name, a.get(name), b.get(name))]
    lines += ["", *(["Changes from A to B", *(f"  {change}" for change in changes)] if changes else ())]
    if any(stage.arguments is None for stage in (*a.values(), *b.values())):
        lines.append("Arguments that a report does not hold are not compared.")
    elif not changes:
        lines.append("The stages and their arguments are the same.")
    table = [["stage", "rows in A", "B", "rows out A", "B", "change", "busy A", "B"]]
    table += (row for name in names for row in _rows(printable(name), a.get(name), b.get(name)))
    return "\n".join([*map(printable, lines), "", *grid(table)])


def _read(path: str) -> _Report:
    file = storage.locate(path, owner="the report")
    try:
        report = msgspec.json.decode(file.read(), type=_Report)
    except OSError as error:
        raise SpecError(f"{file} cannot be read: {error.strerror or error}") from None
    except msgspec.DecodeError as error:
        raise SpecError(f"{file} is no JSON report ({error}). Make one with --report FILE.json") from None
    if report.format_version > FORMAT_VERSION:
        raise SpecError(f"{file} was written by a later release of curator-exec: upgrade to read it")
    return report


def _stages(report: _Report) -> dict[str, _Stage]:
    """The stages as the user wrote them. Release 0.1 listed only their parts."""
    for stage in report.funnel:
        parts = [report.stages[name] for name in stage.parts if name in report.stages]
        stage.busy_s, stage.failed = sum(part.busy_s for part in parts), sum(part.failed for part in parts)
    return {stage.stage: stage for stage in report.funnel} or report.stages


def _in_order(a: list[str], b: list[str]) -> list[str]:
    blocks = difflib.SequenceMatcher(None, a, b).get_opcodes()
    return list(dict.fromkeys(name for _, i, j, m, n in blocks for name in (*a[i:j], *b[m:n])))


def _changes(name: str, a: _Stage | None, b: _Stage | None) -> Iterator[str]:
    if a is None or b is None:
        yield f"{name} was {'removed' if a else 'added'}"
    elif a.arguments is not None and b.arguments is not None:
        for key in _differing(a.arguments, b.arguments):
            values = [side.get(key, "absent") for side in (a.arguments, b.arguments)]
            is_hidden = any(value.startswith("***") for value in values)
            yield f"{name}.{key}{' has changed' if is_hidden else ': ' + ' -> '.join(values)}"
        if code := _differing(a.code, b.code):
            yield clip(f"the code of {name} has changed ({', '.join(code)})", 200)


def _differing(a: Mapping[str, str], b: Mapping[str, str]) -> list[str]:
    return [key for key in {**a, **b} if a.get(key) != b.get(key)]


def _rows(name: str, a: _Stage | None, b: _Stage | None) -> Iterator[list[str]]:
    """A stage's line, and below it a line for each reason for which rows went."""
    rows_in = [number(side.rows_in) if side else "-" for side in (a, b)]
    busy = [duration(side.busy_s) if side else "-" for side in (a, b)]
    yield [name, *rows_in, *_compared([side.rows_out if side else None for side in (a, b)]), *busy]
    losses = [_losses(side) if side else None for side in (a, b)]
    for label in {**(losses[0] or {}), **(losses[1] or {})}:
        counts = [None if lost is None else lost.get(label, 0) for lost in losses]
        yield [f"  {clip(printable(label), 60)}", "", "", *_compared(counts), "", ""]


def _losses(stage: _Stage) -> dict[str, float | None]:
    dropped = {f"dropped: {reason}": rows for reason, rows in stage.drops.items()}
    return dropped | ({"tasks failed": stage.failed} if stage.failed else {})


def _compared(counts: Sequence[float | None]) -> list[str]:
    a, b = counts
    change = "" if a is None or b is None or a == b else f"{'+' * (b > a)}{number(b - a)}"
    return [*("-" if count is None else number(count) for count in counts), change]
