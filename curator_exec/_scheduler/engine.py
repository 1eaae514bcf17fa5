"""The engine that the core schedules, and the loop that acts on the scheduler's decisions."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import time
from collections.abc import Collection, Iterator, Mapping, Sequence

import attrs

from curator_exec._model.errors import BackendError, StageError
from curator_exec._planning.bundle_size import BundleSizer
from curator_exec._planning.engine import (
    Drained,
    Engine,
    PhaseEvent,
    PhasePlan,
    PhaseRun,
    QueueingPhaseRun,
    StepLoad,
)
from curator_exec._scheduler.dispatcher import Dispatcher
from curator_exec._scheduler.resources import ResourceManager
from curator_exec._scheduler.steps import PhaseState
from curator_exec._scheduler.workers import WorkerManager, WorkerSlot
from curator_exec._spec.spec import StepSpec
from curator_exec._worker.bundle import Bundle, Result
from curator_exec._worker.events import WorkerEvent
from curator_exec._worker.outbox import PART_BYTES
from curator_exec._worker.queues import Slice, bundle_of

_POLL_S = 0.05
_TICK_S = 0.25
_SURVEY_S = 1.0
_PLANNING_SHARE = 0.1  # On a large cluster, planning is spaced out to take no more of the driver's time.
_FREE_PLANNING_S = 0.002


class ScheduledEngine(Engine):
    """An engine that only runs workers. The core sizes the pools, places the workers and queues the tasks.

    The scheduler calls it from one thread, and only `poll` may wait. Its plans are `PoolPlan`s, or others whose
    `applied_to` gives the worker counts and resources.
    """

    latency_s: float = 0.0
    """What it costs to move one bundle. The scheduler sizes bundles to hide that."""

    @abc.abstractmethod
    def start(self, slot: WorkerSlot) -> None:
        """Start a process on the slot's node, and in it the slot's runner. Report "starting" once it has its room."""

    @abc.abstractmethod
    def send(self, slot: WorkerSlot, message: object) -> None:
        """Pass a message to the runner's `submit`. If the worker has ended meanwhile, do nothing."""

    @abc.abstractmethod
    def stop(self, slot: WorkerSlot) -> None:
        """Call the runner's `stop`. If it has not been started yet, report "ended" for it."""

    @abc.abstractmethod
    def poll(self, timeout_s: float) -> Sequence[Result | WorkerEvent]:
        """What the runners have emitted, each message once and in its order. Waits up to `timeout_s` for the first.

        End a worker's process when it has "ended". For one that dies, give `WorkerContext.post_mortem`.
        """

    def request_nodes(self, lacking: Mapping[StepSpec, int]) -> Collection[StepSpec]:
        """Ask for nodes for these many workers, in place of the last request. Returns the steps that can get none."""
        return ()

    def start_phase(self, phase: PhasePlan) -> PhaseRun:
        return _ScheduledPhase(self, phase)

    @functools.cached_property
    def _worker_numbers(self) -> Iterator[int]:
        return itertools.count()


