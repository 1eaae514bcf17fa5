"""A limit on the requests in flight that falls when they fail together, and rises when they succeed."""

from __future__ import annotations

import asyncio
import math
from collections import deque

import attrs

_GROWTH = 1.5
_SUCCESSES_TO_GROW = 8


@attrs.define(eq=False)
class Flight:
    """One request's turn at the server.

    Attributes:
        number: Its place in the order in which requests started.
        started_alone: Whether no other request was in flight when it started.
        together: Whether it failed while another request that also failed was in flight.
    """

    number: int
    started_alone: bool
    together: bool = False


class AdaptiveLimit:
    """Starts without a limit, as the worker has its own. Requests get their turns in the order of asking.

    Attributes:
        started: How many requests have started.
        peak: The most that were ever in flight.
    """

    def __init__(self) -> None:
        self.started = self.peak = self._in_flight = 0
        self._exclusive = False
        self._waiting: deque[tuple[asyncio.Future[Flight], bool]] = deque()
        self._last_failure: tuple[Flight, int] | None = None  # And how many had started by then.
        self._limit = math.inf
        self._changed_at = self._successes = self._failures = self._width = 0

    async def acquire(self, *, alone: bool = False) -> Flight:
        """Wait for a turn, and `release` it afterwards. With `alone`, no other request runs during it."""
        if not self._waiting and self._has_room(alone):
            return self._start(alone)
        turn: asyncio.Future[Flight] = asyncio.get_running_loop().create_future()
        self._waiting.append((turn, alone))
        return await turn

    def release(self) -> None:
        """End a turn."""
        self._in_flight, self._exclusive = self._in_flight - 1, False
        while self._waiting and self._has_room(self._waiting[0][1]):
            turn, alone = self._waiting.popleft()
            if not turn.cancelled():
                turn.set_result(self._start(alone))

    def succeeded(self, flight: Flight) -> None:
        """Record that the server answered."""
        if flight.number <= self._changed_at:
            return
        self._successes += 1
        if self._successes >= max(self._width, _SUCCESSES_TO_GROW):
            if self._failures or self._width < self._limit:
                self._successes = self._failures = 0
            else:
                self._set_limit(math.ceil(self._limit * _GROWTH))

    def failed(self, flight: Flight) -> None:
        """Record a failure that too many requests at once may have caused."""
        earlier, self._last_failure = self._last_failure, (flight, self.started)
        if earlier and flight.number <= earlier[1]:
            for one in (earlier[0], flight):
                self._failures += not one.together and one.number > self._changed_at
                one.together = True
            if self._failures >= max(2, self._width / 2):
                self._set_limit(max(1, self._width // 2))
        elif flight.started_alone and flight.number == self.started:  # So crowding was not the cause.
            self._set_limit(math.inf)

    def _set_limit(self, limit: float) -> None:
        """Only the requests that start from now on say whether the new limit is right."""
        self._limit, self._changed_at = limit, self.started
        self._successes = self._failures = self._width = 0

    def _has_room(self, alone: bool) -> bool:
        return not self._exclusive and self._in_flight < (1 if alone else self._limit)

    def _start(self, alone: bool) -> Flight:
        self.started, self._in_flight, self._exclusive = self.started + 1, self._in_flight + 1, alone
        self._width, self.peak = max(self._width, self._in_flight), max(self.peak, self._in_flight)
        return Flight(self.started, started_alone=self._in_flight == 1)
