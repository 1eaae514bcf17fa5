"""Writes a report to a file, and holds the JSON format."""

from __future__ import annotations

import json
import os
from typing import Any

import attrs

from curator_exec import storage
from curator_exec._model.errors import SpecError
from curator_exec._planning.paths import side_file
from curator_exec._reporting import funnel
from curator_exec._reporting.bottleneck import as_code, find_bottleneck
from curator_exec._reporting.formatting import finite
from curator_exec._reporting.records import RunRecord
from curator_exec._reporting.redaction import redacted

FORMAT_VERSION = 1
_OPENINGS = (
    b'{\n "format_version": ',
    b'<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n<meta http-equiv="Content-Security-Policy"',
)


def checked_path(path: str | os.PathLike[str]) -> storage.Location:
    """Where a report will go, or a `SpecError` if it could not or may not be written there."""
    given = os.fspath(path)
    if os.path.splitext(given)[1].lower() not in (".json", ".html", ".htm"):
        raise SpecError(f"report={storage.shown(given)!r}: use a file name that ends in .json or .html")
    _target(given)
    return storage.locate(given)


def save(result: RunRecord, file: storage.Location) -> None:
    """Write the report whole, or leave the file as it was."""
    result = redacted(result)
    if file.name.lower().endswith(".json"):
        text = json.dumps(_document(result), indent=1, allow_nan=False) + "\n"
    else:
        from curator_exec._reporting.page import render

        text = render(result)
    _target(file.path).write(text.encode())


def _target(path: str) -> storage.Location:
    return side_file(path, "report", lambda opening: opening.startswith(_OPENINGS))


def _document(result: RunRecord) -> dict[str, Any]:
    step_of = {stage.name: status.spec.index for status in result._steps for stage in status.spec.stages}
    slowest = find_bottleneck(result)
    return {
        "format_version": FORMAT_VERSION,
        **{
            field: getattr(result, field)
            for field in (
                "name",
                "backend",
                "run_id",
                "status",
                "error",
                "seconds",
                "sources_skipped",
                "notes",
            )
        },
        "stages": {
            name: {
                "step": step_of.get(name),
                **attrs.asdict(stats),
                "drops": {reason: finite(rows) for reason, rows in stats.drops.items()},
                "metrics": {metric: finite(amount) for metric, amount in stats.metrics.items()},
            }
            for name, stats in result.stages.items()
        },
        "funnel": [
            {
                "stage": group.name,
                "parts": group.stages,
                "rows_in": stats.rows_in,
                "rows_out": stats.rows_out,
                "drops": {reason: finite(rows) for reason, rows in stats.drops.items()},
            }
            for group, stats in zip(funnel.groups(result), funnel.totals(result).values(), strict=True)
        ],
        "bottleneck": slowest
        and {**attrs.asdict(slowest), "change": as_code(slowest.change) if slowest.change else None},
        "failures": [
            attrs.asdict(failure, filter=lambda field, _: field.name != "_kept")
            for failure in result.failures
        ],
        "workers": [attrs.asdict(record) for record in result._workers],
    }
