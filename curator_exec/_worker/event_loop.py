"""A worker's event loop. It has a thread of its own, so that it also works where the caller runs a loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import inspect
import threading
from collections.abc import Callable, Collection, Coroutine
from typing import Any

_CLOSE_WAIT_S = 1


class EventLoop:
    """Runs coroutines for other threads."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._spawned: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._serve, name="curator-exec-loop", daemon=True)
        self._thread.start()

    def call_soon(self, function: Callable[..., object], *args: Any) -> None:
        """Have the loop call `function`."""
        self._loop.call_soon_threadsafe(function, *args)

    def call_later(self, seconds: float, function: Callable[[], object]) -> None:
        """As `call_soon`, after a delay. Call this on the loop."""
        self._loop.call_later(seconds, function)

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Start `coroutine` as a task of its own."""

        def start() -> None:
            self._spawned.add(task := self._loop.create_task(coroutine))
            task.add_done_callback(self._spawned.discard)

        self.call_soon(start)

    def cancel_spawned(self, then: Callable[[], Coroutine[Any, Any, None]], seconds: float) -> bool:
        """Cancel those tasks, and wait up to `seconds` for them and for `then`. False if a stage blocks the loop."""

        async def cancel() -> None:
            await _cancel(self._spawned)
            await then()

        return self._finishes(cancel(), seconds) or self._finishes(asyncio.sleep(0), _CLOSE_WAIT_S)

    def run(self, function: Callable[..., Any], *args: Any) -> None:
        """Call `function` on the loop, and wait for it and for any coroutine that it returns."""

        async def call() -> BaseException | None:
            try:
                if inspect.isawaitable(pending := function(*args)):
                    await pending
            except BaseException as error:  # As a value, since asyncio treats some exceptions specially.
                return error
            return None

        if error := asyncio.run_coroutine_threadsafe(call(), self._loop).result():
            raise error

    def _finishes(self, coroutine: Coroutine[Any, Any, Any], seconds: float) -> bool:
        """Whether `coroutine` ends within `seconds`. It does not if a stage blocks the loop."""
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        return bool(concurrent.futures.wait([future], seconds).done)

    def close(self) -> None:
        """Cancel what the stage has left running, and end the thread."""
        self._finishes(self._cancel_all(), _CLOSE_WAIT_S)
        self.call_soon(self._loop.stop)
        self._thread.join(_CLOSE_WAIT_S)

    async def _cancel_all(self) -> None:
        await _cancel(asyncio.all_tasks() - {asyncio.current_task()})
        await self._loop.shutdown_asyncgens()

    def _serve(self) -> None:
        asyncio.set_event_loop(self._loop)
        with contextlib.closing(self._loop):
            while True:
                # A task that raises one of these stops the loop, but also passes it to whoever awaits the task.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    return self._loop.run_forever()


async def _cancel(tasks: Collection[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
