"""The usual case in one tight loop: each stage returns one task or None, and none is tried twice.

At the first call that does anything else, the loop hands that task to `Calls`, which does the rest of the bundle.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from types import GeneratorType
from typing import Any

from curator_exec._authoring.context import Call, TaskId, active
from curator_exec._authoring.function import FunctionStage
from curator_exec._model import routes
from curator_exec._worker.attempts import add_reports
from curator_exec._worker.callers import HaltedError, run_now
from curator_exec._worker.calls import Calls, Step
from curator_exec._worker.codec import AS_THEY_ARE, NUMBER_BYTES, Encoded, decode, encode, size_of
from curator_exec._worker.faults import ABSENT, rows_in, rows_out
from curator_exec._worker.forks import exit_if_forked
from curator_exec._worker.ids import Ids, numbered
from curator_exec._worker.journal import Journal
from curator_exec._worker.log_capture import LogCapture
from curator_exec._worker.messages import StageCounters
from curator_exec._worker.outbox import PART_BYTES, Outbox
from curator_exec._worker.stored_counts import packed


class _NumberedCall(Call):
    """Builds the task's id only if a stage asks for it."""

    __slots__ = ("number", "prefix")

    def __init__(self, prefix: TaskId) -> None:
        self.prefix, self.number, self.branch, self.reports, self.dropped = prefix, 0, (), [], None

    @property
    def ids(self) -> tuple[TaskId, ...]:  # type: ignore[override]
        return ((*self.prefix, self.number),)


def is_plain(step: Step) -> bool:
    """Whether each call takes one task and is made once, with nothing to record for it."""
    return not (
        step.keep_failed
        or step.dropped_writer
        or any(stage._batches() for stage in step.stages)
        or any(s.retries or s.timeout_s or s.max_calls or s.per_row or s.concurrent for s in step.settings)
    )


def run_plain_calls(
    step: Step,
    calls: Calls,
    outbox: Outbox,
    ids: Ids,
    items: Sequence[Encoded],
    *,
    journal: Journal,
    logs: LogCapture,
    deadline: float,
) -> int:
    """Take tasks through the step until the deadline or an unusual call. Returns how many were begun."""
    clock, discards, caller = time.monotonic, outbox.discards, step.caller
    stages = [
        (k, stage.function if type(stage) is FunctionStage else stage.process, settings.name)
        for k, (stage, settings) in enumerate(zip(step.stages, step.settings, strict=True))
    ]
    source = routes.source_of(ids.prefix) if step.counts_by_source else None
    # Where each task is a source, the loop ends at the first whose counts are not the usual ones.
    are_sources, has_reported = step.counts_by_source and source is None, False
    counted = [StageCounters() if are_sources else outbox.count(each.name, source) for each in step.settings]
    last, call = len(stages) - 1, _NumberedCall(ids.prefix)
    reports, cursor = call.reports, journal.write_numbered(ids.prefix, ids.numbers[0])
    # Only what departs from "one row in, one row out" is counted in the loop. `surplus[k]` is what enters stage k.
    busy, drops, surplus = [0.0] * len(stages), [0] * len(stages), [0] * (len(stages) + 1)
    numbers: list[int] = []
    outputs: list[Encoded] = []
    done, k, nbytes, before, unusual = 0, 0, 0, clock(), None
    task: Any
    slot: Any
    active.call = call
    try:
        for number, item in zip(ids.numbers, items, strict=False):
            cursor[0] = call.number = number
            try:
                if type(item) in AS_THEY_ARE:
                    task, rows = item, 1
                else:
                    cursor[1], task, k, rows = 0, ABSENT, 0, 1
                    task = decode(item)
                    rows = rows_in(task)
                    surplus[0] += rows - 1
                for k, process, name in stages:
                    cursor[1] = k
                    logs.stage = name
                    slot = process(task)
                    is_simple = type(slot) in AS_THEY_ARE
                    if not is_simple and type(slot) is GeneratorType:
                        unusual = functools.partial(_returned, slot, reports)
                        break
                    made_rows = 1 if is_simple or slot is None else rows_out(slot)
                    if k == last and slot is not None:
                        if type(slot) is int and not discards:
                            outputs.append(slot)
                            nbytes += NUMBER_BYTES
                        elif not discards:
                            outputs.append(encode(slot))
                            nbytes += size_of(outputs[-1])
                        numbers.append(number)
                    now = clock()
                    busy[k] += now - before
                    before = now
                    if reports:
                        has_reported = True
                        add_reports(counted[k], call, call.ids[0])
                    if slot is None:
                        drops[k] += 1
                        outbox.dropped.append(call.ids[0])
                        break
                    task, rows = slot, made_rows
                    if not is_simple:
                        surplus[k + 1] += rows - 1
            except (HaltedError, KeyboardInterrupt):
                raise
            except BaseException as error:
                unusual = functools.partial(_raise, error)
                exit_if_forked(error)
            if unusual:
                break
            done += 1
            if before > deadline or nbytes >= PART_BYTES or caller.stopped:
                break
            if are_sources and (has_reported or any(drops) or any(surplus)):
                break
    finally:
        active.call = None
    arrived = done + bool(unusual)
    for position, counters in enumerate(counted):
        if unusual and position == k:  # `advance` counts this call.
            arrived -= 1
            counters.rows_in -= rows - 1
            counters.busy_s += clock() - before
        counters.busy_s += busy[position]
        counters.tasks_in += arrived
        counters.rows_in += arrived + surplus[position]
        counters.dropped += drops[position]
        arrived -= drops[position]
        counters.tasks_out += arrived
        counters.rows_out += arrived + surplus[position + 1]
    if are_sources:
        names = [each.name for each in step.settings]
        _count_by_source(outbox, dict(zip(names, counted, strict=True)), ids[: done + bool(unusual)])
    if numbers:
        outbox.add_bundle(numbered(ids.prefix, numbers), outputs, nbytes)
    if unusual:
        run_now(calls.advance(outbox, k, call.ids[0], task, None if k else item, unusual))
    else:
        journal.write(0, None)
    return done + bool(unusual)


def _returned(slot: Any, reports: list[Any]) -> Any:
    """Stands in for a call that has been made, with what it reported."""
    assert active.call is not None
    active.call.reports += reports
    return slot


def _count_by_source(outbox: Outbox, counted: dict[str, StageCounters], ids: Sequence[TaskId]) -> None:
    """Share the counts out. Each task but the last was one row that passed every stage and reported nothing."""
    *usual, last = map(routes.source_of, ids)
    each = {
        name: StageCounters(1, 1, 1, 1, busy_s=total.busy_s / len(ids)) for name, total in counted.items()
    }
    data = packed(each)
    outbox.account.source_counts += ((source, data) for source in usual if source is not None)
    for name, total in counted.items():
        outbox.account.count(name).add(each[name].times(len(usual)))
        total.add(each[name].times(-len(usual)))
        outbox.count(name, last).add(total)


def _raise(error: BaseException) -> Any:
    raise error
