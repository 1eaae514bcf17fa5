"""Runs a step's stages in this process: it sets them up, works through bundles, and tears them down."""

from __future__ import annotations

import functools
import pickle
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from types import CoroutineType
from typing import TYPE_CHECKING, Any

import attrs

from curator_exec._util.machine import peak_memory
from curator_exec._worker.attempts import Attempts, MainThreadNeededError, StageExitedError
from curator_exec._worker.bundle import MOST_BYTES, Bundle, Result
from curator_exec._worker.callers import Caller, HaltedError, run_now
from curator_exec._worker.calls import Calls, Step
from curator_exec._worker.crashes import retry_states, suspects
from curator_exec._worker.events import WorkerContext, WorkerEvent
from curator_exec._worker.fast_path import is_plain, run_plain_calls
from curator_exec._worker.forks import claim_process, exit_if_forked
from curator_exec._worker.hooks import Hooks
from curator_exec._worker.ids import Ids, pick
from curator_exec._worker.journal import Journal
from curator_exec._worker.log_capture import LogCapture
from curator_exec._worker.messages import Assignment, ErrorInfo, LogLine
from curator_exec._worker.outbox import Outbox
from curator_exec._worker.rate_limit import Permits

if TYPE_CHECKING:  # These import asyncio, which is slow to load.
    from curator_exec._worker.concurrency import ConcurrentCaller
    from curator_exec._worker.event_loop import EventLoop

CALL_WAIT_S = 3  # How long a stop waits for the calls under way before it tears down beside them.
_IDLE_ANSWER_S, _BUSY_ANSWER_S, _QUIET_ANSWER_S = 0.005, 0.05, 0.25


@attrs.frozen
class Spent:
    """The worker takes no more tasks, and must be replaced."""

    needs_main_thread: bool = False


Message = Result | WorkerEvent | Spent | BaseException


@attrs.define(eq=False)
class _Open:
    """A bundle that has not had its last answer. `outbox` and `ended` hold what no answer has told yet."""

    bundle: Bundle
    outbox: Outbox
    ended: Sequence[int] = range(0)
    paused: tuple[int, int] | None = None

    def end(self, positions: Sequence[int]) -> None:
        if (
            isinstance(self.ended, range)
            and isinstance(positions, range)
            and self.ended.stop == positions.start
        ):
            self.ended = range(self.ended.start, positions.stop)
        elif isinstance(self.ended, list):
            self.ended += positions
        else:
            self.ended = [*self.ended, *positions]


