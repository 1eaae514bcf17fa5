"""The one loop by which a stage is called: wait for a slot and a permit, call, and try again or give up."""

from __future__ import annotations

import inspect
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from curator_exec._authoring.context import Call, TaskId, active
from curator_exec._model.distribution import add_distribution
from curator_exec._model.settings import Settings
from curator_exec._util.row_calls import FatalError, RetryLaterError
from curator_exec._worker.callers import Body, Caller, HaltedError, T
from curator_exec._worker.crashes import NO_ROW, CallRecord, Crash, RetryState, RetryStates
from curator_exec._worker.faults import error_info
from curator_exec._worker.forks import exit_if_forked
from curator_exec._worker.journal import Journal
from curator_exec._worker.log_capture import LogCapture
from curator_exec._worker.messages import ErrorInfo, StageCounters

_LONGEST_BACKOFF_S = 30.0
_FRESH = RetryState()


class GaveUpError(Exception):
    """A task, or a row, has no attempts left."""

    def __init__(self, fault: ErrorInfo) -> None:
        self.fault = fault


class StageExitedError(BaseException):
    """A stage called `sys.exit`, which counts as a crash."""

    def __init__(self, crash: Crash) -> None:
        self.crash = crash


class MainThreadNeededError(BaseException):
    """A stage set a signal handler, which Python allows only on a process's main thread."""


class WrongLengthError(ValueError):
    """`process_batch` did not return a slot for each task. Smaller batches would only hide that."""


def check_main_thread(error: BaseException, settings: Settings) -> None:
    """Raise `MainThreadNeededError` if the stage would not have raised `error` in a process of its own."""
    is_elsewhere = threading.current_thread() is not threading.main_thread() and not settings.concurrent
    if is_elsewhere and isinstance(error, ValueError) and "only works in main thread" in str(error):
        raise MainThreadNeededError from error


def add_reports(counters: StageCounters, call: Call, task_id: TaskId) -> None:
    """Count what a successful call reported about itself."""
    for kind, name, amount in call.reports:
        if kind == "claim":
            counters.claims.append((task_id, name))
        elif kind == "distribution":
            add_distribution(counters.distributions, name, amount)
        elif kind == "failure":
            counters.failed_parts.append(amount)
        else:
            counts = counters.metrics if kind == "metric" else counters.drops
            counts[name] = counts.get(name, 0) + amount
    call.reports.clear()


class _Attempt(Call):
    """One attempt at a call. It knows its stage, since the caller's process may run several at once."""

    __slots__ = ("record", "stage")

    def __init__(self, settings: Settings, ids: Sequence[TaskId], record: CallRecord) -> None:
        self.ids, self.branch, self.reports, self.dropped = tuple(ids), settings.branch, [], None
        self.stage, self.record = settings.name, record


