"""The loop that runs one phase: it feeds the engine, and accounts for what comes back."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Generator, Iterator, Sequence

import attrs

from curator_exec._authoring.context import TaskId
from curator_exec._driver.failures import FailurePolicy
from curator_exec._driver.feeder import Feeder
from curator_exec._driver.inputs import InputReader
from curator_exec._driver.interrupts import interruptible
from curator_exec._driver.ledger import Ledger
from curator_exec._driver.sources import SourceTracker
from curator_exec._driver.stats import StatsCollector
from curator_exec._model.errors import CuratorError, StageError
from curator_exec._planning.engine import (
    Drained,
    Engine,
    Handover,
    Notice,
    PhaseEvent,
    PhasePlan,
    Processed,
    QueueingPhaseRun,
    StepLoad,
)
from curator_exec._worker.bundle import Bundle
from curator_exec._worker.codec import Encoded
from curator_exec._worker.dropped import WRITER
from curator_exec._worker.events import WorkerEvent

Outputs = tuple[Sequence[TaskId], Sequence[Encoded]]
_POLL_S = 0.05
_INPUT_POLL_S = 0.005
_STALL_S = 1.0  # After this long without an input, batches that are not full wait no longer.
_REPORT_S = 0.25


class AbandonedError(CuratorError):
    """Ends a run at once: its workers are killed, without waiting for their calls."""


@attrs.frozen(kw_only=True)
class RunContext:
    """What the phases of one run share. `watch` is called before each poll, and may raise."""

    engine: Engine
    stats: StatsCollector
    policy: FailurePolicy
    watch: Callable[[], None]


class Phase:
    """Runs the steps between two barriers. It assumes only that events come at least once, in any order."""

    def __init__(
        self,
        context: RunContext,
        plan: PhasePlan,
        reader: InputReader,
        sources: SourceTracker,
    ) -> None:
        self._context, self._plan = context, plan
        self._reader, self._sources, self._stats = reader, sources, context.stats
        self._ledger = Ledger(len(plan.steps), sources.finish if sources.recorded else None)
        self._early: list[Processed | Bundle] = []
        self._unhandled: Iterator[PhaseEvent] = iter(())
        self._fed_at = time.monotonic()

    def run(self) -> Generator[Outputs, None, None]:
        """Yields the last step's outputs. They count as delivered once the generator is resumed."""
        engine, grace_s = self._context.engine, self._plan.grace_s
        run = engine.start_phase(self._plan)
        self._run = run if isinstance(run, QueueingPhaseRun) else Feeder(run, self._plan, engine.cluster)
        try:
            yield from self._loop()
        except BaseException as error:
            with contextlib.suppress(CuratorError):  # The first error is the one to report.
                self._sources.save()
            with contextlib.suppress(Exception):  # A second Ctrl-C cuts this short.
                self._wind_up(self._run, 0 if isinstance(error, AbandonedError) else grace_s)
            raise
        else:
            with interruptible():
                self._wind_up(self._run, grace_s)
        finally:
            self._report()

    def _loop(self) -> Iterator[Outputs]:
        next_report = 0.0
        while not (self._reader.exhausted and self._ledger.settled):
            with interruptible():
                wait_s = self._feed(self._run)
                self._context.watch()
                self._unhandled = iter(self._run.poll(wait_s))
            for event in self._unhandled:
                yield from self._handle(event)
            self._sources.save()
            if time.monotonic() >= next_report:
                self._report()
                next_report = time.monotonic() + _REPORT_S

    def _feed(self, run: QueueingPhaseRun) -> float:
        """Submit some inputs, if there is room. Returns how long the next poll may wait."""
        reader = self._reader
        if reader.exhausted or not (wanted := run.wanted()):
            self._fed_at = time.monotonic()
            return _POLL_S
        if bundle := reader.draw(wanted):
            self._ledger.open(0, bundle.ids)
            run.submit(bundle)
            self._fed_at = time.monotonic()
        elif reader.paused and time.monotonic() - self._fed_at > _STALL_S:
            run.flush()
        if reader.exhausted:
            run.end_input()
        return _INPUT_POLL_S if reader.paused and not bundle else 0

    def _handle(self, event: PhaseEvent) -> Iterator[Outputs]:
        if isinstance(event, Drained):
            self._ledger.check_settled()
        elif not isinstance(event, Processed | Bundle):
            self._note(event)
        else:
            self._early.append(event)
            while due := next(filter(self._is_due, reversed(self._early)), None):
                self._early.remove(due)
                if isinstance(due, Processed):
                    self._account(due)
                else:
                    self._sources.save()
                    yield due.ids, due.payload.load().items
                    self._ledger.move(due.step, due.ids, ())

    def _is_due(self, event: Processed | Bundle) -> bool:
        return self._ledger.holds(event.position if isinstance(event, Processed) else event.step, event.ids)

    def _note(self, event: PhaseEvent) -> None:
        match event:
            case WorkerEvent():
                self._context.policy.worker_changed(event)
            case Handover(run=QueueingPhaseRun() as run):
                self._run = run
            case Notice():
                self._stats.notice(event)
            case StepLoad():
                self._stats.load(event)

    def _account(self, event: Processed) -> None:
        account, sources, ledger = event.account, self._sources, self._ledger
        sources.meet_all(account.sources)
        sources.count(account.source_counts)
        for stage, counters in account.counters.items():
            if stage != WRITER:
                self._stats.count(stage, counters)
            for task_id, name in counters.claims:
                sources.claim(stage, task_id, name)
        errors = [error for fault in account.failures if (error := self._context.policy.task_failed(fault))]
        for fault in account.failures:
            sources.fail(fault.task_id or ())
        for stage, counters in account.counters.items():
            for part in counters.failed_parts:
                errors += filter(None, [self._context.policy.part_failed(stage, part)])
                sources.fail(part.task_id)
        ledger.move(event.position, event.ids, event.produced)
        for worker_event in account.events:
            self._note(worker_event)
        if errors:
            raise errors[0]

    def _wind_up(self, run: QueueingPhaseRun, grace_s: float) -> None:
        """Stop the workers. Raises the first error of a teardown, once all that they said has been noted."""
        errors = []
        for event in (*self._unhandled, *run.close(grace_s)):
            try:
                self._note(event)
            except StageError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        if late := self._stats.unfinished_teardown():
            raise StageError(late, None, f"teardown took more than grace_s={grace_s:g}")

    def _report(self) -> None:
        is_fed = not self._reader.exhausted
        for position, step in enumerate(self._plan.steps):
            live, following = self._ledger.count(position), None if position else self._reader.following
            left = (None if following is None else live + following) if is_fed else live
            is_fed = is_fed or live > 0
            self._stats.progress(step.index, left=left, finished=not is_fed)
        self._stats.publish(self._context.engine.observe)