class _ScheduledPhase(QueueingPhaseRun):
    def __init__(self, engine: ScheduledEngine, phase: PhasePlan) -> None:
        self._engine, self._phase = engine, phase
        self._events: list[PhaseEvent] = []
        emit = self._events.append
        self._workers = WorkerManager(phase, engine, emit, engine._worker_numbers)
        self._state = state = PhaseState(self._workers.pools, engine.latency_s)
        self._dispatcher = Dispatcher(engine.send, self._workers, state, emit)
        recomputer = self._dispatcher.recomputer
        self._resources = ResourceManager(
            engine, self._workers, state, recomputer, emit, phase.startup_timeout_s
        )
        self._next_tick = self._next_plan = 0.0
        self._next_survey = time.monotonic() + _SURVEY_S
        self._planned: list[int] = []
        self._unhandled: Iterator[Result | WorkerEvent] = iter(())

    def wanted(self) -> int:
        first = self._state.steps[0]
        if first.full or self._state.outputs.tasks:
            return 0
        return max(first.capacity - first.queue.tasks, first.sizer.size)

    def submit(self, bundle: Bundle) -> None:
        state = self._state
        if bundle.unlike_earlier:
            state.steps[0].sizer = BundleSizer(state.steps[0].sizer.batch, self._engine.latency_s)
        state.following, state.input_stalled = bundle.following, False
        state.steps[bundle.step].queue.add(Slice.whole(bundle, (bundle,)))

    def flush(self) -> None:
        self._state.input_stalled = True

    def end_input(self) -> None:
        self._state.input_ended = True

    def poll(self, timeout_s: float) -> Sequence[PhaseEvent]:
        state = self._state
        if not state.outputs.tasks:  # A consumer that is slow to take outputs holds the whole phase back.
            self._act()
            events = self._engine.poll(0 if self._events else timeout_s)
            self._handle(events)
            if not any(map(_may_end_the_run, events)):
                self._act()
            if time.monotonic() >= self._next_tick:
                self._tick()
        self._deliver()
        if state.is_finished(len(state.steps) - 1) and not state.outputs.tasks:
            self._events.append(Drained())
        return self._take_events()

    def close(self, grace_s: float) -> Sequence[PhaseEvent]:
        manager = self._workers
        for worker in list(manager.workers.values()):
            manager.drain(worker, at_once=True)
        deadline = max((worker.since for worker in manager.workers.values()), default=0) + grace_s
        events = list(self._unhandled)
        while manager.workers and time.monotonic() < deadline:
            for event in events:
                if isinstance(event, WorkerEvent):
                    manager.handle(event)
            events = list(self._engine.poll(_POLL_S)) if manager.workers else []
        with contextlib.suppress(BackendError):
            self._resources.release()
        return self._take_events()

    def _take_events(self) -> list[PhaseEvent]:
        events = self._events[:]
        self._events.clear()
        return events

    def _act(self) -> None:
        state, started = self._state, time.monotonic()
        begun = [step.backlog or step.consumed for step in state.steps]
        # All steps start together, to overlap their set-up. A resumed run first sees whether any work is left.
        count = len(begun) if any(begun[1:]) or not self._phase.resumed else 1
        active = [p for p in range(count) if not state.is_finished(p)] if any(begun) else []
        unserved = (
            any(s.queue.tasks and not s.pool.size for s in state.steps) and not self._dispatcher.is_busy
        )
        if (self._workers.changed or unserved or active != self._planned) and started >= self._next_plan:
            self._resources.adjust(active)
            self._workers.changed, self._planned = False, active
            self._next_plan = started + (time.monotonic() - started - _FREE_PLANNING_S) / _PLANNING_SHARE
        self._dispatcher.dispatch()

    def _handle(self, events: Sequence[Result | WorkerEvent]) -> None:
        self._unhandled = iter(events)
        for event in self._unhandled:
            if isinstance(event, Result):
                self._dispatcher.answered(event)
            else:
                self._workers.handle(self._dispatcher.heard(event))
            if event.inputs_lost if isinstance(event, Result) else event.kind == "died" and not event.crash:
                self._resources.survey()

    def _deliver(self) -> None:
        """Hand outputs over, fetching only a few at a time."""
        outputs, position, nbytes = self._state.outputs, len(self._state.steps), 0
        while outputs.tasks and nbytes < PART_BYTES:
            bundle = bundle_of([piece := outputs.pop()], position)
            try:
                self._events.append(attrs.evolve(bundle, payload=bundle.payload.load()))
                nbytes += bundle.nbytes
            except LookupError:
                self._dispatcher.recomputer.start(position, [piece])

    def _tick(self) -> None:
        now, grace_s = time.monotonic(), self._phase.grace_s
        if now >= self._next_survey:
            self._resources.survey()
            self._next_survey = now + max(_SURVEY_S, (time.monotonic() - now) / _PLANNING_SHARE)
        self._workers.changed = True
        for worker in self._workers.workers.values():
            if worker.state == "stopping" and now - worker.since > grace_s:
                raise StageError(worker.pool.step.name, None, f"teardown took more than grace_s={grace_s:g}")
        self._events += (
            StepLoad(
                step=step.pool.step.index,
                queued=step.queue.tasks,
                pending=step.pool.coming + step.missing_workers,
                waiting=step.waiting,
                held_back=self._state.is_held_back(position),
            )
            for position, step in enumerate(self._state.steps)
        )
        self._next_tick = time.monotonic() + _TICK_S


def _may_end_the_run(event: Result | WorkerEvent) -> bool:
    """Whether the driver should see this before any more work or workers are started."""
    return bool(event.account.failures if isinstance(event, Result) else event.fault)