class Worker:
    """Calls a step's stages, and passes all that comes of them to `emit`.

    Args:
        echo: Given when the process is the caller's own. It gets what the stages print.

    Attributes:
        in_call: Whether `HaltedError` may be raised now, as from a signal handler.
    """

    def __init__(
        self,
        assignment: Assignment,
        context: WorkerContext,
        emit: Callable[[Message], None],
        echo: Callable[[LogLine], None] | None = None,
    ) -> None:
        self._assignment, self._context, self._emit, self._own_process = assignment, context, emit, not echo
        self._settings, self._journal = assignment.settings[0], Journal(context.folder, context.worker_id)
        self._logs = LogCapture(echo or self._journal.log, own_process=self._own_process)
        self._hooks = Hooks(assignment, context, self._logs, self._call_hook)
        self._concurrent: ConcurrentCaller | None = None
        self._loop: EventLoop | None = None
        if self._settings.concurrent:
            from curator_exec._worker import concurrency

            self._concurrent = concurrency.ConcurrentCaller(
                self._settings,
                lambda wanted: emit(context.event("waiting", permits=wanted)),
                self._answer_soon,
            )
        self._step = Step(
            stages=(),
            settings=assignment.settings,
            caller=self._concurrent or Caller(),
            keep_failed=assignment.keep_failed,
            counts_by_source=assignment.counts_by_source,
            finished=assignment.finished,
            shard=assignment.shard,
            identify=lambda source: self._source_keys(source),
        )
        self._open: list[_Open] = []
        self._calls_left = self._settings.max_calls or sys.maxsize
        self._answer_due, self._answered_at, self._credit, self._busy_s = float("inf"), 0.0, 0, 0.0
        self.in_call = False

    def start(self) -> None:
        """Set the stages up."""
        claim_process()
        if self._own_process:
            self._assignment.code.install(self._context.folder)
        self._journal.write_hook("setup")
        try:
            event = self._hooks.set_up(lambda: self._step.caller.stopped)
        except MainThreadNeededError:
            self._give_up(Spent(needs_main_thread=True))
        else:
            self._step.stages = tuple(self._hooks.stages)
            self._step.dropped_writer = self._hooks.dropped_writer
            self._step.caller.stopped |= event.kind == "failed"
            self._journal.write_hook("")
            self._emit(attrs.evolve(event, peak_memory=peak_memory()))

    def take(self, message: Bundle | Permits) -> None:
        """Work through a bundle. A concurrent step returns at once, and can take further bundles meanwhile."""
        if isinstance(message, Permits):
            if self._concurrent and self._loop:
                self._loop.call_soon(self._concurrent.gate.add, message)
        elif self._concurrent:
            self._event_loop().spawn(self._run(message))
        else:
            run_now(self._run(message))

    def halt(self) -> None:
        """Start no further call. Safe from any thread."""
        self._step.caller.stopped = True

    def stop(self) -> WorkerEvent:
        """Cancel the async calls, give those on threads a moment, and tear the stages down."""
        self.halt()
        threads = self._concurrent.threads if self._concurrent else None
        if (
            self._concurrent
            and self._loop
            and not self._loop.cancel_spawned(self._concurrent.settle, CALL_WAIT_S)
        ):
            self._loop = None  # A call blocks the loop, so teardown runs on another.
        if threads and threads.abandoned:  # As after any timeout, there is no teardown.
            self._hooks.stages.clear()
        self._step.paused_calls.clear()
        self._journal.write_hook("teardown")
        fault = self._hooks.tear_down()
        self._journal.write_hook("")
        if self._loop:
            self._loop.close()
        if threads:
            threads.close()
        self._loop = None
        return self._context.event("ended", fault=fault, fatal=fault is not None, peak_memory=peak_memory())

    def kill(self) -> None:
        """There is no other process to end."""

    async def _run(self, bundle: Bundle) -> None:
        if self._step.caller.stopped:
            return
        self._open.append(work := _Open(bundle, Outbox(self._assignment.discards)))
        started = time.monotonic()
        try:
            with self._logs.listening():
                try:
                    self.in_call = not self._concurrent
                    self._answer_soon(True)
                    await self._step.caller.each(self._jobs(work, started + bundle.budget_s))
                finally:
                    self.in_call = False
        except BaseException as error:
            exit_if_forked(error)
            self._interrupted(error)
        else:
            exit_if_forked()
            self._busy_s += 0 if self._concurrent else time.monotonic() - started
            self._open.remove(work)
            if not self._open and not self._has_calls_left():
                self._emit(Spent())
            self._answer(finished=work)

    def _jobs(self, work: _Open, deadline: float) -> Iterator[Callable[[], Awaitable[None]]]:
        """A job for each call of the first stage, until a limit says to hand the rest of the bundle back."""
        step, bundle, ids, items = self._step, work.bundle, work.bundle.ids, work.bundle.payload.load().items
        states = retry_states(bundle.crashes, step.settings)
        calls = Calls(step, bundle, Attempts(step.settings, states, step.caller, self._journal, self._logs))
        positions: Sequence[int] = range(len(ids))
        if calls.has_branches:  # The tasks of other branches pass unopened.
            positions = [at for at in positions if calls.next_stage(0, ids[at]) is not None]
            for at in sorted(set(range(len(ids))).difference(positions)):
                work.outbox.add(ids[at], items[at])
                work.end([at])
        charged, involved = suspects(bundle.crashes, ids) if bundle.crashes else (set(), set())
        if (
            charged and not self._concurrent
        ):  # A suspect runs alone, so that its neighbours' work is not lost again.
            positions = [at for at in positions if at in charged][:1] or positions

        async def job(batch: Sequence[int]) -> None:
            outbox = work.outbox.draft() if self._concurrent else work.outbox
            await calls.run(outbox, pick(ids, batch), pick(items, batch))
            if self._concurrent:
                work.outbox.extend(outbox)
                self._answer_soon(outbox.must_stop)
            end(batch)

        def end(begun: Sequence[int]) -> None:
            if delivered := step.paused_calls.paused_at:
                work.paused, step.paused_calls.paused_at, begun = (begun[-1], delivered), 0, begun[:-1]
            work.end(begun)

        at, size = 0, self._settings.batch_size if step.stages[0]._batches() else 1
        if isinstance(ids, Ids) and is_plain(step) and not (bundle.crashes or calls.has_branches):
            at = run_plain_calls(
                step,
                calls,
                work.outbox,
                ids,
                items,
                journal=self._journal,
                logs=self._logs,
                deadline=deadline,
            )
            end(range(at))
        while at < len(positions) and self._has_calls_left() and not work.paused:
            is_over = work.outbox.must_stop or work.outbox.nbytes > MOST_BYTES or time.monotonic() > deadline
            if step.caller.stopped or (at and is_over):
                break
            batch = positions[at : at + size]
            batch = batch[: next((n or 1 for n, position in enumerate(batch) if position in involved), size)]
            at, self._calls_left = at + len(batch), self._calls_left - 1
            yield functools.partial(job, batch)

    def _has_calls_left(self) -> bool:
        return self._calls_left > 0 and not (self._concurrent and self._concurrent.threads.abandoned)

    def _interrupted(self, error: BaseException) -> None:
        """The runner answers for the open bundles once it has stopped this worker."""
        if isinstance(error, StageExitedError):
            self._hooks.stages.clear()  # As after any crash, there is no teardown.
            self._give_up(self._context.event("crashed", crash=error.crash))
        elif isinstance(error, MainThreadNeededError):
            self._give_up(Spent(needs_main_thread=True))
        elif isinstance(error, HaltedError):
            if error.fault:
                self._give_up(self._context.event("failed", fault=error.fault, fatal=True))
        elif type(error).__name__ != "CancelledError":
            self._give_up(error)
        elif not self._step.caller.stopped:  # A task or a row would be lost.
            text = "the stage cancelled an asyncio task that it had not started"
            self._interrupted(HaltedError(ErrorInfo(stage=self._settings.name, task_id=None, error=text)))

    def _give_up(self, message: Message) -> None:
        self.halt()
        self._emit(message)

    def _answer_soon(self, is_urgent: bool) -> None:
        """A concurrent step answers for the tasks that have ended while others are still under way."""
        if self._concurrent and self._loop:
            delay_s = _IDLE_ANSWER_S if is_urgent else _BUSY_ANSWER_S
            if time.monotonic() + delay_s < self._answer_due:
                self._answer_due = time.monotonic() + delay_s
                self._loop.call_later(delay_s, self._answer)

    def _answer(self, finished: _Open | None = None) -> None:
        """Give the last answer for `finished`, and tell the news of the bundles that are still open."""
        now, credit, self._answer_due = time.monotonic(), self._measure(), float("inf")
        due = [work for work in self._open if work.ended] + ([finished] if finished else [])
        if not due and (credit > self._credit or now - self._answered_at > _QUIET_ANSWER_S):
            due = self._open[:1]
        for work in due:
            ended = work.ended if isinstance(work.ended, range) else sorted(work.ended)
            if self._concurrent:
                work.outbox.set_busy(self._settings.name, self._busy_s)
            result = work.outbox.close(work.bundle.origin, ended)
            work.outbox, work.ended = Outbox(self._assignment.discards), range(0)
            result.is_last, result.paused, result.credit = work is finished, work.paused, credit
            result.seconds, self._busy_s, self._answered_at = self._busy_s, 0.0, now
            nbytes = sum(bundle.nbytes for bundle in result.outputs)
            facts = {"tasks": len(ended), "seconds": result.seconds, "output_bytes": nbytes, "credit": credit}
            result.account.events.append(self._context.event("worked", peak_memory=peak_memory(), **facts))
            self._emit(result)
        self._credit = credit

    def _measure(self) -> int:
        """For a concurrent step: count the busy time, and say how many tasks keep every slot in use."""
        if not self._concurrent:
            return 0
        settings, step = self._settings, self._step
        busy_s, ahead = self._concurrent.measure(with_cpu=self._own_process)
        self._busy_s += busy_s
        if step.caller.stopped or not self._has_calls_left():
            return 0
        held_bytes = sum(work.bundle.nbytes for work in self._open)
        calls = settings.concurrency + (ahead if held_bytes < MOST_BYTES else 0)
        if not settings.per_row:
            return calls * (settings.batch_size if step.stages[0]._batches() else 1)
        lacking = max(0, calls - sum(step.rows_left.values()))
        return len(step.rows_left) + -(-lacking // max(1, step.usual_rows))

    def _call_hook(self, hook: Callable[..., Any], *args: Any) -> None:
        call = functools.partial(hook, *args)
        if self._concurrent and self._settings.is_async:
            self._event_loop().run(call)
        elif self._concurrent:
            self._event_loop().run(functools.partial(self._concurrent.threads.run_hook, call))
        elif isinstance(pending := call(), CoroutineType):
            self._event_loop().run(lambda: pending)

    def _event_loop(self) -> EventLoop:
        from curator_exec._worker.event_loop import EventLoop

        self._loop = self._loop or EventLoop()
        return self._loop

    @functools.cached_property
    def _source_keys(self) -> Callable[[Any], str]:
        from curator_exec._identity.sources import SourceKeys  # Only a run with a checkpoint needs it.

        return SourceKeys(pickle.loads(self._assignment.key) if self._assignment.key else None)
