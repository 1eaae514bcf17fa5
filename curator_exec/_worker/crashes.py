"""The record of a death or a timeout, and the rules that charge it to a task."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs

from curator_exec._authoring.context import TaskId
from curator_exec._model.settings import Settings

MOST_DEATHS = 4
NO_ROW = -1
_NARROWING = 4  # After a crash, its suspects run with this many times fewer calls in flight.


class CallRecord(NamedTuple):
    """One call of a stage.

    Attributes:
        stage: The stage's position in its step.
        task_id: The task, or the first of a batch of `tasks`.
        row: For a stage that is called on each row: the row's position.
        since: When its time limit began to run, or infinity.
    """

    stage: int
    task_id: TaskId
    tasks: int = 1
    row: int = NO_ROW
    attempt: int = 0
    since: float = float("inf")


@attrs.frozen(kw_only=True)
class Crash:
    """The end of a process that ran stages, with the `calls` in flight or the `hook` under way.

    Attributes:
        id: Tells two crashes apart that are otherwise alike.
    """

    cause: str
    calls: tuple[CallRecord, ...] = ()
    hook: str = ""
    timed_out: bool = False
    id: bytes = attrs.Factory(lambda: os.urandom(8))


@attrs.define
class RetryState:
    """What earlier crashes say about one call.

    Attributes:
        verdict: Once set, the task fails with this error instead of being tried again.
        most_in_flight: How many calls its worker may have in flight, its own included.
    """

    deaths: int = 0
    attempts_spent: int = 0
    verdict: str | None = None
    most_in_flight: int | None = None


RetryStates = dict[tuple[int, TaskId, int], RetryState]  # By stage, task and row.


def retry_states(crashes: Iterable[Crash], settings: Sequence[Settings]) -> RetryStates:
    """Only a call on one task that was alone in flight can get a verdict. A timeout spends an attempt; a death does not."""
    states: RetryStates = {}
    for crash in crashes:
        for call in (call for call in crash.calls if call.tasks == 1):
            state = states.setdefault((call.stage, call.task_id, call.row), RetryState())
            state.deaths += not crash.timed_out
            state.most_in_flight = max(1, len(crash.calls) // _NARROWING)
            if len(crash.calls) > 1:
                continue
            if crash.timed_out:
                state.attempts_spent = max(state.attempts_spent, call.attempt + 1)
                if state.attempts_spent > settings[call.stage].retries:
                    state.verdict = f"TimeoutError: {crash.cause}"
            elif state.deaths >= MOST_DEATHS:
                state.verdict = f"its worker died {state.deaths} times; the last time, {crash.cause}"
    return states


def suspects(crashes: Iterable[Crash], ids: Sequence[TaskId]) -> tuple[set[int], set[int]]:
    """The positions in `ids` of the tasks that were in a call of their own at a crash, and of all that were in any."""
    positions = {task_id: position for position, task_id in enumerate(ids)}
    charged, involved = set[int](), set[int]()
    for call in (call for crash in crashes for call in crash.calls):
        for first in (positions[ancestor] for ancestor in _lineage(call.task_id) if ancestor in positions):
            involved.update(range(first, first + call.tasks))
            charged.update([first] if call.tasks == 1 else ())
    return charged, involved


class CrashLog:
    """The crashes of one step's workers, by the tasks that they concern."""

    def __init__(self) -> None:
        self._by_task: dict[TaskId, dict[Crash, None]] = {}

    def add(self, crash: Crash) -> None:
        """Record a crash. Adding it again changes nothing."""
        for call in crash.calls:
            for task_id in _lineage(call.task_id):
                self._by_task.setdefault(task_id, {})[crash] = None

    def about(self, ids: Sequence[TaskId]) -> tuple[Crash, ...]:
        """The crashes in calls on these tasks, or on what came of them."""
        if not self._by_task:
            return ()
        return tuple(dict.fromkeys(crash for task_id in ids for crash in self._by_task.get(task_id, ())))


def _lineage(task_id: TaskId) -> list[TaskId]:
    """The task's id, and the ids of the tasks that it descends from."""
    return [task_id[:length] for length in range(len(task_id) + 1)]
