"""The workers of one phase: starts and stops them, and knows which can take work."""

from __future__ import annotations

import copy
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, Protocol

import attrs

from curator_exec._model.cluster import Node
from curator_exec._model.settings import Fixed, PerNode, Resources
from curator_exec._planning.bundle_size import MOST_IN_FLIGHT, Sample
from curator_exec._planning.engine import PhaseEvent, PhasePlan
from curator_exec._planning.plan import StepPlan
from curator_exec._spec.spec import StepSpec
from curator_exec._worker.events import WorkerContext, WorkerEvent
from curator_exec._worker.step_runner import StepRunner

Emit = Callable[[PhaseEvent], None]
State = Literal["asked", "starting", "ready", "draining", "stopping"]
_NEARBY = 64  # How many free workers are searched for one beside the data.
_CLAIM_S = 30.0
_LINGER_S = 1.5  # How long an engine may still count the resources of a worker that has ended.


@attrs.frozen(kw_only=True, eq=False)
class WorkerSlot:
    """The place that the scheduler has chosen for one worker.

    Attributes:
        resources: What the worker reserves, with `gpu_memory_gb` turned into a share of this node's GPUs.
        runner: What is to run in the worker's process.
    """

    id: str
    step: StepSpec
    plan: StepPlan
    node: Node
    resources: Resources
    runner: StepRunner

    def context(
        self, folder: str = "", devices: Mapping[str, tuple[str, ...]] | None = None
    ) -> WorkerContext:
        """What the runner is started with. It also makes the events that a backend reports itself."""
        return WorkerContext(
            step=self.step.index,
            worker_id=self.id,
            node_id=self.node.id,
            folder=folder,
            devices=devices or {},
        )


class _Starter(Protocol):
    def start(self, slot: WorkerSlot) -> None: ...
    def stop(self, slot: WorkerSlot) -> None: ...


@attrs.define(eq=False)
class WorkerHandle:
    """One worker.

    Attributes:
        since: When it entered its state, or last got or answered a bundle.
        bundles: The origins of the bundles that it holds, oldest first.
        tasks, credit: How many tasks it holds and, for a concurrent step, how many it has asked to hold.
        unfinished: What it has spent and given since a task last ended there.
    """

    slot: WorkerSlot
    pool: WorkerPool
    asked_at: float
    since: float
    state: State = "asked"
    bundles: list[int] = attrs.field(factory=list)
    tasks: int = 0
    credit: int = 0
    unfinished: Sample = Sample()

    @property
    def leaving(self) -> bool:
        """Whether it gets no more bundles."""
        return self.state in ("draining", "stopping")


class WorkerPool:
    """The workers of one step."""

    def __init__(self, step: StepSpec) -> None:
        self.step = step
        self.workers: dict[str, WorkerHandle] = {}
        self.states: Counter[str] = Counter()
        self.startup_s = 0.0
        """How long the latest worker took to become ready."""
        self.busy_s = 0.0
        self.opened = not step.settings.sizing
        """A sized pool gets no work until it is whole, so that its first workers do not take it all."""
        self._is_fixed = isinstance(step.settings.sizing, Fixed | PerNode)
        self._by_load: list[dict[str, WorkerHandle]] = [{} for _ in range(MOST_IN_FLIGHT + 1)]

    @property
    def size(self) -> int:
        """The workers that are ready or on their way."""
        return self.states["ready"] + self.coming

    @property
    def coming(self) -> int:
        """The workers that are on their way."""
        return self.states["asked"] + self.states["starting"]

    def staying(self) -> list[WorkerHandle]:
        """The workers that `size` counts."""
        return [worker for worker in self.workers.values() if not worker.leaving]

    def idle(self) -> int:
        """How many ready workers have no work."""
        return len(self._by_load[0])

    def pick(self, depth: int, node_id: str | None) -> WorkerHandle | None:
        """The least loaded ready worker that holds fewer than `depth` bundles, on `node_id` if one is there."""
        for free in self._by_load[:depth]:
            if free:
                # An elastic pool favours the worker that worked last, so that a surplus one stays idle and leaves.
                order = iter(free.values()) if self._is_fixed else reversed(free.values())
                first = next(order)
                nearby = itertools.chain([first], itertools.islice(order, _NEARBY if node_id else 0))
                return next((worker for worker in nearby if worker.slot.node.id == node_id), first)
        return None

    def reindex(self, worker: WorkerHandle) -> None:
        """Call after a worker's state or bundles have changed. A concurrent one counts as holding one while it has room."""
        for bucket in self._by_load:
            bucket.pop(worker.slot.id, None)
        load = len(worker.bundles)
        if load and self.step.settings.concurrent:
            load = 1 if worker.credit - worker.tasks >= self.step.batch_size else MOST_IN_FLIGHT
        if worker.state == "ready" and worker.slot.id in self.workers:
            self._by_load[load][worker.slot.id] = worker


