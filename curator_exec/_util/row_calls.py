"""What a stage provides so that the worker can call it once per row instead of once per task."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any


class RetryLaterError(Exception):
    """A server turned the call away for now. It is repeated after `seconds`, without spending a retry."""

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds)
        self.seconds = seconds


class FatalError(Exception):
    """No row can succeed. The run stops, whatever `retries` and `on_error` say."""


class RowCalls(abc.ABC):
    """Mixed into a stage whose `concurrency`, `rate_limit`, `retries`, `timeout_s` and `on_error` count per row."""

    @abc.abstractmethod
    def split_rows(self, task: Any) -> Sequence[Any]:
        """The argument of each row's call. Every attempt gets the same object."""

    @abc.abstractmethod
    def cached_outputs(self, row: Any) -> Any:
        """The row's outputs as a list if they are known without a call, or else None.

        It comes before every attempt, outside `timeout_s` and `rate_limit`. An async stage may return an awaitable.
        """

    @abc.abstractmethod
    def call_row(self, row: Any) -> Any:
        """The row's outputs as a list, or an awaitable of that list if the stage is async."""

    @abc.abstractmethod
    def join_rows(self, task: Any, rows: Sequence[Any], outputs: Sequence[list[Any] | None]) -> Any:
        """The stage's output, given the outputs of each row. A row that was skipped has None."""

    @abc.abstractmethod
    def single_row(self, task: Any, position: int) -> tuple[str, Any]:
        """Where a failed row came from, in words, and a task that holds that row alone."""
