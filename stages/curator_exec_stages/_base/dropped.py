"""Writes dropped rows with their explanations, for a run's `write_dropped` and for a filter's own."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from curator_exec import PathUse, ProcessingStage, RunInfo, SpecError
from curator_exec.storage import Location
from curator_exec.toolkit import DroppedRows, checks
from curator_exec_stages._documents.batch import DocumentBatch, renamed

if TYPE_CHECKING:
    from curator_exec_stages._base.writing import DocumentWriter

_FIELDS = "drop_stage", "drop_reason", "drop_value", "drop_source"


def _is_target(target: object) -> bool:
    if target is None or checks.PATH.test(target):
        return True
    from curator_exec_stages._base.writing import DocumentWriter

    return isinstance(target, DocumentWriter)


TARGET = checks.Rule(_is_target, "a folder, a writer such as JsonlWriter, or None")


class DroppedRowsWriter(ProcessingStage[Any, Any]):
    """Its task is a stage's name with the rows that it dropped. They become one file.

    Args:
        target: A folder for JSONL files, or a writer.
    """

    def __init__(self, target: str | os.PathLike[str] | DocumentWriter) -> None:
        from curator_exec_stages._formats.jsonl_writer import JsonlWriter

        if problems := checks.problems({"write_dropped": target}, {"write_dropped": TARGET}):
            raise SpecError(*problems)
        writer = JsonlWriter(target) if isinstance(target, str | os.PathLike) else target
        self._writer = writer.for_dropped_rows()
        self._mixes_types = isinstance(writer, JsonlWriter)

    def params(self) -> Mapping[str, Any]:
        return {"type": type(self._writer).__name__, **self._writer.params()}

    def declared_paths(self) -> Iterator[PathUse]:
        return (attrs.evolve(use, argument="write_dropped") for use in self._writer.declared_paths())

    def _output_folders(self) -> Iterable[Location]:
        return self._writer._output_folders()

    def preflight(self) -> None:
        self._writer = self._writer.for_dropped_rows()  # The run's copy of a stage shares it with the user's.
        self._writer.preflight()

    def before_run(self, run: RunInfo) -> None:
        self._writer.before_run(run)

    def after_run(self, run: RunInfo) -> None:
        self._writer.after_run(run)

    def process(self, task: tuple[str, Sequence[DroppedRows]]) -> None:
        stage, drops = task
        # Without a name, a file is named by its task and its contents, so no two stages or sources can share one.
        self.write(renamed(DocumentBatch.concat(self.explained(stage, some) for some in drops), None))

    def write(self, explained: DocumentBatch) -> None:
        """Write rows that `explained` has given. The file is named after their batch."""
        self._writer.process(explained)

    def explained(self, stage: str, drops: DroppedRows) -> DocumentBatch:
        """The rows, with the four fields that say who dropped them, why, and where they came from."""
        if isinstance(drops.rows, DocumentBatch):
            rows, sources = drops.rows, list[Any](map(drops.rows.locate, range(len(drops.rows))))
        else:
            rows = DocumentBatch(row if isinstance(row, Mapping) else {"task": row} for row in drops.rows)
            sources = [drops.source] * len(rows)
        columns: Any = [stage] * len(rows), map(str, drops.reasons), map(self._plain, drops.values), sources
        for field, values in zip(_FIELDS, columns, strict=True):
            rows = _with_field(rows, field, values)
        return rows

    def _plain(self, value: object) -> float | str | None:
        """A number stays one in JSON. A column of any other format has one type, so there it becomes text."""
        if self._mixes_types and isinstance(value, numbers.Real) and math.isfinite(value):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        return None if value is None else str(value)


def _with_field(rows: DocumentBatch, field: str, values: Iterable[Any]) -> DocumentBatch:
    """Values that the rows already have there, as when they are dropped a second time, move to `earlier_FIELD`."""
    earlier = rows.column(field)
    if any(value is not None for value in earlier):
        rows = _with_field(rows, f"earlier_{field}", earlier)
    return rows.with_column(field, values)
