"""A dataset's input. It lives in the host actor, where the driver puts bundles and the feeds take them."""

from __future__ import annotations

import asyncio
from typing import Any

from curator_exec import BackendError


class Inputs:
    """Holds the references to bundles, each in a list so that Ray passes it on unopened."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[list[Any]] = asyncio.Queue()
        self._opened: set[int] = set()
        self._is_aborted = False

    async def put(self, reference: list[Any]) -> None:
        """Queue an input."""
        self._queue.put_nowait(reference)

    async def end(self, abort: bool) -> None:
        """End the feeds. With `abort` they fail, which ends Ray Data's work on what they have fed."""
        self._is_aborted = abort
        self._queue.put_nowait([])

    async def open(self, number: int) -> None:
        """A feed starts. One that starts again may have had inputs in hand, and Ray Data would drop as many."""
        if number in self._opened:
            raise BackendError("the process that feeds the workers died")
        self._opened.add(number)

    async def take(self) -> list[Any]:
        """The next input, or an empty list at the end."""
        references = [] if self._is_aborted else await self._queue.get()
        if not references:
            self._queue.put_nowait([])  # For the next feed.
        if self._is_aborted:
            raise BackendError("the run was stopped")
        return references
