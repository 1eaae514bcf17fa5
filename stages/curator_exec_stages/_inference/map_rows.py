"""The stage that calls a function on each row."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from curator_exec import RunInfo, count_dropped
from curator_exec.toolkit import checks, fingerprint, is_async
from curator_exec_stages._base.options import function_named
from curator_exec_stages._documents.batch import DocumentBatch, with_rows
from curator_exec_stages._documents.values import copied
from curator_exec_stages._inference.row_stage import RowCall, RowStage

_DROPPED = "no_output"


@dataclasses.dataclass(eq=False)
class MapRows(RowStage):
    """Calls a function on each row.

    `concurrency`, `rate_limit`, `retries`, `timeout_s` and `on_error` count per row.

    Rows keep their order, and a dropped one has the reason `no_output`. A row that is skipped is listed in the run's
    `failures` with its file and line, and a resumed run does its batch again.

    Attributes:
        fn: Takes a row as a dict. It returns a row, returns None to drop it, or yields any number of rows.
            It may be async, and may be given by name, as in "module:function".
        cache_dir: A folder that keeps each result, by the row's contents and the function's code.
    """

    fn: Callable[[dict[str, Any]], Any] | str
    cache_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        self.fn = function_named(type(self).__name__, "fn", self.fn)
        super().__post_init__()
        self._version = ""

    def before_run(self, run: RunInfo) -> None:
        super().before_run(run)
        self._version = self._cache_version(run)

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from checks.attribute_problems(self, fn=checks.FUNCTION)

    def _default_name(self) -> str:
        function = self.fn.func if isinstance(self.fn, functools.partial) else self.fn
        name = str(getattr(function, "__name__", ""))
        return name if name.isidentifier() else type(self).__name__

    def _is_async(self) -> bool:
        return is_async(self.fn)

    def cached_outputs(self, row: RowCall) -> list[Any] | None:
        if not self._cache:
            return None
        row.request = self._version + fingerprint(row.row)
        return self._cached(row)

    def call_row(self, row: RowCall) -> Any:
        assert callable(self.fn)
        result = self.fn(copied(row.row) if self.retries else row.row)
        if type(result) is dict:
            return self._stored(row, [copied(result)])
        if inspect.iscoroutine(result) or inspect.isasyncgen(result):
            if self._is_async():
                return self._awaited(row, result)
            if inspect.iscoroutine(result):
                result.close()
            raise TypeError("the function returned a coroutine: write it with `async def`, and await that")
        return self._stored(row, _rows(result))

    async def _awaited(self, call: RowCall, pending: Any) -> list[Any]:
        if isinstance(pending, AsyncIterator):
            return self._stored(call, [_row(one) async for one in pending if one is not None])
        return self._stored(call, _rows(await pending))

    def join_rows(
        self, task: Any, rows: Sequence[RowCall], outputs: Sequence[list[Any] | None]
    ) -> DocumentBatch:
        if dropped := [at for at, found in enumerate(outputs) if found == []]:
            count_dropped(_DROPPED, task.take(dropped))
        return super().join_rows(task, rows, outputs)

    def _with_outputs(self, sources: DocumentBatch, outputs: list[Any]) -> DocumentBatch:
        return with_rows(sources, outputs)


def _rows(result: Any) -> list[dict[str, Any]]:
    if isinstance(result, Iterator):
        return [_row(one) for one in result if one is not None]
    return [] if result is None else [_row(result)]


def _row(result: Any) -> dict[str, Any]:
    """A copy, as the function may go on to change it, or may give one nested object to several rows."""
    if not isinstance(result, Mapping):
        raise TypeError(
            f"the function gave a {type(result).__name__}: return a dict, return None to drop the row, "
            "or yield several dicts"
        )
    return cast("dict[str, Any]", copied(dict(result)))
