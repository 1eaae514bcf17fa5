"""In a run that keeps dropped rows: finds those of each call, also the ones that its stage did not report.

A batch is any task with `_row_keys`, which gives each row a key that it keeps through the batch's own methods.
"""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from curator_exec._authoring.context import Call, DroppedRows, TaskId, active
from curator_exec._authoring.stage import ProcessingStage
from curator_exec._util.matching import contents, differences
from curator_exec._worker.messages import ErrorInfo

WRITER = "run option write_dropped"
"""The name under which the writer's files are claimed."""
UNTRACED = "rows_gone_untraced"
"""The metric that counts the rows that are missing from a stage's output, where it cannot be told which they are."""

_FAILED, _NO_REASON = "failed", "no_reason_given"
_Claims = list[tuple[TaskId, str]]


class DropTracer:
    """Follows one call, from before it is made until it has given all of its outputs."""

    def __init__(self, call: Call, tasks: Sequence[Any]) -> None:
        self._call, self._tasks = call, list(tasks)
        self._has_batches = any(map(_is_batch, self._tasks))
        self._outputs: list[Any] = []
        call.dropped = []

    def add_output(self, output: Any) -> None:
        """Note an output of the call."""
        if self._has_batches:
            self._outputs.append(output)

    def drops(
        self, slots: Sequence[Any], *, may_return_nothing: bool = False
    ) -> dict[int, list[DroppedRows]]:
        """The call's dropped rows, by the position of their task.

        Args:
            slots: What the call returned for each task.
            may_return_nothing: Nobody takes the stage's outputs, so giving none does not mean that it drops rows.
        """
        call, found = self._call, defaultdict[int, list[DroppedRows]](list)
        reported = call.dropped or []
        for drops in reported:
            for position, own in self._by_task(drops):
                found[position].append(own)
        has_written = any(kind == "claim" for kind, _, _ in call.reports)
        is_sink = all(slot is None for slot in slots) and (may_return_nothing or has_written)
        # A stage that makes other things of rows, or that reports rows of its own making, cannot be checked.
        if is_sink or not all(map(_is_batch, (*self._outputs, *(drops.rows for drops in reported)))):
            return found
        reason = self._sole_reason(reported)
        errors = {part.input: part.error for kind, _, part in call.reports if kind == "failure"}
        for position, missing in self._missing([*self._outputs, *(drops.rows for drops in reported)]).items():
            rows = self._tasks[position].take(missing)
            values = [errors.get(rows.locate(at)) if errors else None for at in range(len(missing))]
            reasons = [_FAILED if error else reason for error in values]
            found[position].append(DroppedRows(rows, reasons, values, is_reported=False))
        for position, (task, slot) in enumerate(zip(self._tasks, slots, strict=False)):
            if slot is None and _is_plain(task):
                found[position].append(DroppedRows([task], [reason], [None], is_reported=False))
        return found

    def _by_task(self, drops: DroppedRows) -> Iterator[tuple[int, DroppedRows]]:
        """Each task's rows get a file of their own, as the checkpoint may hold one task's source and not another's."""
        if len(self._tasks) == 1 or not _is_batch(drops.rows):
            yield 0, drops
            return
        owners, rows_of = {key: at for key, at, _ in self._rows()}, defaultdict(list)
        for row, key in enumerate(drops.rows._row_keys()):
            rows_of[owners.get(key, 0)].append(row)
        for at, rows in rows_of.items():
            reasons, values = ([column[row] for row in rows] for column in (drops.reasons, drops.values))
            yield at, DroppedRows(drops.rows.take(rows), reasons, values)

    def _rows(self) -> list[tuple[Hashable, int, int]]:
        """For each row that went in: its key, its task's position, and its position in that task."""
        batches = ((at, task) for at, task in enumerate(self._tasks) if _is_batch(task))
        return [(key, at, row) for at, task in batches for row, key in enumerate(task._row_keys())]

    def _missing(self, accounted: Sequence[Any]) -> dict[int, list[int]]:
        """The rows that are in none of these batches, by their tasks' positions."""
        rows, keys = self._rows(), [batch._row_keys() for batch in accounted]
        given, found = Counter(key for key, _, _ in rows), Counter(key for some in keys for key in some)
        lacking = given - found
        suspects = [(at, row) for key, at, row in rows if key in lacking]
        # Keys do not settle it for rows that the stage has built anew, or that share a key as parts of one row.
        doubtful = [[n for n, key in enumerate(some) if key in lacking or key not in given] for some in keys]
        if suspects and any(doubtful):
            lists = {at: self._tasks[at].to_pylist() for at in {at for at, _ in suspects}}
            made = (
                row
                for batch, some in zip(accounted, doubtful, strict=True)
                for row in batch.take(some).to_pylist()
            )
            compared = differences(
                [contents(lists[at][row]) for at, row in suspects], list(map(contents, made))
            )
            suspects = [suspects[n] for n in compared.dropped]
            if compared.untraced:
                self._call.reports.append(("metric", UNTRACED, compared.untraced))
        missing = defaultdict(list)
        for at, row in suspects:
            missing[at].append(row)
        return missing

    def _sole_reason(self, reported: Sequence[DroppedRows]) -> str:
        """The reason under which the stage has counted rows without naming them, if there is just one."""
        counted = {name for kind, name, _ in self._call.reports if kind == "drop"}
        counted -= {reason for drops in reported for reason in drops.reasons}
        return counted.pop() if len(counted) == 1 else _NO_REASON


def rows_of_failed(task: Any, fault: ErrorInfo) -> list[DroppedRows]:
    """What is lost with a task that is skipped. Of a file that could not be read, that is its path."""
    rows = (
        task if _is_batch(task) else [task] if _is_plain(task) else [{"path": file} for file in fault.files]
    )
    return [DroppedRows(rows, [_FAILED] * len(rows), [fault.error] * len(rows), is_reported=False)] * bool(
        len(rows)
    )


def write_drops(
    writer: ProcessingStage[Any, Any], stage: str, task_id: TaskId, drops: Sequence[DroppedRows]
) -> _Claims:
    """Hand one task's dropped rows to the run's writer, and return what that has claimed."""
    outer, call = active.call, Call()
    call.ids, active.call = (task_id,), call
    try:
        writer.process((stage, drops))
    finally:
        active.call = outer
    return [(task_id, name) for kind, name, _ in call.reports if kind == "claim"]


def _is_batch(task: object) -> bool:
    return hasattr(type(task), "_row_keys")


def _is_plain(task: object) -> bool:
    return isinstance(task, Mapping | str | int | float | os.PathLike)
