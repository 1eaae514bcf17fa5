"""Takes the tasks of a concurrent stage to their ends, many calls at a time. All of it runs on the worker's loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from types import GeneratorType
from typing import Any

import attrs

from curator_exec._authoring.context import Call, TaskId, active
from curator_exec._authoring.stage import ProcessingStage
from curator_exec._model import routes
from curator_exec._model.settings import Settings
from curator_exec._util.row_calls import RowCalls
from curator_exec._worker.attempts import ABSENT, Attempts, GaveUpError, HaltedError, error_info, with_input
from curator_exec._worker.calls import WrongLengthError, add_reports, checked_slots, rows_in
from curator_exec._worker.codec import Encoded, decode
from curator_exec._worker.journal import Journal
from curator_exec._worker.limits import RateGate, Slots
from curator_exec._worker.messages import NO_ROW, ErrorInfo, InFlight, RetryState, StageCounters, Work
from curator_exec._worker.outbox import Outbox
from curator_exec._worker.rows import SkippedRows
from curator_exec._worker.threads import CallTimeoutError, Threads

_MEMORY = 0.9  # How much of the mean duration of calls survives each new one.


@attrs.define(eq=False)
class Job:
    """One task, or one batch, which starts at position `first` of `work`.

    Attributes:
        calls_left: How many of its calls have yet to end. For rows, None until the task has been opened.
        counters, outbox, dropped, failure: What became of it.
    """

    work: Work
    first: int
    ids: Sequence[TaskId]
    items: Sequence[Encoded]
    calls_left: int | None = 1
    counters: StageCounters = attrs.field(factory=StageCounters)
    outbox: Outbox | None = None
    dropped: Sequence[TaskId] = ()
    failure: ErrorInfo | None = None

    def state(self, row: int = NO_ROW) -> RetryState | None:
        """What earlier deaths and timeouts say about its first task, or about one row of that."""
        records = self.work.records
        return records.get((0, self.ids[0] if row == NO_ROW else (*self.ids[0], row))) if records else None

    def tasks(self) -> list[Any]:
        """Fresh copies of its tasks."""
        return [None if task is routes.NO_INPUT else task for task in map(decode, self.items)]

    def singles(self) -> list[Job]:
        """A job for each of its tasks."""
        return [
            Job(self.work, self.first + n, self.ids[n : n + 1], self.items[n : n + 1], self.calls_left)
            for n in range(len(self.ids))
        ]


class _Outputs:
    """What one attempt at a job has given so far."""

    def __init__(self, job: Job, identify: Callable[[Any], str]) -> None:
        self.outbox, self.counters = Outbox(job.work, identify), StageCounters()
        self.dropped: list[TaskId] = []
        self._seen = 0

    def add(self, task_id: TaskId, task: Any) -> None:
        if task is not None:
            self.outbox.add(task_id, task)
            self.counters.tasks_out += 1
            self.counters.rows_out += rows_in(task)

    def end(self, task_id: TaskId, rows: int) -> None:
        """All outputs of this input have been added."""
        self.counters.rows_in += rows if task_id else 0
        if self.counters.tasks_out == self._seen:
            self.counters.dropped += 1
            self.dropped.append(task_id)
        self._seen = self.counters.tasks_out


class _NamedCall(Call):
    """Knows its stage, since in the caller's process it runs beside other stages."""

    def __init__(self, ids: Sequence[TaskId], settings: Settings) -> None:
        super().__init__()
        self.ids, self.stage, self.branch = tuple(ids), settings.name, settings.branch


