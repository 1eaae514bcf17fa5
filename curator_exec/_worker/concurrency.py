"""The `Caller` of a step whose calls overlap. All of it runs on the worker's event loop."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable

from curator_exec._model.settings import Settings
from curator_exec._worker.callers import Body, Caller, T, run_now
from curator_exec._worker.limits import RateGate, Slots
from curator_exec._worker.rate_limit import PermitRequest
from curator_exec._worker.threads import Threads

_HALF_LIFE_S = 0.25  # Of the memory of how fast calls have been ending.
_MOST_AHEAD = 10_000


class ConcurrentCaller(Caller):
    """Awaits an async stage's calls on the loop, and gives those of a plain stage a thread each.

    Args:
        on_change: Called when a call has ended. Its argument says whether a slot stands empty.
    """

    overlaps = True

    def __init__(
        self, settings: Settings, ask: Callable[[PermitRequest], None], on_change: Callable[[bool], None]
    ) -> None:
        self._settings, self._on_change = settings, on_change
        self.threads, self.gate, self._slots = Threads(), RateGate(ask), Slots(settings.concurrency)
        self._tasks: set[asyncio.Task[None]] = set()
        self._in_flight, self._call_s, self._ended, self._ahead = 0, 0.0, 0, 0.0
        self._counted_at = self._measured_at = time.monotonic()
        self._cpu_s = time.process_time()

    async def each(self, jobs: Iterable[Callable[[], Awaitable[None]]]) -> None:
        async def work_through(job: Callable[[], Awaitable[None]] | None) -> None:
            while job:
                await job()
                await asyncio.sleep(0)  # Calls that never wait must not keep the loop from its other work.
                job = next(remaining, None)

        remaining = iter(jobs)
        first = zip(range(self._settings.concurrency), remaining, strict=False)
        tasks = [asyncio.create_task(work_through(job)) for _, job in first]
        self._tasks.update(tasks)
        await asyncio.gather(*tasks)
        self._tasks.difference_update(tasks)

    async def settle(self) -> None:
        """Cancel the async calls, and wait until they have cleaned up and those on threads have ended."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.threads.settle()

    async def take_slot(self, most_in_flight: int | None) -> int:
        return await self._slots.take(most_in_flight)

    def release_slot(self, slot: int) -> None:
        self._slots.release(slot)
        self._ended += 1
        self._on_change(self._slots.has_room)

    async def wait_for_permit(self) -> None:
        if self._settings.rate_limit:
            await self.gate.wait()

    async def call(self, body: Body[T]) -> T:
        """One attempt, which is cancelled after `timeout_s` if that can be done without harm to others."""
        settings = self._settings
        self._count(1)
        try:
            async with asyncio.timeout(settings.timeout_s if settings.cancels_calls else None) as scope:
                return await (body() if settings.is_async else self.threads.run(lambda: run_now(body())))
        except TimeoutError:
            if not scope.expired():
                raise
            self.threads.abandon()
            raise TimeoutError(f"it ran past timeout_s={settings.timeout_s:g}") from None
        finally:
            self._count(-1)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def halt(self) -> None:
        """Wait to be cancelled, so that the failure that stopped the worker is the one that gets reported."""
        await asyncio.Event().wait()

    def measure(self, *, with_cpu: bool) -> tuple[float, int]:
        """How long the worker has been busy since the last call of this, and how many calls should wait at it.

        It counts as busy as far as its slots are in use or, `with_cpu`, as far as its process computes.
        """
        self._count(0)
        now, cpu_s = self._counted_at, time.process_time()
        wall_s = now - self._measured_at
        busy_s = max(self._call_s / self._settings.concurrency, (cpu_s - self._cpu_s) * with_cpu)
        self._ahead = min(max(2 * self._ended, self._ahead * 0.5 ** (wall_s / _HALF_LIFE_S)), _MOST_AHEAD)
        self._measured_at, self._cpu_s, self._call_s, self._ended = now, cpu_s, 0.0, 0
        return min(wall_s, busy_s), int(self._ahead)

    def _count(self, change: int) -> None:
        now = time.monotonic()
        self._call_s += self._in_flight * (now - self._counted_at)
        self._in_flight, self._counted_at = self._in_flight + change, now