class Attempts:
    """Makes the calls for one bundle. `states` is what earlier crashes say about them."""

    def __init__(
        self,
        settings: Sequence[Settings],
        states: RetryStates,
        caller: Caller,
        journal: Journal,
        logs: LogCapture,
    ) -> None:
        self._settings, self._states, self._caller = settings, states, caller
        self._journal, self._logs = journal, logs
        self._timed_s = 0.0  # The time charged so far, by which a call leaves out the later stages inside it.

    async def run(
        self,
        counters: StageCounters,
        k: int,
        ids: Sequence[TaskId],
        body: Body[T],
        *,
        row: int = NO_ROW,
        recall: Callable[[], Any] | None = None,
        is_limited: bool = True,
        can_repeat: bool = True,
    ) -> T:
        """Await `body`, a call of stage `k`, until it succeeds. Raises `GaveUpError` if it has no attempts left.

        Args:
            recall: Asked before each attempt, outside the limits. Unless it gives None, that is the answer.
            is_limited: Whether `concurrency`, `rate_limit` and `timeout_s` apply.
            can_repeat: False if there is no copy of the input to try again on.
        """
        settings, caller, journal = self._settings[k], self._caller, self._journal
        state = self._states.get((k, ids[0], row), _FRESH) if len(ids) == 1 else _FRESH
        spent, outer, wait_s = state.attempts_spent, active.call, None
        counters.retries += min(spent, settings.retries)
        if state.verdict:
            raise GaveUpError(ErrorInfo(stage=settings.name, task_id=ids[0], error=state.verdict))
        slot = await caller.take_slot(state.most_in_flight) if is_limited or state.most_in_flight else 0
        try:
            while True:
                if wait_s is not None or spent:
                    await caller.sleep(_backoff_s(settings, spent) if wait_s is None else wait_s)
                attempt = _Attempt(settings, ids, CallRecord(k, ids[0], len(ids), row, spent))
                active.call, self._logs.stage = attempt, settings.name
                started, timed_before = time.monotonic(), self._timed_s
                try:
                    answer = await self._once(attempt, slot, body, recall, is_limited)
                except (HaltedError, StageExitedError, MainThreadNeededError):
                    raise
                except BaseException as error:
                    wait_s = self._judge(error, attempt, can_repeat)
                    spent += not isinstance(error, RetryLaterError)
                else:
                    add_reports(counters, attempt, ids[0])
                    return answer
                finally:
                    own_s = time.monotonic() - started - (self._timed_s - timed_before)
                    counters.busy_s += own_s
                    self._timed_s += own_s
                    active.call = outer
                    journal.write(slot, outer.record if isinstance(outer, _Attempt) else None)
                counters.retries += 1
        finally:
            if slot:
                caller.release_slot(slot)

    async def _once(
        self, attempt: _Attempt, slot: int, body: Body[T], recall: Callable[[], Any] | None, is_limited: bool
    ) -> T:
        caller, journal = self._caller, self._journal
        if recall and not caller.stopped:
            journal.write(slot, attempt.record)
            known = recall()
            if (known := await known if inspect.isawaitable(known) else known) is not None:
                return known  # type: ignore[no-any-return]
            journal.write(slot, None)
        if is_limited:
            await caller.wait_for_permit()
            attempt.record = attempt.record._replace(since=time.monotonic())
        if caller.stopped:
            await caller.halt()
        journal.write(slot, attempt.record)
        return await (caller.call(body) if is_limited else body())

    def _judge(self, error: BaseException, attempt: _Attempt, can_repeat: bool) -> float:
        """How long to wait before the next attempt. Raises if there is none."""
        exit_if_forked(error)
        record = attempt.record
        settings, task_id = self._settings[record.stage], record.task_id
        if isinstance(error, KeyboardInterrupt) or (
            self._caller.stopped and not isinstance(error, Exception)
        ):
            raise error  # Once the worker has stopped, this is the cancellation of the call.
        if isinstance(error, SystemExit):
            raise StageExitedError(Crash(cause=f"it called sys.exit({error.code!r})", calls=(record,)))
        if isinstance(error, RetryLaterError):
            return error.seconds
        check_main_thread(error, settings)
        fault = error_info(settings.name, error, task_id)
        if isinstance(error, FatalError):
            raise HaltedError(attrs.evolve(fault, error=str(error), traceback=""))
        if isinstance(error, WrongLengthError):
            raise HaltedError(fault)
        if record.tasks > 1 or record.attempt >= settings.retries:
            raise GaveUpError(fault)
        if not can_repeat:
            why = f"retries={settings.retries} needs a copy of the input, which cannot be pickled"
            raise HaltedError(attrs.evolve(fault, error=f"{fault.error} (it was not tried again: {why})"))
        return _backoff_s(settings, record.attempt + 1)


def _backoff_s(settings: Settings, attempt: int) -> float:
    """The wait before an attempt. The first one is number 0."""
    return min(settings.retry_backoff_s * 2.0 ** min(attempt - 1, 30), _LONGEST_BACKOFF_S)
