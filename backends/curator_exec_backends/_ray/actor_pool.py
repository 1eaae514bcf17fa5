"""Plain Ray actors under the core's scheduler: the actor pool, and what the other engines fall back to."""

from __future__ import annotations

import contextlib
import functools
import queue
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import attrs
import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from curator_exec import BackendError
from curator_exec.backend import (
    Cluster,
    PhasePlan,
    PhaseRun,
    Result,
    ScheduledEngine,
    StepSpec,
    WorkerEvent,
    WorkerSlot,
)
from curator_exec_backends._ray.actor import ABRUPT_END, CuratorWorker, StoredPayload, post_mortem
from curator_exec_backends._ray.autoscaler import Autoscaler
from curator_exec_backends._ray.liveness import LOOK_S, silent_nodes
from curator_exec_backends._ray.metrics import Exporter
from curator_exec_backends._ray.nodes import NodeReader, run_on
from curator_exec_backends._ray.translate import NODE_LABEL, ActorPoolPlan

_CONCURRENT_CALLS = 8  # Room in an actor for the bundles that it is loading, the open `listen` and a `stop`.
_RELEASE_S = 2
_Actor: Any = ray.remote(max_concurrency=_CONCURRENT_CALLS, max_restarts=0)(CuratorWorker)


@attrs.define(eq=False)
class _Worker:
    """A slot and its actor. `is_placed` says that the actor has been heard from."""

    slot: WorkerSlot
    actor: Any
    is_placed: bool = False


