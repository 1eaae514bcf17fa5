"""Sends queued tasks to workers, and queues what comes back."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Sequence

import attrs

from curator_exec._authoring.context import TaskId
from curator_exec._planning.bundle_size import Sample
from curator_exec._planning.engine import Processed
from curator_exec._scheduler.recomputation import Recomputer
from curator_exec._scheduler.steps import PhaseState, StepState
from curator_exec._scheduler.workers import Emit, WorkerHandle, WorkerManager, WorkerSlot
from curator_exec._worker.bundle import MOST_BYTES, Result
from curator_exec._worker.events import WorkerEvent
from curator_exec._worker.ids import joined, others, pick
from curator_exec._worker.queues import Slice, bundle_of, select

_origins = itertools.count()


@attrs.define
class _Sent:
    """A bundle that a worker of the step at `position` holds. `ended` are the positions of the tasks that it has done."""

    position: int
    worker: WorkerHandle
    slices: list[Slice]
    ids: Sequence[TaskId]
    ended: Sequence[int] = range(0)


class Dispatcher:
    """The bundles that are under way in one phase."""

    def __init__(
        self,
        send: Callable[[WorkerSlot, object], None],
        manager: WorkerManager,
        state: PhaseState,
        emit: Emit,
    ) -> None:
        self._send, self._manager, self._state, self._emit = send, manager, state, emit
        self._sent: dict[int, _Sent] = {}
        self._paused: set[int] = (
            set()
        )  # Those that are kept for their worker, and wait here until there is room.
        self.recomputer = Recomputer(state)

    @property
    def is_busy(self) -> bool:
        """Whether any worker has a bundle to work on."""
        return len(self._sent) > len(self._paused)

    def dispatch(self) -> None:
        """Give tasks to every worker that should have some, later steps first."""
        self._continue_paused_calls()
        for position, step in reversed(list(enumerate(self._state.steps))):
            pool, queue = step.pool, step.queue
            while pool.opened and self._state.can_send(position):
                if not (worker := pool.pick(self._depth(step), queue.next_node)):
                    break
                slices = queue.take(self._size(position, worker), MOST_BYTES, pool.step.batch_size)
                self._submit(self._hold(position, worker, slices), may_pause=True)

    def answered(self, result: Result) -> None:
        """Take in a result. One that comes after its worker was given up is ignored."""
        if (sent := self._sent.get(result.origin)) is None:
            return
        step, worker = self._state.steps[sent.position], sent.worker
        result.check(step.pool.step.name, sent.ids)
        sent.ended = [*sent.ended, *result.ended] if sent.ended else result.ended
        step.running -= len(result.ended)
        worker.tasks, worker.credit = worker.tasks - len(result.ended), result.credit
        self._settle(sent, result)
        if result.is_last:
            rest = self._release(result.origin, but=result.paused and result.paused[0])
            lost = [piece for piece in rest if result.inputs_lost and piece.node_id]
            step.queue.put_back([piece for piece in rest if piece not in lost])
            self.recomputer.start(sent.position, lost)
        if result.paused:
            position, step.delivered[sent.ids[result.paused[0]]] = result.paused
            self._paused.add(self._hold(sent.position, worker, select(sent.slices, [position])))
        self._manager.answered(worker)

    def heard(self, event: WorkerEvent) -> WorkerEvent:
        """Grant permits, note a crash, and take back what a worker held when it ended. Returns the event to pass on."""
        if (worker := self._manager.workers.get(event.worker_id)) is None:
            return event
        step = self._state.steps[worker.slot.runner.position]
        if event.permits:
            self._send(worker.slot, step.coordinator.grant(event.permits))
        at_work = (self._sent[origin].ids for origin in worker.bundles if origin not in self._paused)
        event = step.coordinator.record(event, next(at_work, ()))
        if event.kind in ("ended", "died"):
            for origin in reversed(worker.bundles[:]):
                step.queue.put_back(self._release(origin))
        return event

    @staticmethod
    def _depth(step: StepState) -> int:
        """How many bundles a worker may hold. One waits behind another only if there are plenty of tasks."""
        pool, queue, sizer = step.pool, step.queue, step.sizer
        if pool.step.settings.concurrent:
            return 2
        if queue.has_apart:
            return 1
        if queue.nbytes >= MOST_BYTES // 2 * pool.size and queue.tasks >= pool.step.batch_size * pool.size:
            return min(sizer.depth, 2)
        return sizer.depth if queue.tasks >= sizer.size * pool.size else 1

    def _size(self, position: int, worker: WorkerHandle) -> int:
        """How many tasks the worker's next bundle should hold."""
        step, later = self._state.steps[position], self._state.steps[position + 1 :]
        share = math.ceil(step.queue.tasks / max(1, step.pool.idle()))
        if step.pool.step.settings.concurrent:
            return min(
                share, max(worker.credit, 0 if worker.bundles else step.pool.step.first_credit) - worker.tasks
            )
        room = int(later[0].capacity / max(step.sizer.outputs_per_task, 1e-4)) if later else share
        return min(share, step.sizer.size, room)

    def _continue_paused_calls(self) -> None:
        """A paused call waits for room. If its worker is needed for something else, it runs to its end at once."""
        for origin in list(self._paused):
            sent = self._sent[origin]
            is_held_back = self._state.is_held_back(sent.position)
            must_end = sent.worker.leaving or (is_held_back and self._state.is_starved_after(sent.position))
            if must_end or not is_held_back:
                self._paused.remove(origin)
                self._submit(origin, may_pause=not must_end)

    def _hold(self, position: int, worker: WorkerHandle, slices: list[Slice]) -> int:
        """Count tasks as the worker's. Returns their bundle's origin."""
        origin = next(_origins)
        sent = self._sent[origin] = _Sent(position, worker, slices, joined([piece.ids for piece in slices]))
        self._state.steps[position].running += len(sent.ids)
        worker.since = worker.since if worker.bundles else time.monotonic()
        worker.bundles.append(origin)
        worker.tasks += len(sent.ids)
        worker.pool.reindex(worker)
        return origin

    def _release(self, origin: int, but: int | None = None) -> list[Slice]:
        """Undo `_hold`. Returns the tasks that have not ended, except the one at the position `but`."""
        sent = self._sent.pop(origin)
        self._paused.discard(origin)
        sent.worker.bundles.remove(origin)
        sent.worker.tasks -= (count := len(sent.ids) - len(sent.ended))
        self._state.steps[sent.position].running -= count
        return select(sent.slices, others(len(sent.ids), sent.ended if but is None else [*sent.ended, but]))

    def _submit(self, origin: int, *, may_pause: bool) -> None:
        sent = self._sent[origin]
        step, is_repeat = self._state.steps[sent.position], sent.slices[0].recomputation is not None
        paused = step.delivered.keys() & sent.ids if step.delivered and not is_repeat else ()
        bundle = bundle_of(
            sent.slices,
            sent.position,
            origin=origin,
            budget_s=step.sizer.budget_s,
            crashes=step.coordinator.crashes_on(sent.ids),
            may_pause=may_pause and not is_repeat,
            delivered={task_id: step.delivered[task_id] for task_id in paused},
        )
        self._send(sent.worker.slot, bundle)

    def _settle(self, sent: _Sent, result: Result) -> None:
        """Measure what has ended, and queue its outputs."""
        step, after, worker = self._state.steps[sent.position], sent.position + 1, sent.worker
        sources = tuple(dict.fromkeys(source for piece in sent.slices for source in piece.sources))
        outputs, ended = (
            [Slice.whole(bundle, sources) for bundle in result.outputs],
            pick(sent.ids, result.ended),
        )
        step.pool.busy_s += result.seconds
        worker.unfinished += Sample(
            len(ended), result.seconds, sum(map(len, outputs)), sum(b.nbytes for b in result.outputs)
        )
        if ended:
            step.sizer, worker.unfinished = (
                step.sizer.after(worker.unfinished, len(self._manager.workers)),
                Sample(),
            )
        if job := sent.slices[0].recomputation:
            self.recomputer.follow(job, after, outputs, len(ended))
            for event in result.account.events:
                self._emit(event)
            return
        for task_id in step.delivered.keys() & ended if step.delivered else ():
            del step.delivered[task_id]
        outputs = [] if worker.slot.runner.assignment.discards else outputs
        for piece in outputs:
            self._state.queue_at(after).add(piece)
        step.consumed += len(ended)
        self._emit(Processed(sent.position, ended, [(after, piece.ids) for piece in outputs], result.account))
