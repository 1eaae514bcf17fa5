"""The stages that a preview adds to a pipeline, and the cutting of its input."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from typing import Any

from curator_exec._authoring.context import DroppedRows, task_ids
from curator_exec._authoring.preview import Drop, Log
from curator_exec._authoring.stage import ProcessingStage
from curator_exec._model.routes import NO_INPUT
from curator_exec._preview.compare import Row
from curator_exec._reporting.formatting import number
from curator_exec._worker.faults import rows_in


class Unwritten(ProcessingStage[Any, Any]):
    """Stands in for a writer, and passes on what it would have written."""

    def __init__(self, label: str) -> None:
        self._label = label

    def outputs(self) -> Sequence[str]:
        return ()

    def process(self, task: Any) -> Any:
        return task

    def _default_name(self) -> str:
        return self._label


class Probe(ProcessingStage[Any, Any]):
    """Adds each task's id and a copy of its rows to `log`."""

    def __init__(self, log: Log) -> None:
        self._log = id(log)

    def process(self, task: Any) -> Any:
        if task is None:  # The call of a source stage inside a branch.
            return NO_INPUT
        Log.add(self._log, (task_ids()[0], list(map(Row.of, _rows_of(task)))))
        return task


class DropLog(ProcessingStage[Any, Any]):
    """Takes the place of the writer of dropped rows, and adds those that each stage reports to its log."""

    def __init__(self, logs: Mapping[str, Log]) -> None:
        self._logs = {stage: id(log) for stage, log in logs.items()}

    def process(self, task: tuple[str, Sequence[DroppedRows]]) -> None:
        stage, reported = task[0], (drops for drops in task[1] if drops.is_reported)
        for drops in reported:
            rows = drops.rows.to_pylist() if hasattr(drops.rows, "to_pylist") else drops.rows
            for row, reason, value in zip(rows, drops.reasons, drops.values, strict=True):
                detail = getattr(reason, "detail", None) or (None if value is None else _as_text(value))
                Log.add(self._logs.get(stage, 0), Drop(row, str(reason), detail))


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else number(value)


def _rows_of(task: Any) -> list[Any]:
    if hasattr(task, "to_pylist"):
        return list(task.to_pylist())
    with contextlib.suppress(Exception):  # Between fused stages, a task need not be one that can be copied.
        task = copy.deepcopy(task)
    return [dict(task) if isinstance(task, Mapping) else task]


def first_rows(tasks: Iterable[Any], rows: int) -> Generator[Any, None, None]:
    """The tasks that hold the first `rows` rows. The last is cut, if it has `take`. No further one is drawn."""
    for task in tasks:
        if task is not None:
            yield task.take(list(range(rows))) if rows_in(task) > rows and hasattr(task, "take") else task
            if (rows := rows - rows_in(task)) <= 0:
                return


async def _first_rows_async(tasks: AsyncGenerator[Any, Any], rows: int) -> AsyncGenerator[Any, None]:
    async with contextlib.aclosing(tasks):
        async for task in tasks:
            yield task
            if task is not None and (rows := rows - rows_in(task)) <= 0:
                return


def limited(stage: ProcessingStage[Any, Any], rows: int) -> ProcessingStage[Any, Any]:
    """A copy of a source stage whose generator, which may never end, is stopped after `rows` rows."""
    cls = type(stage)

    def process(self: Any, task: Any) -> Any:
        slot: Any = cls.process(self, task)
        if inspect.isasyncgen(slot):
            return _first_rows_async(slot, rows)
        return first_rows(slot, rows) if inspect.isgenerator(slot) else slot

    source = copy.copy(stage)
    object.__setattr__(source, "__class__", type(cls.__name__, (cls,), {"process": process, "__slots__": ()}))
    return source
