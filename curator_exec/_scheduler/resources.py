"""Keeps each step's workers in line with its sizing, its load and the nodes that there are."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import attrs

from curator_exec._model.cluster import Cluster
from curator_exec._model.settings import Autoscale, Fixed, PerNode, Resources
from curator_exec._planning.engine import Notice
from curator_exec._planning.fit import ceiling_of, floor_of
from curator_exec._planning.needs import Amounts, amounts_of, need_on
from curator_exec._planning.placement import Request, place
from curator_exec._scheduler.autoscaler import StepAutoscaler, StepSnapshot, first_guess
from curator_exec._scheduler.layout import Layout, surplus, vacancies
from curator_exec._scheduler.recomputation import Recomputer
from curator_exec._scheduler.steps import PhaseState
from curator_exec._scheduler.watchdog import CapacityWatchdog
from curator_exec._scheduler.workers import Emit, WorkerManager
from curator_exec._spec.spec import StepSpec


class _Nodes(Protocol):
    def cluster(self) -> Cluster: ...
    def request_nodes(self, lacking: Mapping[StepSpec, int]) -> Collection[StepSpec]: ...


class ResourceManager:
    """Decides the workers of one phase on a cluster."""

    def __init__(
        self,
        engine: _Nodes,
        workers: WorkerManager,
        state: PhaseState,
        recomputer: Recomputer,
        emit: Emit,
        startup_timeout_s: float,
    ) -> None:
        self._engine, self._workers, self._state = engine, workers, state
        self._recomputer, self._emit = recomputer, emit
        self._autoscalers = [
            StepAutoscaler.start(pool.step.settings, time.monotonic()) for pool in workers.pools
        ]
        self._watchdog = CapacityWatchdog(lambda text: emit(Notice(text, kept=False)), startup_timeout_s)
        self._others: dict[str, Amounts] = {}
        self._lacking: dict[StepSpec, int] = {}
        self.cluster = Cluster(nodes=())
        self.survey()

    def release(self) -> None:
        """Withdraw the request for nodes."""
        self._ask_for_nodes({}, {}, stuck=False)

    def survey(self) -> None:
        """Take a fresh snapshot of the nodes, and of what other jobs hold on them."""
        before, self.cluster = {node.id for node in self.cluster.nodes}, self._engine.cluster()
        alive = {node.id for node in self.cluster.nodes}
        held: dict[str, Counter[str]] = {node.key: Counter() for node in self.cluster.nodes}
        released: dict[str, Counter[str]] = {node.key: Counter() for node in self.cluster.nodes}
        slots = self._workers.holding()
        for totals, listed in ((held, slots), (released, self._workers.just_ended())):
            for slot in listed:
                totals.get(slot.node.key, Counter()).update(amounts_of(slot.resources))
        self._others = {
            node.key: Counter(amounts_of(Resources(cpus=0, custom=node.in_use)))
            - held[node.key]
            - released[node.key]
            for node in self.cluster.nodes
        }
        if before - alive:
            used = {slot.node.id for slot in (*slots, *self._workers.just_ended())}
            if lost := (before - alive) & (used if self.cluster.can_grow else before):  # Idle ones may leave.
                self._emit(
                    Notice(f"lost the node {', '.join(sorted(i[:12] for i in lost))}; going on without it")
                )
            self._recomputer.keep_only(alive)
            self._workers.changed = True

    def adjust(self, steps: Sequence[int]) -> None:
        """Start and stop workers. Only `steps` get any."""
        now = time.monotonic()
        snapshots = [self._state.snapshot(position, now) for position in range(len(self._state.steps))]
        weights = self._weights(snapshots)
        requests = {
            position: self._request(position, snapshots[position], weights[position]) for position in steps
        }
        layout = self._place(requests) or self._in_turns(requests, strict=True)
        if layout is None and any(
            self._state.steps[p].consumed or self._state.steps[p].running for p in steps
        ):
            relaxed = {
                p: attrs.evolve(request, floor=min(1, request.floor)) for p, request in requests.items()
            }
            layout = self._place(relaxed) or self._in_turns(relaxed, strict=False)
        stuck = layout is None
        if layout is None:
            # Holding a part keeps new nodes from leaving again. Elsewhere it could deadlock with another job.
            partial = {
                p: attrs.evolve(request, floor=0, want=request.floor) for p, request in requests.items()
            }
            layout = (self.cluster.can_grow and self._place(partial)) or {}
        self._apply(layout, now)
        short = {p: r.floor - layout.get(p, Counter()).total() for p, r in requests.items()}
        for position, step in enumerate(self._state.steps):
            pool, target = step.pool, layout.get(position, Counter()).total()
            step.awaits_turn = position in requests and not target and not stuck
            step.missing_workers = max(0, short.get(position, 0))
            pool.opened |= not floor_of(pool.step) or (not stuck and 0 < target <= pool.states["ready"])
            if target and not stuck and step.missing_workers and pool.step.settings.sizing:
                self._emit(
                    Notice(f"stage {pool.step.name!r} goes on with fewer workers until there is room again")
                )
        blocked = [
            self._workers.pools[p].step
            for p, r in requests.items()
            if short[p] > 0 and (stuck or self._lacks_node(r))
        ]
        hopeless = self._ask_for_nodes(requests, layout, stuck)
        specs = [pool.step for pool in self._workers.pools]
        waiting = self._watchdog.update(now, blocked, specs, self.cluster, self._others, hopeless)
        for step in self._state.steps:
            step.waiting = waiting if step.pool.step in blocked else None
        self._watchdog.check_placed(now, self._workers.workers.values())

    def _apply(self, layout: Layout, now: float) -> None:
        manager = self._workers
        for worker in surplus(manager.pools, layout):
            manager.drain(worker)
        to_start, unfilled = vacancies(manager.pools, layout, self.cluster.nodes, self._others)
        for pool, node in to_start:
            manager.start_worker(pool, node)
        settled = all(worker.state in ("starting", "ready") for worker in manager.workers.values())
        self._watchdog.check_filled(now, [p.step for p in unfilled if settled and not (p.opened and p.size)])

    def _lacks_node(self, request: Request) -> bool:
        """Whether the step's turn cannot come before a new node does, although earlier steps may be at work."""
        return self.cluster.can_grow and all(need_on(request.settings, n) is None for n in self.cluster.nodes)

    def _request(self, position: int, snapshot: StepSnapshot, weight: float) -> Request:
        state = self._state.steps[position]
        step, nodes = state.pool.step, self.cluster.nodes
        floor = want = floor_of(step)
        sizing = step.settings.sizing
        if not isinstance(sizing, Fixed | PerNode):
            if isinstance(sizing, Autoscale) and state.pool.opened:
                floor = sizing.minimum
            floor = max(floor, bool(state.backlog))
            unbounded = self.cluster.can_grow and not (isinstance(sizing, Autoscale) and sizing.maximum)
            most = math.inf if unbounded and step.settings.resources.cpus else ceiling_of(step, nodes)
            autoscaler = self._autoscalers[position]
            guess = first_guess(step.settings, nodes) if autoscaler.is_guessing(snapshot) else 1
            target, self._autoscalers[position] = autoscaler.target(snapshot, guess)
            state.expected_workers = self._autoscalers[position].expected
            want = max(floor, int(min(target, most)))
        held = Counter(worker.slot.node.key for worker in state.pool.staying())
        return Request(settings=step.settings, floor=floor, want=want, weight=weight, held=held)

    def _weights(self, snapshots: Sequence[StepSnapshot]) -> Sequence[float]:
        """Each step's share of the work, counted per task that enters the phase."""
        times = [snapshot.seconds_per_task or None for snapshot in snapshots]
        known = [seconds for seconds in times if seconds is not None]
        typical = sum(known) / len(known) if known else 1
        weights, tasks = [], 1.0
        for state, seconds in zip(self._state.steps, times, strict=True):
            weights.append(tasks * max(typical if seconds is None else seconds, 1e-6))
            tasks *= max(state.sizer.outputs_per_task, 1e-3)
        return weights

    def _place(self, requests: dict[int, Request]) -> Layout | None:
        layout = place(list(requests.values()), self.cluster.nodes, self._others)
        return None if layout is None else dict(zip(requests, layout, strict=True))

    def _in_turns(self, requests: dict[int, Request], *, strict: bool) -> Layout | None:
        """Room for the steps that can work now. With `strict`, sized steps keep their workers throughout."""
        if not requests:
            return {}
        state = self._state
        chosen = {p: request for p, request in requests.items() if strict and request.settings.sizing}
        layout = self._place(chosen)

        def can_work(position: int) -> bool:
            return bool(state.steps[position].running or state.can_send(position))

        def keeps_its_turn(position: int) -> bool:
            """A step that has workers keeps them while it works, or is about to be fed and can pass tasks on."""
            fed = can_work(position - 1) and position - 1 in chosen if position else state.wants_input
            return bool(state.steps[position].pool.size) and (
                can_work(position) or (fed and not state.is_held_back(position))
            )

        rest = [position for position in requests if position not in chosen]
        waiting = [position for position in reversed(rest) if can_work(position)]
        for position in itertools.chain(filter(keeps_its_turn, rest), waiting):
            if layout is None or position in chosen:
                continue
            if wider := self._place({**chosen, position: requests[position]}):
                chosen[position], layout = requests[position], wider
        return layout if not waiting or any(map(can_work, chosen)) or chosen.keys() & rest else None

    def _ask_for_nodes(
        self, requests: dict[int, Request], layout: Layout, stuck: bool
    ) -> Collection[StepSpec]:
        if not self.cluster.can_grow and not self._lacking:
            return ()
        self._lacking = {}
        for position, request in requests.items():
            placed = layout.get(position, Counter()).total()
            # Until a step is at work, its wish is a guess from the cluster's size, and would grow with it.
            at_work = not stuck and self._workers.pools[position].states["ready"]
            grows = at_work and request.want > placed and self._gains_from_a_node(request, requests)
            if (lacking := (request.want if grows else request.floor) - placed) > 0:
                self._lacking[self._workers.pools[position].step] = lacking
        return self._engine.request_nodes(self._lacking)

    def _gains_from_a_node(self, request: Request, requests: dict[int, Request]) -> bool:
        """False if per-node steps would fill one more node of any known kind, leaving this step no room."""
        per_node = [
            Request(settings=other.settings, floor=0, want=0)
            for other in requests.values()
            if isinstance(other.settings.sizing, PerNode) and other.settings.sizing.count >= 1
        ]
        if not per_node:
            return True
        one = Request(settings=request.settings, floor=0, want=1)
        nodes = (node for node in self.cluster.at_most if need_on(request.settings, node) is not None)
        return any((layout := place([*per_node, one], [node])) and layout[-1] for node in nodes)
