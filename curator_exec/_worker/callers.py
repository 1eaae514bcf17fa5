"""How a worker waits and calls. The rules about calls are coroutines, and a `Caller` decides whether they overlap."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from curator_exec._worker.messages import ErrorInfo

T = TypeVar("T")
Body = Callable[[], Coroutine[Any, Any, T]]


class HaltedError(BaseException):
    """Ends a worker's calls. With a `fault`, it ends the run."""

    def __init__(self, fault: ErrorInfo | None = None) -> None:
        self.fault = fault


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    """The value of a coroutine that never suspends. It needs no event loop, so a stage may run one of its own."""
    try:
        coroutine.send(None)
    except StopIteration as ended:
        return ended.value  # type: ignore[no-any-return]
    raise RuntimeError("a call that does not overlap with others tried to wait on an event loop")


class Caller:
    """Makes one call at a time, on the current thread. None of its coroutines ever suspends.

    Attributes:
        stopped: Set from any thread, once no further call may start.
    """

    overlaps = stopped = False

    async def each(self, jobs: Iterable[Callable[[], Awaitable[None]]]) -> None:
        """Run all the jobs. The next is drawn only when it can start."""
        for job in jobs:
            await job()

    async def take_slot(self, most_in_flight: int | None) -> int:
        """Wait until another call may be in flight, and return the number of its slot in the journal."""
        return 0

    def release_slot(self, slot: int) -> None:
        """The call in `slot` has had its last attempt."""

    async def wait_for_permit(self) -> None:
        """Wait until `rate_limit` lets a call start."""

    async def call(self, body: Body[T]) -> T:
        """One attempt. Its `timeout_s` is kept by the parent process, which kills this one."""
        return await body()

    async def sleep(self, seconds: float) -> None:
        """Wait between two attempts."""
        time.sleep(seconds)

    async def halt(self) -> None:
        """End the job that finds `stopped` set."""
        raise HaltedError
