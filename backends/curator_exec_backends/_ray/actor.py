"""The actor of a pool's worker, and the task that checks on a worker that may have died."""

from __future__ import annotations

import concurrent.futures
import os
import queue
import threading
from collections.abc import Iterator
from typing import Any

import attrs
import ray
from ray.exceptions import RayError

from curator_exec.backend import Payload, Result, StepRunner, WorkerContext, WorkerEvent
from curator_exec_backends._ray.internals import session_folder
from curator_exec_backends._ray.liveness import LOOK_S, silent_nodes

ABRUPT_END = "its process ended abruptly (an exit, a crash, or a kill such as for lack of memory)"


def _folder(run_id: str) -> str:
    """Inside Ray's session folder, which is removed with its logs. Simulated nodes share one, hence the id."""
    return os.path.join(
        session_folder(), "curator-exec", f"{run_id}-{ray.get_runtime_context().get_node_id()}"
    )


def enter_worker(runner: StepRunner, worker_id: str) -> WorkerContext:
    """Prepare this process to be a worker, and say where it is and which devices Ray gave it."""
    here = ray.get_runtime_context()
    os.environ["RAY_ADDRESS"] = here.gcs_address  # Or a Ray call in a child process would start a cluster.
    devices = {
        name: tuple(sorted(map(str, ids), key=lambda text: (len(text), text)))  # So that "9" is before "10".
        for name, ids in here.get_accelerator_ids().items()
        if ids
    }
    return WorkerContext(
        step=runner.assignment.step,
        worker_id=worker_id,
        node_id=here.get_node_id(),
        folder=_folder(runner.assignment.run_id),
        devices=devices,
    )


def post_mortem(run_id: str, context: WorkerContext, cause: str) -> WorkerEvent:
    """The event for a dead worker. This runs in another process on its node."""
    return attrs.evolve(context, folder=_folder(run_id)).post_mortem(cause)


def death_of(context: WorkerContext) -> WorkerEvent | None:
    """The event for a worker of this node, if it has died."""
    return None if context.is_alive() else context.post_mortem(ABRUPT_END)


class StoredPayload(Payload):
    """The handle of a payload in the object store. Ray brings it straight from node to node."""

    def __init__(self, reference: Any, node_id: str | None) -> None:
        self._reference, self.node_id = reference, node_id

    def load(self) -> Payload:
        fetch = self._reference.future()  # A `get` that times out would cancel a long transfer.
        while self.node_id and not concurrent.futures.wait([fetch], LOOK_S).done:
            if silent_nodes([self.node_id]):
                raise LookupError
        try:
            payload: Payload = fetch.result()
        except RayError as error:
            raise LookupError from error
        return payload

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredPayload, (self._reference, self.node_id)


class CuratorWorker:
    """One worker of a pool. The driver always has a call of `listen` open, whose failure shows a death."""

    def __init__(self, runner: StepRunner, worker_id: str) -> None:
        self._runner, self._messages = runner, queue.Queue[Result | WorkerEvent]()
        self._unconfirmed = 0
        context = enter_worker(runner, worker_id)
        self._messages.put(context.event("starting"))
        runner.start(context, self._emit, own_thread=False)
        self._stage_thread = threading.Thread(target=runner.serve, name="curator-exec-stage", daemon=True)

    def submit(self, message: object) -> None:
        """As `StepRunner.submit`."""
        self._runner.submit(message)

    def stop(self) -> None:
        """As `StepRunner.stop`."""
        self._runner.stop()

    def listen(self) -> Iterator[Any]:
        """The next messages, and then each of their large payloads. The driver owns these, so they outlive the actor."""
        for _ in range(self._unconfirmed):
            self._messages.task_done()
        # The stages are set up only once the driver has heard of the actor, so that it can tell what killed it.
        if self._messages.empty() and not self._stage_thread.ident:
            self._stage_thread.start()
        messages = [self._messages.get()]
        messages += (self._messages.get() for _ in range(self._messages.qsize()))
        self._unconfirmed = len(messages)
        large = [payload for each in messages if isinstance(each, Result) for payload in each.take_large()]
        yield messages
        for payload in large:  # noqa: UP028 (Ray calls `send`, which a list's iterator lacks)
            yield payload

    def _emit(self, message: Result | WorkerEvent) -> None:
        self._messages.put(message)
        if isinstance(message, WorkerEvent) and message.kind in ("ready", "crashed"):
            self._messages.join()  # Or the next call could kill the process before the driver has heard of this.
