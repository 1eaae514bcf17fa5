"""Shares a stage's `rate_limit` among its workers, as times at which calls may start. Pure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

_BURST = 1.2  # No second holds more than this many times the rate.
_LEAST_SLACK_S, _MOST_SLACK_S = 0.08, 0.2
# The share of the slack that a call may be late by. The rest is for clocks and for threads to wake.
_LEEWAY = 0.6


class PermitRequest(NamedTuple):
    """A worker could start `calls` more within `horizon_s`. If it `is_stalled`, one waits and it has no permit."""

    calls: int
    horizon_s: float
    is_stalled: bool


class Permits(NamedTuple):
    """When calls may start, by the clock of the process that grants them. Each may be late by `leeway_s`."""

    sent_at: float
    start_times: Sequence[float]
    leeway_s: float


class RateSchedule:
    """Evenly spaced start times, each given out once. Time that nobody asks for is not made up for."""

    def __init__(self, rate: float) -> None:
        most = max(math.floor(_BURST * rate), math.ceil(rate))
        # `most` intervals last a second and some slack, so calls that are late by less cannot crowd a second.
        self._interval_s = max(1 / rate, (1 + _LEAST_SLACK_S) / most)
        self._leeway_s = _LEEWAY * min(most * self._interval_s - 1, _MOST_SLACK_S)
        self._next = -math.inf

    def grant(self, request: PermitRequest, now: float) -> Permits:
        """The free times within the request's horizon. A stalled worker gets the next one, however far off."""
        first = max(self._next, now)
        within = math.ceil((now + request.horizon_s - first) / self._interval_s)
        count = max(min(request.calls, within), request.is_stalled)
        self._next = first + count * self._interval_s
        return Permits(now, [first + n * self._interval_s for n in range(count)], self._leeway_s)
