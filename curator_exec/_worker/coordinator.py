"""What the workers of one step must share, whoever schedules them: the crashes so far, and the rate limit."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence

import attrs

from curator_exec._authoring.context import TaskId
from curator_exec._model.settings import Settings
from curator_exec._worker.crashes import MOST_DEATHS, CallRecord, Crash, CrashLog
from curator_exec._worker.events import WorkerEvent
from curator_exec._worker.ids import describe_ids
from curator_exec._worker.messages import ErrorInfo
from curator_exec._worker.rate_limit import PermitRequest, Permits, RateSchedule

_MOST_UNEXPLAINED = 2 * MOST_DEATHS


class StepCoordinator:
    """Keep one for each step of a phase, in a place that all its workers can reach."""

    def __init__(self, settings: Settings) -> None:
        self._name, self._crashes, self._unexplained = settings.name, CrashLog(), Counter[TaskId]()
        self._schedule = RateSchedule(settings.rate_limit or 1)

    def crashes_on(self, ids: Sequence[TaskId]) -> tuple[Crash, ...]:
        """What a bundle of these tasks must carry as its `crashes`."""
        return self._crashes.about(ids)

    def grant(self, request: PermitRequest) -> Permits:
        """The answer to a "waiting" event, to be submitted to that worker's runner."""
        return self._schedule.grant(request, time.monotonic())

    def record(self, event: WorkerEvent, held: Sequence[TaskId]) -> WorkerEvent:
        """Take note of the event's crash, if it has one, and return the event to pass on to the driver.

        A crash outside any call is put down to `held`, the oldest bundle that the worker had. If that keeps
        happening, the event ends the run.
        """
        if (crash := event.crash) and not crash.calls and not crash.hook and held:
            crash = attrs.evolve(crash, calls=(CallRecord(0, held[0], len(held)),))
            self._unexplained[held[0]] += 1
            if self._unexplained[held[0]] >= _MOST_UNEXPLAINED:
                text = f"workers keep dying between calls, on {describe_ids(held)}: {crash.cause}"
                event = attrs.evolve(
                    event, fault=ErrorInfo(stage=self._name, task_id=None, error=text), fatal=True
                )
        if crash:
            self._crashes.add(crash)
        return event