class ActorPoolEngine(ScheduledEngine):
    """Turns what happens to actors into messages. Other threads only ever queue calls for the driver's.

    Args:
        exits: Closed with the engine. It holds the connection to Ray.
    """

    latency_s = 0.005

    def __init__(self, nodes: NodeReader, autoscaler: Autoscaler, exits: contextlib.ExitStack) -> None:
        self._reader, self._autoscaler, self._exporter = nodes, autoscaler, Exporter()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._messages: list[Result | WorkerEvent] = []
        self._workers: dict[str, _Worker] = {}
        self._dead: dict[str, WorkerSlot] = {}  # Those whose death is being looked into.
        self._next_look = 0.0
        self._runners: list[Any] = []
        self._used: set[str] = set()
        self._in_use_before = self._in_use()
        self._exits = exits.pop_all()

    def cluster(self) -> Cluster:
        try:
            cluster = self._autoscaler.describe(self._reader.nodes())
            return attrs.evolve(cluster, has_silent_nodes=self._reader.has_silent_nodes)
        except RayError as error:
            raise BackendError(f"the Ray cluster does not answer: {error}") from error

    def start_phase(self, phase: PhasePlan) -> PhaseRun:
        self._runners = [ray.put(runner) for runner in phase.runners]
        return super().start_phase(phase)

    def start(self, slot: WorkerSlot) -> None:
        assert isinstance(slot.plan, ActorPoolPlan)
        options = {**slot.plan.options.as_arguments(), "num_gpus": slot.resources.gpus}
        if slot.node.group is None:
            options |= {"label_selector": {NODE_LABEL: slot.node.id}, "scheduling_strategy": "DEFAULT"}
        else:
            strategy = PlacementGroupSchedulingStrategy(
                self._reader.groups[slot.node.group], slot.node.bundle
            )
            options |= {"label_selector": None, "scheduling_strategy": strategy}
        actor = _Actor.options(**options).remote(self._runners[slot.runner.position], slot.id)
        worker = self._workers[slot.id] = _Worker(slot, actor)
        self.note_use(slot.node.key)
        self._listen(worker)

    def send(self, slot: WorkerSlot, message: object) -> None:
        if worker := self._workers.get(slot.id):
            self._when(worker.actor.submit.remote(message), functools.partial(self._on_sent, slot))

    def stop(self, slot: WorkerSlot) -> None:
        if (worker := self._workers.get(slot.id)) and worker.is_placed:
            worker.actor.stop.remote()
        elif worker and self._remove(worker):
            self._messages.append(slot.context().event("ended"))

    def poll(self, timeout_s: float) -> Sequence[Result | WorkerEvent]:
        if time.monotonic() >= self._next_look:
            self._give_up_silent_nodes()
            self._next_look = time.monotonic() + LOOK_S
        with contextlib.suppress(queue.Empty):
            self._inbox.get(timeout=0 if self._messages else timeout_s)()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
        messages, self._messages = self._messages, []
        return messages

    def request_nodes(self, lacking: Mapping[StepSpec, int]) -> Collection[StepSpec]:
        return self._autoscaler.request(lacking)

    def observe(self, metrics: Sequence[tuple[str, Mapping[str, str], float]]) -> None:
        self._exporter.publish(metrics)

    def close(self) -> None:
        with self._exits, contextlib.suppress(RayError):
            for worker in list(self._workers.values()):
                self._remove(worker)
            self.await_release()

    def note_use(self, node_key: str) -> None:
        """A worker of this run has taken resources on a node."""
        self._used.add(node_key)

    def await_release(self) -> None:
        """Give Ray a moment to free what ended workers held, so that the next plan, or the caller, finds it free."""
        deadline = time.monotonic() + _RELEASE_S
        while self._used and time.monotonic() < deadline:
            if not any(key in self._used for key, _ in self._in_use() - self._in_use_before):
                break
            time.sleep(0.02)
        self._used.clear()

    def _give_up_silent_nodes(self) -> None:
        """Their workers have died, and no task is to blame."""
        slots = [*self._dead.values(), *(worker.slot for worker in self._workers.values())]
        silent = silent_nodes({slot.node.id for slot in slots})
        for slot in (slot for slot in slots if slot.node.id in silent):
            if not self._dead.pop(slot.id, None):
                self._remove(self._workers[slot.id])
            self._messages.append(slot.context().event("died"))

    def _in_use(self) -> Counter[tuple[str, str]]:
        nodes = self._reader.nodes()
        return Counter({(n.key, name): round(used * 1e4) for n in nodes for name, used in n.in_use.items()})

    def _when(self, reference: Any, then: Callable[[Future[Any]], None]) -> None:
        """Have `then` called inside `poll`, once the object is there or has failed."""
        reference.future().add_done_callback(lambda done: self._inbox.put(functools.partial(then, done)))

    def _listen(self, worker: _Worker) -> None:
        stream = worker.actor.listen.remote()
        self._when(stream.completed(), functools.partial(self._on_heard, worker, stream))

    def _on_heard(self, worker: _Worker, stream: Any, ended: Future[Any]) -> None:
        if worker.slot.id not in self._workers:
            return
        try:
            ended.result()
            first, *large = stream
            messages = ray.get(first)
        except RayError as error:
            self._on_death(worker, error)
            return
        worker.is_placed = True
        for message in messages:
            if isinstance(message, Result):
                message.replace_large(lambda _: StoredPayload(large.pop(0), worker.slot.node.id))
            elif message.kind == "ended":
                self._remove(worker)
        self._messages += messages
        if worker.slot.id in self._workers:
            self._listen(worker)

    def _on_sent(self, slot: WorkerSlot, done: Future[Any]) -> None:
        """A death is left to `listen`, whose last answer may still be on its way."""
        if isinstance(error := done.exception(), RayTaskError):
            raise BackendError(f"stage {slot.step.name!r}: {error}")

    def _on_death(self, worker: _Worker, error: RayError) -> None:
        slot = self._dead[worker.slot.id] = worker.slot
        self._remove(worker)
        if isinstance(error, OutOfMemoryError):
            cause = "Ray killed it because the node was out of memory"
        else:
            is_abrupt = worker.is_placed and isinstance(error, RayActorError)
            cause = ABRUPT_END if is_abrupt else str(error).strip()[-1000:]

        def examined(done: Future[Any]) -> None:
            if not self._dead.pop(slot.id, None):
                return
            if isinstance(done.exception(), RayTaskError):
                raise BackendError(
                    f"stage {slot.step.name!r} cannot run on the node {slot.node.id[:12]}. Check that it has "
                    f"the same release of curator-exec as the driver. Ray says: {cause}"
                )
            # After any other failure its node went with it, and no task is to blame.
            self._messages.append(slot.context().event("died") if done.exception() else done.result())

        self._when(
            run_on(slot.node.id, post_mortem, slot.runner.assignment.run_id, slot.context(), cause), examined
        )

    def _remove(self, worker: _Worker) -> bool:
        """End a worker's process. False if that has been done."""
        if is_known := self._workers.pop(worker.slot.id, None) is not None:
            ray.kill(worker.actor)
        return is_known
