"""Feeds an engine that only moves bundles: sizes them, bounds those under way, and accepts each one once."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import attrs

from curator_exec._driver.attempts import Assembly
from curator_exec._model.cluster import Cluster
from curator_exec._model.errors import BackendError
from curator_exec._planning.bundle_size import MOST_TASKS, BundleSizer, Sample
from curator_exec._planning.engine import (
    Handover,
    Lost,
    Notice,
    PhaseEvent,
    PhasePlan,
    PhaseRun,
    Processed,
    QueueingPhaseRun,
    StepLoad,
)
from curator_exec._scheduler.watchdog import CapacityWatchdog
from curator_exec._worker.bundle import MOST_BYTES, Account, Bundle
from curator_exec._worker.ids import describe_ids
from curator_exec._worker.queues import Slice, StepQueue, bundle_of

_MOST_FEEDS = 20
_FIRST_ROUNDS = 8
_MANY = 1000  # With more tasks than this for each worker, they are taken to be tiny.
_BEHIND_OTHERS_S = 1.0
_REPORT_S = 0.25


@attrs.define
class _Submission:
    """Some tasks, and what has come back for each time that they were fed, by origin."""

    bundle: Bundle
    feeds: dict[int, Assembly] = attrs.field(factory=dict)


class Feeder(QueueingPhaseRun):
    """Stands between the driver and a `PhaseRun`. It queues inputs, and the tasks that steps hand back."""

    def __init__(self, run: PhaseRun, phase: PhasePlan, cluster: Callable[[], Cluster]) -> None:
        self._run, self._steps, self._latency_s, self._cluster = run, phase.steps, run.latency_s, cluster
        self._queues = [StepQueue() for _ in phase.steps]
        self._sizers = [BundleSizer(step.batch_size, run.latency_s) for step in phase.steps]
        self._credits = {step.index: step.first_credit for step in phase.steps if step.settings.concurrent}
        self._notices: list[Notice] = []
        self._watchdog = CapacityWatchdog(
            lambda text: self._notices.append(Notice(text, kept=False)), phase.startup_timeout_s
        )
        self._origins = itertools.count()
        self._submissions: dict[int, _Submission] = {}  # By each of their origins.
        self._under_way = [0] * len(phase.steps)  # Submissions, by the position at which they entered.
        self._taken = [0] * len(phase.steps)  # Tasks that have left each queue.
        self._following: int | None = None
        self._input_ended = self._input_stalled = False
        self._queued_at = self._reported_at = 0.0

    def wanted(self) -> int:
        return max(0, self._size(0) - self._queues[0].tasks) if self._has_room() else 0

    def submit(self, bundle: Bundle) -> None:
        self._following, self._input_stalled = bundle.following, False
        if not self._queues[0].tasks:
            self._queued_at = time.monotonic()
        self._queues[0].add(Slice.whole(bundle))

    def flush(self) -> None:
        self._input_stalled = True

    def end_input(self) -> None:
        self._input_ended = True

    def poll(self, timeout_s: float) -> Sequence[PhaseEvent]:
        self._send()
        events: list[PhaseEvent] = []
        for event in self._run.poll(0 if self.wanted() and not timeout_s else timeout_s):
            if isinstance(event, Bundle):
                events += self._receive(event)
            elif isinstance(event, Lost):
                self._feed_again(event.origin)
            elif isinstance(event, Handover):
                self._hand_over(event.run)
                return [*events, event]
            else:
                events.append(event)
        if time.monotonic() - self._reported_at > _REPORT_S:
            self._reported_at = time.monotonic()
            events += self._report()
        return events

    def close(self, grace_s: float) -> Sequence[PhaseEvent]:
        return self._run.close(grace_s)

    def _report(self) -> Iterator[PhaseEvent]:
        """Where each step stands. Raises if the engine has waited too long for nodes."""
        blocked = self._run.awaiting_nodes
        cluster = self._cluster() if blocked else Cluster(nodes=())
        waiting = self._watchdog.update(time.monotonic(), blocked, self._steps, cluster, {}, ())
        while self._notices:
            yield self._notices.pop(0)
        for step, queue in zip(self._steps, self._queues, strict=True):
            pending = self._run.pending_workers.get(step.index, 0)
            yield StepLoad(
                step=step.index,
                queued=queue.tasks,
                pending=pending,
                waiting=waiting if step in blocked else None,
            )

    def _hand_over(self, run: PhaseRun) -> None:
        assert isinstance(run, QueueingPhaseRun)
        for bundle in dict.fromkeys(submission.bundle for submission in self._submissions.values()):
            run.submit(bundle)
        for position, queue in enumerate(self._queues):
            while queue.tasks:
                run.submit(self._take(position))
        if self._input_ended:
            run.end_input()

    def _size(self, position: int) -> int:
        """A few bundles must be enough to keep all the calls of a concurrent step's worker going."""
        size, batch = self._run.most_tasks or self._size_by_time(position), self._sizers[position].batch
        for step in self._steps[position:]:
            wanted = 2 * self._credits.get(step.index, 0) / self._run.CONCURRENT_BUNDLES
            size = max(size, math.ceil(wanted / batch) * batch)
            if any(stage.settings.fan_out for stage in step.stages):
                break
        return size

    def _size_by_time(self, position: int) -> int:
        """Until a step is measured it gets single calls, unless so many tasks wait that a wrong guess idles nobody."""
        sizer = self._sizers[position]
        if sizer.seconds_per_task is not None:
            return sizer.size
        tasks = (
            self._taken[position] + self._queues[position].tasks + (0 if position else self._following or 0)
        )
        share = math.ceil(tasks / max(self._run.window, 1))
        guess = min(share if share > _MANY else share // _FIRST_ROUNDS, MOST_TASKS)
        return max(sizer.size, guess - guess % sizer.batch)

    def _take(self, position: int) -> Bundle:
        queue = self._queues[position]
        slices = queue.take(self._size(position), MOST_BYTES, self._sizers[position].batch)
        self._taken[position] += sum(map(len, slices))
        return bundle_of(
            slices, position, following=None if self._following is None else self._following + queue.tasks
        )

    def _has_room(self) -> bool:
        return sum(self._under_way) < self._run.window

    def _is_fed(self, position: int) -> bool:
        """Whether tasks that are in the phase already may yet reach the queue at `position`."""
        return any(self._under_way[:position]) or any(queue.tasks for queue in self._queues[:position])

    def _send(self) -> None:
        for position in reversed(range(len(self._steps))):
            while self._queues[position].tasks and self._has_room() and self._is_due(position):
                self._under_way[position] += 1
                self._feed(_Submission(self._take(position)))

    def _is_due(self, position: int) -> bool:
        """A short batch waits while more tasks may come. A small bundle of inputs waits a moment for more."""
        queue, sizer = self._queues[position], self._sizers[position]
        no_more = self._input_ended or self._input_stalled
        if queue.tasks < sizer.batch:
            return no_more and not self._is_fed(position)
        if position or no_more or queue.tasks >= self._size(0) or queue.nbytes >= MOST_BYTES // 16:
            return True
        # Small bundles that overlap would look like a backlog to the engine's autoscaler.
        wait_s = _BEHIND_OTHERS_S if any(self._under_way) else self._latency_s if self._following else 0
        return time.monotonic() - self._queued_at >= wait_s

    def _feed(self, submission: _Submission) -> None:
        origin = next(self._origins)
        submission.feeds[origin], self._submissions[origin] = Assembly(), submission
        self._run.submit(attrs.evolve(submission.bundle, origin=origin))

    def _feed_again(self, origin: int) -> None:
        """Whichever feed is whole first counts, so feeding one time too many costs only the work."""
        submission = self._submissions.get(origin)
        if submission is None or origin != max(submission.feeds):
            return
        if len(submission.feeds) >= _MOST_FEEDS:
            raise BackendError(
                f"the engine keeps losing part of what comes of {describe_ids(submission.bundle.ids)}"
            )
        self._feed(submission)

    def _receive(self, piece: Bundle) -> Iterator[PhaseEvent]:
        if (submission := self._submissions.get(piece.origin)) is None:
            return
        assembly = submission.feeds[piece.origin]
        if (pieces := assembly.add(piece)) is None:
            if assembly.mixed:
                self._feed_again(piece.origin)
            return
        for origin in submission.feeds:
            del self._submissions[origin]
            self._run.settle(origin)
        sent, account = submission.bundle, Account()
        self._under_way[sent.step] -= 1
        for each in pieces:
            account.add(each.account)
        self._measure(sent.step, account)
        pieces = [each for each in pieces if each.ids]
        yield Processed(sent.step, sent.ids, [(each.step, each.ids) for each in pieces], account)
        for each in pieces:
            if each.step == len(self._steps):
                yield each
            elif each.returning:
                self._queues[each.step].add(Slice.whole(each))
            else:
                raise BackendError(
                    f"the engine took {describe_ids(each.ids)} past the stage {self._steps[each.step].name!r}"
                )

    def _measure(self, position: int, account: Account) -> None:
        """A bundle must suit the slowest step that it passes, and the one with the largest outputs."""
        tasks: Counter[int] = Counter()
        seconds: dict[int, float] = {}
        sizes: Counter[int] = Counter()
        for event in account.events:
            tasks[event.step] += event.tasks
            seconds[event.step] = seconds.get(event.step, 0) + event.seconds
            sizes[event.step] += event.output_bytes
            if event.credit:
                self._credits[event.step] = event.credit
        if consumed := tasks[self._steps[position].index]:
            sample = Sample(consumed, max(seconds.values()), consumed, max(sizes.values()))
            self._sizers[position] = self._sizers[position].after(sample, self._run.window // 2)
