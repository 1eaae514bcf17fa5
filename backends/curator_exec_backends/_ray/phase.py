"""One phase under an engine's own scheduler.

The engine starts, places and replaces workers, and moves bundles between them. This side bounds what is under way,
relays what the hub hears, asks for nodes, and starts the engine again when the nodes or the best pool sizes have changed.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import ray

from curator_exec import BackendError
from curator_exec.backend import (
    Bundle,
    Cluster,
    Handover,
    Lost,
    Notice,
    PhasePlan,
    PhaseRun,
    Plan,
    WorkerEvent,
)
from curator_exec_backends._ray.actor_pool import ActorPoolEngine
from curator_exec_backends._ray.execution import Execution, Failed, Launch, SourceExecution, SourceOutputs
from curator_exec_backends._ray.host import Hosted
from curator_exec_backends._ray.hub import Registration
from curator_exec_backends._ray.native import Fallback, Refusal
from curator_exec_backends._ray.planner import PhasePlanner
from curator_exec_backends._ray.registry import WorkerRegistry
from curator_exec_backends._ray.running import Inbox, RunningExecution
from curator_exec_backends._ray.step_worker import WorkerSpec

_SURVEY_S = 1.0
_SURVEY_SHARE = 0.05  # On a large cluster, surveys are spaced out to take no more of the driver's time.
_MEASURE_S = 2.0
_LONG_S = 20.0  # So long a bundle is not queued behind another: a worker elsewhere may be free first.
_QUICK_SOURCE_S = (
    0.5  # The other steps wait this long for a source, to start only the workers that it gives work.
)
_CROWDED_S = 2.0  # If the source is this long behind the other steps' workers, they may have taken its room.
_MOST_FAILURES = 2  # Of the engine itself, with nothing finished in between.
_WORTH_A_NODE_S = 10.0  # With less work left than this, no node is asked for.
_IDLE_S = 10.0  # After this long without work, unsized steps let their nodes go.


def _is_crowded_out(source: WorkerRegistry, others: WorkerRegistry) -> bool:
    return not source.live and bool(others.live) and others.quiet_s > _CROWDED_S


class NativePhase(PhaseRun):
    """Starts no worker until the first bundle comes. A source stage runs apart from the engine's steps."""

    def __init__(
        self,
        engine: ActorPoolEngine,
        phase: PhasePlan,
        planner: PhasePlanner,
        start_on_pool: Callable[[], PhaseRun],
    ) -> None:
        self._engine, self._phase, self._planner, self._start_on_pool = engine, phase, planner, start_on_pool
        self._scheduler, self._steps, self._first = planner.scheduler, planner.steps, planner.first
        self._source: RunningExecution | None = None
        self._running: RunningExecution | None = None
        self._inbox = Inbox()
        self._events: list[Any] = []
        self._for_source: list[Bundle] = []
        self._waiting: list[Bundle | ray.ObjectRef[Bundle]] = []
        self._unsettled: set[int] = set()
        self._left: int | None = None  # Tasks that are yet to come for the engine's first step, if known.
        self._entered = 0  # And those that have come since the last launch.
        self._draining = self._restarted = self._has_crowded_source = False
        self._failures = 0
        self._next_survey = self._settled_at = 0.0
        self.latency_s, self.most_tasks = self._scheduler.latency_s, self._scheduler.most_tasks(planner.plans)
        self.window = self._window()

    def submit(self, bundle: Bundle) -> None:
        self._unsettled.add(bundle.origin)
        if bundle.step == self._first:
            self._entered += len(bundle.ids)
            if bundle.following is not None:
                self._left = bundle.following
            elif self._left is not None:
                self._left = max(0, self._left - len(bundle.ids))
        (self._for_source if bundle.step < self._first else self._waiting).append(bundle)

    def settle(self, origin: int) -> None:
        self._unsettled.discard(origin)
        self._failures, self._settled_at = 0, time.monotonic()

    def poll(self, timeout_s: float) -> Sequence[Any]:
        self._advance()
        for sender, event in self._inbox.events(0 if self._events else timeout_s):
            if sender in (self._running, self._source):
                self._handle(sender, event)
        if (running := self._source or self._running) and (began := time.monotonic()) >= self._next_survey:
            self._survey(running)
            self._next_survey = began + max(_SURVEY_S, (time.monotonic() - began) / _SURVEY_SHARE)
        self.window = self._window()
        events, self._events = self._events, []
        return events

    def close(self, grace_s: float) -> Sequence[Any]:
        try:
            self._stop_source(grace_s)
        finally:
            self._stop_engine(grace_s)
        with contextlib.suppress(BackendError):
            self._engine.request_nodes({})
        events, self._events = self._events, []
        return events

    def _window(self) -> int:
        """Enough for each worker to have its next bundle at hand, and for those that are between steps."""
        if self._draining:
            return 0
        if not (running := self._running):
            return sum(plan.most_workers for plan in self._planner.plans[self._first :])
        registry, window = running.registry, 0
        are_short = 0 < registry.longest_s < _LONG_S
        pools = zip(running.execution.least_workers, running.execution.most_workers, strict=True)
        for (least, most), at_once in zip(pools, registry.bundles_at_once.values(), strict=True):
            # A pool grows only when its workers have a queue.
            queued = max(at_once * (least < most), self._scheduler.spare_bundles * are_short)
            window += most * (at_once + queued) + 2 * are_short
        return window

    def _advance(self) -> None:
        """Have the right steps running, and give them what waits."""
        if self._draining and not self._unsettled:
            self._restart()
        if self._for_source and (self._running or self._source):  # It must run again, and needs the room.
            self._restart()
        if not (self._running or self._source):
            if (self._for_source or self._waiting) and self._has_plan():
                self._start()
        elif self._source and not self._running and self._may_overlap(self._source):
            self._launch_engine()
        elif (
            self._source and self._running and _is_crowded_out(self._source.registry, self._running.registry)
        ):
            self._has_crowded_source = True
            self._stop_engine(self._phase.grace_s)
        if self._waiting and self._running and self._running.takes_work():
            for bundle in self._waiting:
                self._running.execution.submit(bundle)
            self._waiting.clear()

    def _has_plan(self) -> bool:
        """Plan for the nodes as they are. If they have no room, wait for more, or else hand over to the actor pool."""
        if self.awaiting_nodes and time.monotonic() < self._next_survey:
            return False
        self._engine.await_release()
        cluster = self._engine.cluster()
        refusal = self._planner.update(cluster.nodes)
        may_come = refusal == Refusal(Fallback.NO_ROOM) and cluster.can_grow
        lacking = self._planner.lacking_to_start(cluster.nodes) if may_come else {}
        is_hopeless = self._engine.request_nodes(lacking)
        self.awaiting_nodes = [] if is_hopeless else list(lacking)
        self.pending_workers = {step.index: count for step, count in lacking.items()}
        self._next_survey = time.monotonic() + _SURVEY_S / 4
        if refusal and not self.awaiting_nodes:
            self._hand_over(refusal)
        return refusal is None

    def _start(self) -> None:
        if self._for_source:
            self._source = self._launch(range(1), SourceExecution)
            self._source.execution.submit(self._for_source.pop())
            self._for_source.clear()  # They are feeds of the same call.
            self._scheduler.load()
        else:
            self._launch_engine()

    def _may_overlap(self, source: RunningExecution) -> bool:
        """Whether to start the other steps beside the source, as it is slow or is sure to have work for them all.

        A resumed run may have no work for them.
        """
        if not self._scheduler.waits_for_room or self._phase.resumed:
            return False
        if source.registry.live:
            return source.registry.quiet_s > _QUICK_SOURCE_S
        is_first_start = not (self._has_crowded_source or self._restarted or source.registry.nodes)
        return is_first_start and self._fills_pools

    @functools.cached_property
    def _fills_pools(self) -> bool:
        """A reader's listing stage can tell how many tasks it will yield at least."""
        pools = zip(self._steps[1:], self._planner.plans[1:], strict=True)
        needed = max(plan.most_workers * step.batch_size for step, plan in pools)
        yields_at_least = getattr(self._steps[0].stages[-1].stage, "_yields_at_least", None)
        return bool(yields_at_least and yields_at_least(needed))

    def _launch_engine(self) -> None:
        self._running = self._launch(range(self._first, len(self._steps)), self._scheduler.launch)

    def _launch(self, positions: range, start: Callable[[Launch], Execution]) -> RunningExecution:
        planner, steps = self._planner, [self._steps[position] for position in positions]

        def describe(hub: Hosted, emit: Callable[[object], None]) -> Launch:
            return Launch(
                name=planner.spec.name,
                steps=steps,
                plans=[planner.plans[position] for position in positions],
                workers=[self._worker_spec(position, hub) for position in positions],
                nodes=planner.nodes,
                inputs=None if self._restarted or self._left is None else self._left + self._entered,
                emit=emit,
            )

        return RunningExecution(steps, describe, start, self._inbox)

    def _worker_spec(self, position: int, hub: Hosted) -> WorkerSpec:
        plan = self._planner.plans[position]
        in_child = plan.child_process or bool(plan.max_calls)  # The engine would not replace a spent worker.
        runner = self._phase.runners[position].following(attrs.evolve(plan, child_process=in_child))
        return WorkerSpec(runner=ray.put(runner), hub=hub, takes_turns=bool(plan.takes_turns))

    def _handle(self, running: RunningExecution, event: object) -> None:
        match event:
            case Bundle():
                running.registry.measure(event)
                self._events.append(event)
            case SourceOutputs():
                self._stop_source(self._phase.grace_s)
                if self._running:  # Some of its workers had to wait for the source's room.
                    self._running.registry.touch()
                self._events += event.returning
                self._waiting += event.onward
                self._entered = event.tasks - sum(len(bundle.ids) for bundle in event.returning)
                self._left = event.tasks - self._entered
            case Failed():
                self._failures += 1
                self._restart()
                if self._failures > _MOST_FAILURES:
                    self._hand_over(Refusal(Fallback.KEEPS_FAILING, event.error))
            case WorkerEvent(kind="died") if running is self._source:
                self._note(running, event)
                self._stop_engine(self._phase.grace_s)  # Its workers may have taken the source's room.
            case _:
                self._note(running, event)

    def _note(self, running: RunningExecution, event: object) -> None:
        if isinstance(event, Registration):
            running.registry.joined(event)
            self._engine.note_use(event.context.node_id)
            event = event.context.event("starting")
        if isinstance(event, WorkerEvent):
            running.registry.changed(event)
        if isinstance(event, WorkerEvent | Lost):
            self._events.append(event)

    def _survey(self, running: RunningExecution) -> None:
        cluster, registry = self._engine.cluster(), running.registry
        self.pending_workers = {step: registry.pending(step) for step in registry.busy_s}
        gone = ({node.id for node in self._planner.nodes} | registry.nodes) - {
            node.id for node in cluster.nodes
        }
        if lost := gone & registry.nodes if cluster.can_grow else gone:  # An idle node may leave.
            self._events.append(
                Notice(f"lost the node {', '.join(sorted(i[:12] for i in lost))}; going on without it")
            )
            for each in filter(None, (self._source, self._running)):
                each.hub.send("give_up", lost)
        if gone & registry.nodes or (gone and registry.is_short):
            self._restart()
        elif registry.is_stalled:
            self._restart()
            self._hand_over(Refusal(Fallback.STALLED))
        elif running is self._running and registry.is_open() and not registry.is_short and not self._draining:
            self._follow_load(registry, cluster)

    def _follow_load(self, registry: WorkerRegistry, cluster: Cluster) -> None:
        """Ask for more nodes or let them go, and drain the engine if other pool sizes would pay."""
        now, busy_s = time.monotonic(), list(registry.busy_s.values())
        if (worked_s := now - registry.opened_at) < _MEASURE_S or not all(busy_s):
            return
        nodes = registry.without_ours(cluster.nodes)
        left_s = worked_s if self._left is None else worked_s * self._left / max(self._entered, 1)
        restart_s = registry.startup_s + registry.longest_s
        self._draining = self._planner.wants_other_sizes(nodes, busy_s, left_s=left_s, restart_s=restart_s)
        if cluster.can_grow:
            has_backlog = len(self._unsettled) * 2 >= self.window and left_s > _WORTH_A_NODE_S
            saturated = registry.saturated() if has_backlog else ()
            self._engine.request_nodes(self._planner.lacking_to_grow(nodes, registry.counts(), saturated))
            is_idle = not self._unsettled and now - self._settled_at > _IDLE_S
            self._draining |= is_idle and not any(step.settings.sizing for step in self._steps)

    def _restart(self) -> None:
        """Stop the workers, and have the driver submit again all that was under way. The next bundle starts others."""
        self._stop_source(self._phase.grace_s)
        self._stop_engine(self._phase.grace_s)
        self._events += map(Lost, sorted(self._unsettled))
        self._waiting.clear()
        self._for_source.clear()
        self._draining, self._restarted, self._entered = False, True, 0

    def _hand_over(self, refusal: Refusal) -> None:
        self._for_source.clear()
        self._waiting.clear()
        cannot = f"{self._scheduler.name} cannot go on with the phase that starts at {self._steps[0].name!r}"
        self._events.append(Notice(f"scheduled by {Plan.CORE_SCHEDULER}: {cannot}, because {refusal}"))
        self._events.append(Handover(self._start_on_pool()))

    def _stop_source(self, grace_s: float) -> None:
        source, self._source = self._source, None
        if source:
            source.stop(grace_s, self._note, abort=True)

    def _stop_engine(self, grace_s: float) -> None:
        running, self._running = self._running, None
        if running:
            running.stop(grace_s, self._note, abort=bool(self._unsettled))
