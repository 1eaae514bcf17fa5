"""Takes tasks through a step's stages: batches, rows, ids, failures and counts."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Sequence, Set
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

import attrs

from curator_exec._authoring.composite import Fork
from curator_exec._authoring.context import DroppedRows, TaskId, active
from curator_exec._authoring.stage import ProcessingStage
from curator_exec._model import routes
from curator_exec._model.settings import Settings
from curator_exec._model.shard import Shard
from curator_exec._util.row_calls import RowCalls
from curator_exec._worker.attempts import Attempts, GaveUpError, WrongLengthError
from curator_exec._worker.bundle import Bundle
from curator_exec._worker.callers import Caller, HaltedError
from curator_exec._worker.codec import Encoded, decode, encode
from curator_exec._worker.dropped import WRITER, DropTracer, rows_of_failed, write_drops
from curator_exec._worker.faults import (
    ABSENT,
    SkippedRows,
    error_info,
    rows_in,
    rows_out,
    snapshot,
    with_input,
)
from curator_exec._worker.messages import StageCounters, numbered_key
from curator_exec._worker.outbox import Outbox
from curator_exec._worker.pausing import PausedCalls, can_pause


@attrs.define(kw_only=True)
class Step:
    """A step's stages in a worker, once they are set up.

    Attributes:
        finished: For a source stage in a run with a checkpoint: the keys of the sources to skip.
        shard: If given, a source stage passes on only the sources of this share.
        identify: Gives a source its identity in the checkpoint.
        counts_by_source: Whether the run's checkpoint needs each source's counts.
        dropped_writer: The stage that takes all dropped rows, if the run keeps them.
        rows_left: For each task whose rows are being called: how many have yet to end.
        usual_rows: How many rows the latest such task had.
    """

    stages: Sequence[ProcessingStage[Any, Any]]
    settings: Sequence[Settings]
    caller: Caller
    keep_failed: bool
    finished: Set[str] | None
    shard: Shard | None
    identify: Callable[[Any], str]
    counts_by_source: bool = False
    dropped_writer: ProcessingStage[Any, Any] | None = None
    rows_left: dict[TaskId, int] = attrs.field(factory=dict)
    usual_rows: int = 0
    paused_calls: PausedCalls = attrs.field(factory=PausedCalls)


class Calls:
    """The calls on one bundle's tasks. Each task goes through all the stages before the next one starts."""

    def __init__(self, step: Step, bundle: Bundle, attempts: Attempts) -> None:
        self._step, self._bundle, self._attempts = step, bundle, attempts
        self._stages, self._settings, self._caller = step.stages, step.settings, step.caller
        self._batched = [stage._batches() for stage in step.stages]
        self.has_branches = any(type(s) is Fork for s in step.stages) or any(s.branch for s in step.settings)

    def next_stage(self, k: int, task_id: TaskId) -> int | None:
        """The first stage, from `k` on, that is called on this task."""
        if not self.has_branches:
            return k if k < len(self._stages) else None
        later = enumerate(self._settings[k:], k)
        return next((at for at, settings in later if routes.takes(settings.branch, task_id)), None)

    async def run(self, outbox: Outbox, ids: Sequence[TaskId], items: Sequence[Encoded]) -> None:
        """Take one task, or one batch, through the step. A batch that fails is called again task by task."""
        if len(ids) > 1:
            with contextlib.suppress(GaveUpError):
                await self._call(outbox, 0, ids, lambda: list(map(decode, items)))
                return
        first = functools.partial(self.advance, outbox, self.next_stage(0, ids[0]) or 0)
        if len(ids) == 1:
            await first(ids[0], ABSENT, items[0])
        else:
            singles = zip(ids, items, strict=True)
            await self._caller.each(
                functools.partial(first, task_id, ABSENT, item) for task_id, item in singles
            )

    async def advance(
        self,
        outbox: Outbox,
        k: int,
        task_id: TaskId,
        task: Any,
        item: Encoded | None = None,
        made: Callable[[], Any] | None = None,
    ) -> None:
        """Take one task through the stages from `k` on. It is given as `task`, or else encoded as `item`.

        Args:
            made: The first call has been made already. This returns or raises what that did.
        """
        settings = self._settings[k]
        if item is None and (settings.retries or self._step.keep_failed):
            item = snapshot(task)
        is_used = task is ABSENT

        def fresh() -> list[Any]:
            nonlocal is_used
            if is_used and item is not None:
                return [decode(item)]
            is_used = True
            return [None if task is routes.NO_INPUT else task]

        try:
            if settings.per_row:
                await self._call_rows(outbox, k, task_id, fresh, can_repeat=item is not None)
            else:
                await self._call(outbox, k, [task_id], fresh, made, can_repeat=item is not None)
        except GaveUpError as error:
            # After a verdict the task stays unopened, since opening it may be what killed its workers.
            known = None if task is ABSENT and error.fault.traceback else task
            fault, task = with_input(error.fault, known, item, keep=self._step.keep_failed)
            counters = self._counters(outbox, k, task_id)
            counters.tasks_in += 1
            counters.rows_in += rows_in(task) if task_id else 0
            outbox.account.failures.append(fault)
            if settings.on_error == "raise":
                outbox.must_stop = True
                self._caller.stopped |= self._caller.overlaps
            elif self._step.dropped_writer:
                self._write_drops(outbox, k, task_id, rows_of_failed(task, fault))

    async def _call(
        self,
        outbox: Outbox,
        k: int,
        ids: Sequence[TaskId],
        fresh: Callable[[], list[Any]],
        made: Callable[[], Any] | None = None,
        *,
        can_repeat: bool = True,
    ) -> None:
        stage, settings = self._stages[k], self._settings[k]

        async def body() -> Outbox:
            nonlocal made
            tasks, earlier, made = fresh(), made, None
            rows, tracer = list(map(rows_in, tasks)), self._tracer(tasks)
            if self._batched[k]:
                returned: Any = stage.process_batch(tasks)
            else:
                returned = earlier() if earlier else stage.process(tasks[0])
            del tasks
            if settings.is_async and type(returned) is CoroutineType:
                returned = await returned
            if self._batched[k] and type(returned) is AsyncGeneratorType:
                returned = [slot async for slot in returned]
            slots = _checked_slots(returned, len(ids)) if self._batched[k] else [returned]
            # Only a lone output is sure to count from the moment that it is encoded.
            is_sure = len(ids) == 1 and type(slots[0]) is not GeneratorType and not self._caller.overlaps
            target = outbox if is_sure else outbox.draft()
            for task_id, count, slot in zip(ids, rows, slots, strict=True):
                await self._pass_on(target, k, task_id, count, slot, tracer)
            if tracer:
                self._end_trace(target, k, ids, tracer, slots)
            return target

        filled = await self._attempts.run(
            self._counters(outbox, k, ids[0]), k, ids, body, can_repeat=can_repeat
        )
        if filled is not outbox:
            outbox.extend(filled)

    async def _call_rows(
        self, outbox: Outbox, k: int, task_id: TaskId, fresh: Callable[[], list[Any]], *, can_repeat: bool
    ) -> None:
        """The limits, the retries and the failure policy apply to each row."""
        stage, settings = self._stages[k], self._settings[k]
        assert isinstance(stage, RowCalls)
        attempt = functools.partial(self._attempts.run, self._counters(outbox, k, task_id), k, [task_id])

        async def split() -> tuple[Any, int, Sequence[Any]]:
            (task,) = fresh()
            return task, rows_in(task), stage.split_rows(task)

        async def call_row(position: int) -> None:
            async def body() -> list[Any]:
                outputs = stage.call_row(rows[position])
                return await outputs if settings.is_async else outputs  # type: ignore[no-any-return]

            try:
                found[position] = await attempt(
                    body, row=position, recall=functools.partial(stage.cached_outputs, rows[position])
                )
            except GaveUpError as error:
                self._caller.stopped |= self._caller.overlaps and settings.on_error == "raise"
                fault = skipped.add(position, error.fault)
                if fault and settings.on_error == "raise":
                    raise GaveUpError(fault) from None
                if fault:
                    raise HaltedError(fault) from None
            self._step.rows_left[task_id] -= 1

        async def join() -> None:
            _reports().extend(("failure", "", part) for part in skipped.in_order())
            tracer = self._tracer([task])
            await self._pass_on(outbox, k, task_id, count, slot := stage.join_rows(task, rows, found), tracer)
            if tracer:
                self._end_trace(outbox, k, [task_id], tracer, [slot])

        task, count, rows = await attempt(split, is_limited=False, can_repeat=can_repeat)
        found: list[list[Any] | None] = [None] * len(rows)
        skipped = SkippedRows(stage, settings, task, keep=self._step.keep_failed)
        self._step.rows_left[task_id] = self._step.usual_rows = len(rows)
        await self._caller.each(functools.partial(call_row, position) for position in range(len(rows)))
        del self._step.rows_left[task_id]
        await attempt(join, is_limited=False)

    async def _pass_on(
        self, outbox: Outbox, k: int, task_id: TaskId, rows: int, slot: Any, tracer: DropTracer | None
    ) -> None:
        """Give what stage `k` made of one task to the later stages. A generator's outputs go one at a time."""
        stage, settings = self._stages[k], self._settings[k]
        counters, paused_calls = self._counters(outbox, k, task_id), self._step.paused_calls
        is_source = routes.source_of(task_id) is None and type(stage) is not Fork
        seen: Counter[str] | None = Counter() if is_source and self._step.finished is not None else None
        shard = self._step.shard if is_source else None
        number = stage.first_marker if type(stage) is Fork else 0
        given = passed = 0

        async def give(output_id: TaskId, output: Any) -> None:
            nonlocal given, passed
            if output is None:
                return
            if tracer:
                tracer.add_output(output)
            identity = "" if seen is None else self._report_source(outbox, output_id, output)
            if shard and not shard.takes(output_id):
                given += 1
                return
            count, later = rows_out(output), self.next_stage(k + 1, output_id)
            is_new = seen is None or self._is_unfinished(identity, seen)
            if is_new and later is None:
                outbox.add(output_id, 0 if outbox.discards else encode(output))
            given, passed = given + 1, passed + is_new
            counters.tasks_out += 1
            counters.rows_out += count
            if is_new and later is not None:
                await self.advance(outbox, later, output_id, output)

        if type(slot) is GeneratorType:
            if not k and can_pause(stage, settings):
                slot = paused_calls.portion(self._bundle, task_id, slot, outbox)
            for position, output in enumerate(slot, number):
                await give((*task_id, position), output)
                if outbox.must_stop:
                    break
                if self._caller.stopped:  # A generator may never end.
                    raise HaltedError
        elif type(slot) is AsyncGeneratorType:
            async with contextlib.aclosing(slot):
                async for output in slot:
                    await give((*task_id, number), output)
                    number += 1
                    if self._caller.stopped:
                        raise HaltedError
        else:
            await give((*task_id, 0) if is_source else task_id, slot)
        if k or not paused_calls.paused_at:  # A paused task counts with its last portion.
            counters.tasks_in += 1
            counters.rows_in += rows if task_id else 0
        if not given:  # A task that has reported a failure of its own is not also a drop.
            counters.dropped += all(
                kind != "failure" or part.task_id != task_id for kind, _, part in _reports()
            )
        if not passed:
            outbox.dropped.append(task_id)

    def _counters(self, outbox: Outbox, k: int, task_id: TaskId) -> StageCounters:
        source = routes.source_of(task_id) if self._step.counts_by_source else None
        return outbox.count(self._settings[k].name, source)

    def _tracer(self, tasks: Sequence[Any]) -> DropTracer | None:
        return DropTracer(active.call, tasks) if self._step.dropped_writer and active.call else None

    def _end_trace(
        self, outbox: Outbox, k: int, ids: Sequence[TaskId], tracer: DropTracer, slots: Sequence[Any]
    ) -> None:
        is_unread = outbox.discards and self.next_stage(k + 1, ids[0]) is None
        for position, drops in tracer.drops(slots, may_return_nothing=is_unread).items():
            self._write_drops(outbox, k, ids[position], drops)

    def _write_drops(self, outbox: Outbox, k: int, task_id: TaskId, drops: Sequence[DroppedRows]) -> None:
        if (shard := self._step.shard) and shard.number and routes.source_of(task_id) is None:
            return  # Every shard runs the source stage, and the first keeps what that drops.
        if drops and (writer := self._step.dropped_writer):
            stage = self._settings[k].name
            try:
                outbox.account.count(WRITER).claims += write_drops(writer, stage, task_id, drops)
            except Exception as error:  # It is no fault of the task's, so on_error must not skip it.
                raise HaltedError(error_info(WRITER, error, task_id)) from None

    def _report_source(self, outbox: Outbox, task_id: TaskId, task: Any) -> str:
        """Tell the driver of a source, and return its identity."""
        identity, source = routes.in_branch(self._step.identify(task), task_id), routes.source_of(task_id)
        assert source is not None
        outbox.account.sources.append((source, identity))
        return identity

    def _is_unfinished(self, identity: str, seen: Counter[str]) -> bool:
        """Whether the checkpoint lacks the next source that has this identity."""
        seen[identity] += 1
        return numbered_key(identity, seen[identity] - 1) not in (self._step.finished or ())


def _reports() -> list[tuple[str, str, Any]]:
    assert active.call is not None
    return active.call.reports


def _checked_slots(returned: Any, count: int) -> list[Any]:
    slots = list(returned) if returned is not None else []
    if len(slots) != count:
        raise WrongLengthError(
            f"process_batch returned {len(slots)} slots for {count} tasks: return one for each, None to drop it"
        )
    return slots
