"""Passes messages between the driver and the workers that an engine schedules. It lives in the host actor.

It sends the stop signal, passes events on, notices deaths, and keeps each step's coordinator. No task's data travels here.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence, Set
from typing import Any

import attrs

from curator_exec.backend import Lost, Settings, StepCoordinator, WorkerContext, WorkerEvent

_HEARTBEAT_S = 0.5
_HEARTBEATS_PER_S = 200  # With many workers, each is heard from less often.
_LATE_S, _LONGEST_PATIENCE_S = 1.0, 15.0
_MOST_REMEMBERED = 100_000  # Bundles. An engine retries one long before so many more have come.


@attrs.frozen(kw_only=True)
class Registration:
    """A worker's first message. With `takes_turns`, it works only while no other such worker does."""

    context: WorkerContext
    actor: Any = None
    takes_turns: bool = False


class AllStopped:
    """The hub's last event: every worker has torn down or died."""


@attrs.define(eq=False)
class _Worker:
    """`held` are the tasks that it began last. Its next heartbeat is `due` by then."""

    registration: Registration
    due: float
    held: Sequence[Any] = ()
    watch: asyncio.Task[None] | None = None
    examination: asyncio.Task[None] | None = None


class Hub:
    """Serves one set of workers, from their start to their stop.

    Args:
        settings: Each step's, by its index in the pipeline.
        examine: Looks on a worker's node, and gives its "died" event, or None if it is alive.
    """

    def __init__(
        self,
        settings: Mapping[int, Settings],
        examine: Callable[[WorkerContext], Awaitable[WorkerEvent | None]],
    ) -> None:
        self._coordinators = {step: StepCoordinator(each) for step, each in settings.items()}
        self._examine = examine
        self._workers: dict[str, _Worker] = {}
        self._events: asyncio.Queue[object] = asyncio.Queue()
        self._stopping, self._turn_is_free = asyncio.Event(), asyncio.Event()
        self._turn: _Worker | None = None
        self._begun_by: dict[Hashable, str] = {}
        self._split: dict[Hashable, str] = {}

    # For the driver

    async def events(self) -> list[object]:
        """Wait for the next events."""
        return [await self._events.get(), *(self._events.get_nowait() for _ in range(self._events.qsize()))]

    async def stop(self) -> None:
        """Have all workers tear down. `AllStopped` follows their last events."""
        self._stopping.set()
        self._turn_is_free.set()
        if not self._workers:
            self._events.put_nowait(AllStopped())

    async def give_up(self, node_ids: Set[str]) -> None:
        """Count the workers of lost nodes as dead."""
        for worker in list(self._workers.values()):
            if worker.registration.context.node_id in node_ids:
                await self.report(worker.registration.context.event("died"))

    # For the workers

    async def join(self, registration: Registration) -> list[WorkerContext] | None:
        """None means stop. Otherwise the step's other workers on the node, as the newcomer may replace a dead one."""
        if self._stopping.is_set():
            return None
        own = registration.context
        others = [worker.registration.context for worker in self._workers.values()]
        worker = self._workers[own.worker_id] = _Worker(registration, time.monotonic() + _LATE_S)
        worker.watch = asyncio.create_task(self._watch(worker))
        self._events.put_nowait(registration)
        return [other for other in others if (other.step, other.node_id) == (own.step, own.node_id)]

    async def heartbeat(self, worker_id: str, is_stopping: bool) -> bool:
        """After a moment, or as soon as it is news: whether to stop. A worker that was given up gets a `KeyError`."""
        period_s = max(_HEARTBEAT_S, len(self._workers) / _HEARTBEATS_PER_S)
        self._workers[worker_id].due = time.monotonic() + period_s + _LATE_S
        try:
            await asyncio.wait_for(asyncio.Future() if is_stopping else self._stopping.wait(), period_s)
        except TimeoutError:
            return is_stopping
        return True

    async def report(self, event: WorkerEvent) -> Any:
        """Pass an event on to the driver. One that asks for permits gets them instead."""
        coordinator = self._coordinators[event.step]
        if event.permits:
            return coordinator.grant(event.permits)
        if worker := self._workers.get(event.worker_id):
            self._events.put_nowait(coordinator.record(event, worker.held))
            if event.kind in ("ended", "died"):
                await self.end_turn(event.worker_id)
                del self._workers[event.worker_id]
                if self._stopping.is_set() and not self._workers:
                    self._events.put_nowait(AllStopped())
        return None

    async def begin(self, worker_id: str, ids: Sequence[Any], origin: int, stamps: Hashable) -> Any:
        """A worker is about to work on a bundle. The answer is the earlier crashes on its tasks, or None for stop."""
        worker = self._workers[worker_id]
        step = worker.registration.context.step
        tasks = step, ids[0], len(ids)
        if (earlier := self._workers.get(self._begun_by.get(tasks, ""), worker)) is not worker:
            await self._check(earlier)  # The engine may be retrying because of a death that is not known yet.
        _remember(self._begun_by, tasks, worker_id)
        await self.end_turn(worker_id)
        while worker.registration.takes_turns and self._turn and not self._stopping.is_set():
            self._turn_is_free.clear()
            await self._turn_is_free.wait()
        if self._stopping.is_set() or worker_id not in self._workers:
            return None
        if worker.registration.takes_turns:
            self._turn = worker
        if (
            step,
            origin,
            stamps,
        ) in self._split:  # The engine may drop as many new pieces as it got of the old.
            self._events.put_nowait(Lost(origin))
        worker.held = ids
        return self._coordinators[step].crashes_on(ids)

    async def split(self, worker_id: str, origin: int, stamps: Hashable) -> None:
        """A worker is about to pass on the first of several pieces of a bundle."""
        _remember(
            self._split, (self._workers[worker_id].registration.context.step, origin, stamps), worker_id
        )

    async def end_turn(self, worker_id: str) -> None:
        """A worker has made its last call for a bundle."""
        if self._turn is self._workers.get(worker_id):
            self._turn = None
            self._turn_is_free.set()

    async def _watch(self, worker: _Worker) -> None:
        """A silent worker may only be in a call that holds the GIL, so it is looked at, less and less often."""
        patience_s = _HEARTBEAT_S
        while worker.registration.context.worker_id in self._workers:
            if is_late := time.monotonic() > worker.due:
                await self._check(worker)
            patience_s = min(2 * patience_s, _LONGEST_PATIENCE_S) if is_late else _HEARTBEAT_S
            await asyncio.sleep(patience_s)

    async def _check(self, worker: _Worker) -> None:
        """Return once the worker is known to be alive, or its death is on record."""

        async def examine() -> None:
            if event := await self._examine(worker.registration.context):
                await self.report(event)
            worker.examination = None

        worker.examination = worker.examination or asyncio.create_task(examine())
        await asyncio.shield(worker.examination)


def _remember(recent: dict[Hashable, str], key: Hashable, worker_id: str) -> None:
    recent[key] = worker_id
    if len(recent) > _MOST_REMEMBERED:
        del recent[next(iter(recent))]
