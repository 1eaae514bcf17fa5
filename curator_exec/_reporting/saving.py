"""Writes a report to a file, and holds the JSON format."""

from __future__ import annotations

import json
import os
from typing import Any

import attrs

from curator_exec import storage
from curator_exec._model.distribution import Distribution
from curator_exec._model.errors import SpecError
from curator_exec._planning.paths import side_file
from curator_exec._reporting import funnel
from curator_exec._reporting.arguments import described
from curator_exec._reporting.bottleneck import as_code, find_bottleneck
from curator_exec._reporting.formatting import finite
from curator_exec._reporting.records import RunRecord
from curator_exec._reporting.redaction import redacted

FORMAT_VERSION = 1
_QUANTILES = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)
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
    if file.name.lower().endswith(".json"):
        text = json.dumps(_document(redacted(result)), indent=1, allow_nan=False) + "\n"
    else:
        from curator_exec._reporting.page import render

        text = render(result)
    _target(file.path).write(text.encode())


def _target(path: str) -> storage.Location:
    return side_file(path, "report", lambda opening: opening.startswith(_OPENINGS))


def _summary(values: Distribution) -> dict[str, Any]:
    figures = attrs.asdict(values, filter=lambda field, _: not field.name.startswith("_"))
    quantiles = {f"{q:g}": values.quantile(q) for q in _QUANTILES}
    return {**figures, "mean": finite(values.mean), "quantiles": quantiles}


def _document(result: RunRecord) -> dict[str, Any]:
    step_of = {stage.name: status.spec.index for status in result._steps for stage in status.spec.stages}
    slowest, result = find_bottleneck(result), funnel.whole_job(result)
    arguments = result._described or (described(result._spec) if result._spec else {})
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
                **attrs.asdict(stats, recurse=False),
                "distributions": {name: _summary(each) for name, each in stats.distributions.items()},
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
                **arguments.get(group.name, {}),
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
