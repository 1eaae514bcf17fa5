"""Describes a failed call as text, so that the failure can travel whatever the exception was."""

from __future__ import annotations

import contextlib
import pickle
import re
import reprlib
import traceback
from typing import Any

import attrs

from curator_exec._authoring.context import FailedPart, TaskId
from curator_exec._model.settings import Settings
from curator_exec._util.row_calls import RowCalls
from curator_exec._util.urls import masked
from curator_exec._worker.codec import Encoded, Payload, decode, encode, size_of
from curator_exec._worker.messages import ErrorInfo, LocalCause

ABSENT: Any = object()
_URL = re.compile(r"\w+://\S*")
_VIEW = reprlib.Repr()
_VIEW.maxstring = _VIEW.maxother = 160


def error_info(stage: str, error: BaseException, task_id: TaskId | None = None, hook: str = "") -> ErrorInfo:
    """An exception as text, with the runtime's own frames left out."""
    frames = error.__traceback__
    while (
        frames
        and frames.tb_next
        and frames.tb_frame.f_globals.get("__name__", "").startswith("curator_exec._")
    ):
        frames = frames.tb_next
    try:
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:
        message = type(error).__name__
    text = "".join(traceback.format_exception(type(error), error, frames))
    return ErrorInfo(
        stage=stage,
        task_id=task_id,
        error=f"{message} (in {hook})" if hook else message,
        traceback=text,
        cause=LocalCause(error),
    )


def with_input(fault: ErrorInfo, task: Any, item: Encoded | None, *, keep: bool) -> tuple[ErrorInfo, Any]:
    """`fault` with a view of its task and, if `keep` is set, a copy. Also the task, if it could be opened."""
    view = ""
    with contextlib.suppress(Exception):
        # Opening a task may be the very thing that killed its workers, so a verdict is not risked on it.
        risky = task is ABSENT and item is not None and size_of(item) >= 4096
        task = task if item is None or risky else decode(item)
        view = "" if task is ABSENT or not fault.task_id else _view(task)
        rows, files = getattr(task, "num_rows", None), getattr(task, "source_files", ())
        fault = attrs.evolve(fault, rows=rows if type(rows) is int else None, files=tuple(map(masked, files)))
    return attrs.evolve(fault, input=fault.input or view, task=kept(item) if keep else None), task


def kept(item: Encoded | None) -> bytes | None:
    """A failed task as `keep_failed` stores it."""
    return None if item is None else pickle.dumps(Payload([item]), 5)


def _view(task: object) -> str:
    """A short view of a task, without the password or query of a URL, which may be secret."""
    text = masked(task) if isinstance(task, str) and _URL.fullmatch(task) else task
    return _VIEW.repr(text)[:200]


def snapshot(task: object) -> Encoded | None:
    """A copy to try again on. A task between fused stages need not be picklable; then there is none."""
    try:
        return encode(task, snapshot=True)
    except Exception:
        return None


def rows_in(task: object) -> int:
    """How many rows a task stands for in reports."""
    try:
        rows = getattr(task, "num_rows", 1)
    except Exception:
        return 1
    return rows if type(rows) is int else 1


def rows_out(task: object) -> int:
    """As `rows_in`, for a stage's output. A batch of rows may refuse to be one, in its method `check_output`."""
    if hasattr(type(task), "check_output") and hasattr(type(task), "num_rows"):
        task.check_output()  # type: ignore[attr-defined]
    return rows_in(task)


class SkippedRows:
    """The rows of one task that have failed. With `keep`, each record has a copy of its row."""

    def __init__(self, stage: RowCalls, settings: Settings, task: Any, *, keep: bool) -> None:
        self._stage, self._settings, self._task, self._keep = stage, settings, task, keep
        self._parts: dict[int, FailedPart] = {}

    def add(self, position: int, fault: ErrorInfo) -> ErrorInfo | None:
        """Record a row's failure. If it may not be skipped, return it instead, with the row's place."""
        (where, single), most = self._stage.single_row(self._task, position), self._settings.max_failures
        error = f"{where}: {fault.error}"
        if self._settings.on_error == "raise":
            return attrs.evolve(fault, error=error, input=where)
        if (
            most is not None and len(self._parts) >= most
        ):  # The driver would hear of it only after the last row.
            return attrs.evolve(
                fault, error=f"more than max_failures={most} rows failed; the last: {error}", input=where
            )
        copy = kept(snapshot(single)) if self._keep else None
        self._parts[position] = FailedPart(fault.task_id or (), error, where, fault.traceback, copy)
        return None

    def in_order(self) -> list[FailedPart]:
        """Their records."""
        return [self._parts[position] for position in sorted(self._parts)]
