"""Calls a stage once for each row of a task. What is here also serves rows that are called concurrently."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Any

import attrs

from curator_exec._authoring.context import FailedPart, TaskId
from curator_exec._model.settings import Settings
from curator_exec._util.row_calls import RowCalls
from curator_exec._worker.attempts import STOPPING, Attempts, GaveUpError, HaltedError, kept, snapshot
from curator_exec._worker.messages import ErrorInfo

if TYPE_CHECKING:
    from curator_exec._worker.calls import WorkRunner


class SkippedRows:
    """The rows of one task that have failed. With `keep`, each record has a copy of its row."""

    def __init__(self, stage: RowCalls, settings: Settings, task: Any, *, keep: bool) -> None:
        self._stage, self._settings, self._task, self._keep = stage, settings, task, keep
        self._parts: dict[int, FailedPart] = {}

    def add(self, position: int, fault: ErrorInfo) -> None:
        """Raises `GaveUpError` if the task fails with this row, and `HaltedError` if the run must end at once."""
        (where, single), most = self._stage.single_row(self._task, position), self._settings.max_failures
        error = f"{where}: {fault.error}"
        if self._settings.on_error == "raise":
            raise GaveUpError(attrs.evolve(fault, error=error, input=where))
        if (
            most is not None and len(self._parts) >= most
        ):  # The driver would hear of it only after the last row.
            error = f"more than max_failures={most} rows failed; the last: {error}"
            raise HaltedError(attrs.evolve(fault, error=error, input=where))
        copy = kept(snapshot(single)) if self._keep else None
        self._parts[position] = FailedPart(fault.task_id or (), error, where, fault.traceback, copy)

    def in_order(self) -> list[FailedPart]:
        """Their records."""
        return [self._parts[position] for position in sorted(self._parts)]


def call_rows_in_turn(runner: WorkRunner, k: int, task_id: TaskId, task: Any) -> Any:
    """The output of stage `k` for one task. In the journal, a row's id is the task's followed by its position."""
    stage, settings, reports, work = runner.stages[k], runner.settings[k], runner.call.reports, runner.work
    assert isinstance(stage, RowCalls)

    def call(row_id: TaskId, row: Any) -> list[Any]:
        record = work.records.get((k, row_id)) if work.records else None
        attempts = Attempts(settings, task_id, record) if record else None
        while True:
            mark = len(reports)
            runner.journal.begin((work.id, k, row_id, 1, 0, math.inf))
            try:
                known: list[Any] | None = stage.cached_outputs(row)
                return stage.call_row(row) if known is None else known
            except STOPPING:
                raise
            except BaseException as error:
                del reports[mark:]
                attempts = attempts or Attempts(settings, task_id, None)
                wait_s = attempts.failed(error)
            runner.result.counters[k].retries += 1
            time.sleep(wait_s)

    rows, skipped = stage.split_rows(task), SkippedRows(stage, settings, task, keep=runner.keep_failed)
    outputs: list[list[Any] | None] = [None] * len(rows)
    for position, row in enumerate(rows):
        if runner.halted:
            raise HaltedError
        try:
            outputs[position] = call((*task_id, position), row)
        except GaveUpError as error:
            skipped.add(position, error.fault)
    reports += (("failure", "", part) for part in skipped.in_order())
    runner.journal.begin((work.id, k, task_id, 1, 0, math.inf))
    return stage.join_rows(task, rows, outputs)
