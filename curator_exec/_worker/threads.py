"""The threads of a plain stage with `concurrency`. Unlike an executor's, one that is stuck can be left behind."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import ctypes
import queue
import threading
from collections.abc import Callable
from typing import Any

from curator_exec._worker.callers import HaltedError, T
from curator_exec._worker.forks import exit_if_forked

_Request = tuple[Callable[[], Any], contextvars.Context, "asyncio.Future[tuple[Any, BaseException | None]]"]


class Threads:
    """As many threads as there are calls at once, so calls that do not overlap share one. Use it on the loop."""

    def __init__(self) -> None:
        self._idle: list[_Thread] = []
        self._busy: dict[object, tuple[_Thread, asyncio.Future[Any]]] = {}  # By the asyncio task that waits.
        self.abandoned = False
        """Whether a call was given up after a timeout. Its thread may never end."""

    async def run(self, function: Callable[[], T]) -> T:
        """What `function` returns or raises. If the wait is cancelled, the call goes on."""
        thread, future = self._idle.pop() if self._idle else _Thread(), asyncio.Future[Any]()
        self._busy[asyncio.current_task()] = thread, future
        thread.requests.put((function, contextvars.copy_context(), future))
        value, error = await asyncio.shield(future)
        self._idle.append(self._busy.pop(asyncio.current_task())[0])
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    async def run_hook(self, hook: Callable[[], Any]) -> None:
        """Call a hook on a thread, as the stage's calls will be. If it is async, it runs on the loop."""
        if asyncio.iscoroutine(pending := await self.run(hook)):
            await pending

    def abandon(self) -> None:
        """Interrupt the call that the current task has stopped waiting for, as soon as it runs Python code."""
        if busy := self._busy.pop(asyncio.current_task(), None):
            self.abandoned = True
            busy[0].interrupt()

    async def settle(self) -> None:
        """Wait for the calls whose callers were cancelled."""
        for thread, future in list(self._busy.values()):
            await asyncio.wait([future])
            self._idle.append(thread)

    def close(self) -> None:
        """Let each thread end after its call."""
        for thread in (*self._idle, *(thread for thread, _ in self._busy.values())):
            thread.requests.put(None)


class _Thread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="curator-exec-call", daemon=True)
        self.requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self.start()

    def run(self) -> None:
        with contextlib.suppress(HaltedError):
            while request := self.requests.get():
                self._serve(*request)
                del request

    def interrupt(self) -> None:
        assert self.ident is not None
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident), ctypes.py_object(HaltedError))
        self.requests.put(None)

    @staticmethod
    def _serve(function: Callable[[], Any], context: contextvars.Context, done: asyncio.Future[Any]) -> None:
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = context.run(function), None
        except BaseException as error:
            exit_if_forked(error)
            outcome = None, error
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            done.get_loop().call_soon_threadsafe(done.set_result, outcome)