class WorkerManager:
    """The pools of one phase. `changed` is set whenever a worker comes or goes.

    Args:
        numbers: Gives each worker of the run a number of its own.
    """

    def __init__(self, phase: PhasePlan, engine: _Starter, emit: Emit, numbers: Iterator[int]) -> None:
        self.pools = [WorkerPool(step) for step in phase.steps]
        self.workers: dict[str, WorkerHandle] = {}
        self.changed = True
        self._claim_s = _CLAIM_S
        self._phase, self._engine, self._emit, self._numbers = phase, engine, emit, numbers
        self._ended: deque[tuple[float, WorkerSlot]] = deque()

    def start_worker(self, pool: WorkerPool, node: Node) -> None:
        """Ask the engine for one more worker."""
        step, position, now = pool.step, self.pools.index(pool), time.monotonic()
        slot = WorkerSlot(
            id=f"{step.index}-{next(self._numbers)}",
            step=step,
            plan=self._phase.plans[position],
            node=node,
            resources=node.resolve(step.settings.resources) or step.settings.resources,
            runner=copy.copy(self._phase.runners[position]),
        )
        self._engine.start(slot)
        self.workers[slot.id] = pool.workers[slot.id] = WorkerHandle(slot, pool, now, now)
        pool.states["asked"] += 1
        self._emit(slot.context().event("starting"))

    def drain(self, worker: WorkerHandle, *, at_once: bool = False) -> None:
        """Stop a worker once it has answered its bundles."""
        if worker.state == "asked" and time.monotonic() - worker.since >= self._claim_s:
            self._claim_s *= 2  # The node may only be slow, and then its next worker needs longer.
        if worker.bundles and not at_once and worker.state != "stopping":
            self._move(worker, "draining")
        elif worker.state != "stopping":
            self._move(worker, "stopping")
            self._engine.stop(worker.slot)

    def answered(self, worker: WorkerHandle) -> None:
        """Call after a worker's result has been taken in."""
        worker.pool.reindex(worker)
        if worker.state != "stopping":
            worker.since = time.monotonic()
            if worker.leaving and not worker.bundles:
                self.drain(worker)

    def handle(self, event: WorkerEvent) -> None:
        """Follow a worker's life, and pass the event on to the driver."""
        if (worker := self.workers.get(event.worker_id)) is None:
            return
        if event.kind == "starting" and worker.state == "asked":
            self._move(worker, "starting")
        elif event.kind == "ready" and worker.state in ("asked", "starting"):
            worker.pool.startup_s = time.monotonic() - worker.asked_at
            self._move(worker, "ready")
        elif event.kind == "failed":
            self.drain(worker)
        elif event.kind in ("ended", "died"):
            del self.workers[event.worker_id], worker.pool.workers[event.worker_id]
            worker.pool.states[worker.state] -= 1
            worker.pool.reindex(worker)
            self._ended.append((time.monotonic(), worker.slot))
            self.changed = True
        if worker.leaving and event.crash and event.crash.hook != "teardown":
            event = attrs.evolve(event, crash=None)  # Its set-up does not count as failed.
        self._emit(event)

    def holding(self) -> list[WorkerSlot]:
        """The slots that hold resources. One that is long without a process may have lost them to another job."""
        now = time.monotonic()
        return [w.slot for w in self.workers.values() if w.state != "asked" or now - w.since < self._claim_s]

    def just_ended(self) -> Iterator[WorkerSlot]:
        """The slots that have just ended. An engine may still count their resources as taken."""
        while self._ended and time.monotonic() - self._ended[0][0] > _LINGER_S:
            self._ended.popleft()
        return (slot for _, slot in self._ended)

    def _move(self, worker: WorkerHandle, state: State) -> None:
        worker.pool.states[worker.state] -= 1
        worker.pool.states[state] += 1
        worker.state, worker.since, self.changed = state, time.monotonic(), True
        worker.pool.reindex(worker)
