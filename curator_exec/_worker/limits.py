"""What a call waits for before it starts: a slot under `concurrency`, and a permit under `rate_limit`."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable

from curator_exec._worker.rate_limit import PermitRequest, Permits

_CLOCK_DRIFT = 1e-3  # More than two machines' clocks drift apart, in seconds per second.
_SHORTEST_HORIZON_S, _LONGEST_HORIZON_S = 0.12, 2.0


class Slots:
    """A semaphore whose slots are numbered from 1, served in order. A call can ask for a lower limit while it runs."""

    def __init__(self, count: int) -> None:
        self._count, self._free = count, list(range(count, 0, -1))
        self._limits: dict[int, int] = {}
        self._waiting: deque[tuple[int | None, asyncio.Future[int]]] = deque()

    @property
    def has_room(self) -> bool:
        """Whether a slot is free and no call waits for it."""
        return bool(self._free) and not self._waiting

    async def take(self, limit: int | None = None) -> int:
        """The number of a slot. Until it is released, at most `limit` are in use."""
        if not self._waiting and self._admits(limit):
            return self._taken(limit)
        self._waiting.append((limit, future := asyncio.Future[int]()))
        return await future

    def release(self, slot: int) -> None:
        """Give a slot back."""
        self._free.append(slot)
        self._limits.pop(slot, None)
        while self._waiting and self._admits(self._waiting[0][0]):
            limit, future = self._waiting.popleft()
            if not future.cancelled():
                future.set_result(self._taken(limit))

    def _admits(self, limit: int | None) -> bool:
        return self._count - len(self._free) < min(
            [self._count, limit or self._count, *self._limits.values()]
        )

    def _taken(self, limit: int | None) -> int:
        slot = self._free.pop()
        if limit:
            self._limits[slot] = limit
        return slot


class RateGate:
    """Starts calls at the times that the step's coordinator has granted. A permit that is not used in time is lost.

    Args:
        ask: Sends a request for permits. The answer comes back through `add`.
    """

    def __init__(self, ask: Callable[[PermitRequest], None]) -> None:
        self._ask, self._waiting = ask, 0
        self._windows: deque[tuple[float, float]] = deque()
        self._recent_starts: deque[float] = deque()
        self._turn, self._arrived = asyncio.Lock(), asyncio.Event()
        self._offset, self._synced_at = math.inf, 0.0
        self._asked_at: float | None = None
        self._horizon_s = _SHORTEST_HORIZON_S

    def add(self, permits: Permits) -> None:
        """Take in the answer to the last request."""
        now = time.monotonic()
        # The fastest message so far tells best how this machine's clock differs from the coordinator's.
        drifted = self._offset + _CLOCK_DRIFT * (now - self._synced_at)
        self._offset, self._synced_at = min(drifted, now - permits.sent_at), now
        self._windows += [
            (at + self._offset, at + self._offset + permits.leeway_s) for at in permits.start_times
        ]
        round_trip_s, self._asked_at = now - (self._asked_at or now), None
        self._horizon_s = min(max(4 * round_trip_s, _SHORTEST_HORIZON_S), _LONGEST_HORIZON_S)
        self._arrived.set()

    async def wait(self) -> None:
        """Return when a call may start."""
        self._waiting += 1
        async with self._turn:
            while True:
                self._ask_in_time()
                if not self._windows:
                    self._arrived.clear()
                    await self._arrived.wait()
                elif (early_s := self._windows[0][0] - time.monotonic()) > 0:
                    await asyncio.sleep(early_s)
                elif time.monotonic() <= self._windows.popleft()[1]:
                    break
        self._waiting -= 1
        self._recent_starts.append(time.monotonic())

    def _ask_in_time(self) -> None:
        """Ask for a permit for each call that waits, and for as many more as have started just now."""
        now, held = time.monotonic(), len(self._windows)
        while self._recent_starts and self._recent_starts[0] < now - self._horizon_s:
            self._recent_starts.popleft()
        lacking = self._waiting + len(self._recent_starts) - held
        runs_out_soon = not held or self._windows[-1][0] < now + self._horizon_s / 2
        if self._asked_at is None and lacking > held and runs_out_soon:
            self._asked_at = now
            self._ask(PermitRequest(lacking, self._horizon_s, is_stalled=not held))