class ConcurrentCalls:
    """The calls of one worker. Other threads may read its public attributes, and take jobs from `ended`.

    Args:
        on_news: Called when the driver should hear from the worker without delay.

    Attributes:
        stopped: Set once no further call may start.
        interruption: What ended the worker's calls, and the call that raised it.
        mean_s, mean_rows: The recent duration of a call, and rows of a task. 0 until there is one.
    """

    def __init__(
        self,
        stage: ProcessingStage[Any, Any],
        settings: Settings,
        *,
        threads: Threads,
        journal: Journal,
        identify: Callable[[Any], str],
        keep_failed: bool,
        on_news: Callable[[], None],
    ) -> None:
        self._stage, self._settings, self._threads, self._journal = stage, settings, threads, journal
        self._identify, self._keep_failed, self._on_news = identify, keep_failed, on_news
        self._batched, self._slots = stage._batches(), Slots(settings.concurrency)
        self._tasks: set[asyncio.Task[None]] = set()
        self._busy = 0, 0.0, 0.0  # Calls in flight, since when, and the seconds spent in calls until then.
        self.gate = RateGate(on_news) if settings.rate_limit else None
        self.ended: deque[Job] = deque()
        self.stopped = False
        self.interruption: tuple[BaseException, InFlight | None] | None = None
        self.calls_ended, self.mean_s, self.mean_rows = 0, 0.0, 0.0

    @property
    def call_seconds(self) -> float:
        """All the time spent in calls, those under way included."""
        count, since, total = self._busy
        return total + count * (time.monotonic() - since)

    def start(self, jobs: Sequence[Job]) -> None:
        """Begin these jobs, as soon as there are slots for them."""
        for job in jobs:
            self._spawn(self._run(job))
        if self.gate:
            self.gate.wake()

    async def cancel(self) -> None:
        """Cancel all async calls, and wait for them and for those on threads."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._threads.settle()

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if (
            task.cancelled()
        ):  # Unless the worker has stopped, a stage did this, and a task or a row would be lost.
            text = "the stage cancelled an asyncio task that it had not started"
            self._interrupt(HaltedError(ErrorInfo(stage=self._settings.name, task_id=None, error=text)), None)
        elif error := task.exception():
            self._interrupt(error, None)

    def _interrupt(self, error: BaseException, call: InFlight | None) -> None:
        if not self.stopped:
            self.stopped, self.interruption = True, (error, call)
            self._on_news()

    async def _run(self, job: Job) -> None:
        if not routes.takes(self._settings.branch, job.ids[0]):
            job.outbox = Outbox(job.work, self._identify)
            job.outbox.add_encoded(job.ids[0], job.items[0])
        else:
            try:
                outputs = await (self._rows(job) if self._settings.per_row else self._task(job))
            except GaveUpError as error:
                if len(job.ids) > 1:  # Find out whose fault it was.
                    self.start(job.singles())
                    return
                self._fail(job, error.fault)
                return
            else:
                job.counters.add(outputs.counters)
                job.outbox, job.dropped = outputs.outbox, outputs.dropped
                job.counters.tasks_in += len(job.ids)
        self._end(job)

    def _end(self, job: Job) -> None:
        job.calls_left = 0
        self.ended.append(job)
        if self.stopped or self._slots.has_room:
            self._on_news()

    def _fail(self, job: Job, fault: ErrorInfo) -> None:
        unopened = None if fault.traceback else ABSENT  # Without an exception, it may be what killed workers.
        job.failure, task = with_input(fault, unopened, job.items[0], keep=self._keep_failed)
        job.counters.rows_in += rows_in(task) if fault.task_id else 0
        self.stopped |= self._settings.on_error == "raise"
        job.counters.tasks_in += 1
        self._end(job)

    async def _task(self, job: Job) -> _Outputs:
        call = self._call_async if self._settings.is_async else self._call_plain
        slot = await self._slot(job, NO_ROW)
        outputs: _Outputs = await self._attempts(job, NO_ROW, slot, functools.partial(call, job))
        return outputs

    async def _rows(self, job: Job) -> _Outputs:
        stage, settings = self._stage, self._settings
        assert isinstance(stage, RowCalls)

        def split() -> tuple[Any, int, Sequence[Any]]:
            task = decode(job.items[0])
            return task, rows_in(task), stage.split_rows(task)

        def join() -> _Outputs:
            outputs = _Outputs(job, self._identify)
            outputs.add(job.ids[0], stage.join_rows(task, rows, found))
            outputs.end(job.ids[0], count)
            return outputs

        async def call(position: int, slot: int) -> None:
            row = rows[position]
            try:
                found[position] = await self._attempts(
                    job, position, slot, lambda: stage.call_row(row), lambda: stage.cached_outputs(row)
                )
            except GaveUpError as error:
                try:
                    skipped.add(position, error.fault)
                except GaveUpError as fatal:
                    if not self.stopped:
                        self._fail(job, fatal.fault)
            job.calls_left = (job.calls_left or 1) - 1

        task, count, rows = await self._attempts(job, NO_ROW, await self._slot(job, NO_ROW), None, split)
        found: list[list[Any] | None] = [None] * len(rows)
        skipped = SkippedRows(stage, settings, task, keep=self._keep_failed)
        job.calls_left, self.mean_rows = len(rows), _mean(self.mean_rows, max(1, len(rows)))
        if len(rows) < settings.concurrency:
            self._on_news()
        calls: set[asyncio.Task[None]] = set()
        for position in range(len(rows)):
            calls.add(started := self._spawn(call(position, await self._slot(job, position))))
            started.add_done_callback(calls.discard)
        if calls:
            await asyncio.wait(calls)
        job.counters.failed_parts += skipped.in_order()
        joined: _Outputs = await self._attempts(job, NO_ROW, await self._slot(job, NO_ROW), None, join)
        return joined

    async def _slot(self, job: Job, row: int) -> int:
        state = job.state(row)
        slot = await self._slots.take(state.most_in_flight if state else None)
        if self.stopped:
            raise HaltedError
        return slot

    async def _attempts(
        self,
        job: Job,
        row: int,
        slot: int,
        call: Callable[[], Any] | None,
        recall: Callable[[], Any] | None = None,
    ) -> Any:
        """Try until there is an answer, or raise `GaveUpError`. The slot is released at the end.

        `recall` comes first, runs on the loop and needs no permit. Unless it gives None, no call is made.
        """
        settings = self._settings
        try:
            attempts = Attempts(settings, job.ids[0], job.state(row), once=len(job.ids) > 1)
            while True:
                active.call = current = _NamedCall(job.ids, settings)
                noted = InFlight(job.work.id, job.first, len(job.ids), row, attempts.spent)
                try:
                    self._journal.begin_call(slot, noted)
                    if inspect.isawaitable(answer := recall() if recall else None):
                        answer = await answer
                    if answer is None and call:
                        answer = await self._limited(call, slot, noted)
                except (KeyboardInterrupt, SystemExit, HaltedError) as error:
                    self._interrupt(error, noted)
                    raise HaltedError from None
                except BaseException as error:
                    if self.stopped:
                        raise HaltedError from None
                    if isinstance(error, WrongLengthError):  # Single calls would hide this fault.
                        raise HaltedError(error_info(settings.name, error, job.ids[0])) from None
                    wait_s = attempts.failed(error)
                else:
                    add_reports(job.counters, current, job.ids[0])
                    return answer
                finally:
                    self._journal.end_call(slot)
                job.counters.retries += 1
                await asyncio.sleep(wait_s)
        except HaltedError as error:
            self._interrupt(error, None)  # Before the slot is free for another call.
            raise
        finally:
            self.calls_ended += call is not None
            self._slots.release(slot)

    async def _limited(self, call: Callable[[], Any], slot: int, noted: InFlight) -> Any:
        """One call of the stage's own code, under `rate_limit` and `timeout_s`."""
        settings = self._settings
        if self.gate:
            self._journal.end_call(slot)
            await self.gate.wait()
        if self.stopped:
            raise HaltedError
        limit, started = settings.timeout_s if settings.cancels_calls else None, self._count_call(1)
        self._journal.begin_call(slot, noted, started)
        try:
            if not settings.is_async:
                return await self._threads.run(call, limit)
            if limit is None:
                return await call()
            try:
                async with asyncio.timeout(limit) as scope:
                    return await call()
            except TimeoutError:
                if scope.expired():
                    raise CallTimeoutError from None
                raise
        except CallTimeoutError:
            raise TimeoutError(f"it ran past timeout_s={limit:g}") from None
        finally:
            self.mean_s = _mean(self.mean_s, self._count_call(-1) - started)

    def _count_call(self, change: int) -> float:
        (count, since, total), now = self._busy, time.monotonic()
        self._busy = count + change, now, total + count * (now - since)
        return now

    def _call_plain(self, job: Job) -> _Outputs:
        tasks, outputs = job.tasks(), _Outputs(job, self._identify)
        rows, count = list(map(rows_in, tasks)), len(tasks)
        stage = self._stage
        slots = (
            checked_slots(stage.process_batch(tasks), count) if self._batched else [stage.process(tasks[0])]
        )
        for task_id, size, slot in zip(job.ids, rows, slots, strict=True):
            self._open(outputs, task_id, slot)
            outputs.end(task_id, size)
        return outputs

    async def _call_async(self, job: Job) -> _Outputs:
        tasks, outputs = job.tasks(), _Outputs(job, self._identify)
        rows, count = list(map(rows_in, tasks)), len(tasks)
        made: Any = self._stage.process_batch(tasks) if self._batched else self._stage.process(tasks[0])
        if inspect.iscoroutine(made):
            made = await made
        if self._batched and inspect.isasyncgen(made):
            made = [slot async for slot in made]
        slots = checked_slots(made, count) if self._batched else [made]
        for task_id, size, slot in zip(job.ids, rows, slots, strict=True):
            if inspect.isasyncgen(slot):
                async with contextlib.aclosing(slot):
                    n = 0
                    async for task in slot:
                        self._add(outputs, (*task_id, n), task)
                        n += 1
            else:
                self._open(outputs, task_id, slot)
            outputs.end(task_id, size)
        return outputs

    def _open(self, outputs: _Outputs, task_id: TaskId, slot: Any) -> None:
        if type(slot) is GeneratorType:
            for n, task in enumerate(slot):
                self._add(outputs, (*task_id, n), task)
        else:
            outputs.add(task_id or (0,), slot)

    def _add(self, outputs: _Outputs, task_id: TaskId, task: Any) -> None:
        if self.stopped:  # A generator may never end.
            raise HaltedError
        outputs.add(task_id, task)


def _mean(earlier: float, sample: float) -> float:
    return _MEMORY * earlier + (1 - _MEMORY) * sample if earlier else sample
