"""The driver's side: asks the fork server for workers, and passes their messages on."""

from __future__ import annotations

import contextlib
import pickle
import selectors
import socket
from collections.abc import Sequence

import attrs

from curator_exec import BackendError
from curator_exec.backend import Cluster, Result, ScheduledEngine, WorkerContext, WorkerEvent, WorkerSlot
from curator_exec.toolkit import exit_cause
from curator_exec_backends.multiprocess.channel import MOST_BYTES, Channel
from curator_exec_backends.multiprocess.devices import Devices
from curator_exec_backends.multiprocess.launcher import ForkServer, socket_pair
from curator_exec_backends.multiprocess.store import StoredPayload


@attrs.define(eq=False)
class _Worker:
    """`ended` is held back until the process has gone, as its devices are not free before."""

    context: WorkerContext
    channel: Channel
    ended: WorkerEvent | None = None


class MultiprocessEngine(ScheduledEngine):
    """One run's fork server and workers. `preload` is a request for the server."""

    latency_s = 0.001

    def __init__(self, cluster: Cluster, server: ForkServer, *, preload: bytes | None = None) -> None:
        self._cluster, self._devices = cluster, Devices(cluster.nodes[0])
        self._server, self._control, self._folders = server, server.control, server.folders
        self._workers: dict[str, _Worker] = {}
        self._messages: list[Result | WorkerEvent] = []
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._control, selectors.EVENT_READ)
        if preload:
            with contextlib.suppress(ConnectionError):  # `poll` says that the server has ended.
                self._control.send(preload)

    def cluster(self) -> Cluster:
        return self._cluster

    def start(self, slot: WorkerSlot) -> None:
        ours, theirs = socket_pair()
        context = slot.context(self._folders[-1], self._devices.take(slot.id, slot.resources))
        worker = self._workers[slot.id] = _Worker(context, Channel(ours, self._folders))
        self._selector.register(ours, selectors.EVENT_READ, worker)
        with theirs, contextlib.suppress(ConnectionError):  # `poll` says that the server has ended.
            worker.channel.send((slot.runner, context))
            socket.send_fds(self._control, [slot.id.encode()], [theirs.fileno()])
        self._messages.append(context.event("starting"))

    def send(self, slot: WorkerSlot, message: object) -> None:
        if worker := self._workers.get(slot.id):
            with contextlib.suppress(OSError):  # It has died, which the server is about to report.
                worker.channel.send(message)

    def stop(self, slot: WorkerSlot) -> None:
        self.send(slot, None)

    def poll(self, timeout_s: float) -> Sequence[Result | WorkerEvent]:
        for key, _ in self._selector.select(0 if self._messages else timeout_s):
            if key.data is None:
                self._read_exits()
            elif key.data.context.worker_id in self._workers:
                self._read(key.data)
        if not self._messages and (status := self._server.process.poll()) is not None:
            raise BackendError(f"the process that starts workers has ended: {exit_cause(status)}")
        messages, self._messages = self._messages, []
        return messages

    def close(self) -> None:
        self._server.close()
        self._selector.close()
        for worker in self._workers.values():
            worker.channel.socket.close()

    def _read(self, worker: _Worker) -> None:
        while True:
            try:
                message = worker.channel.receive(socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except ConnectionError:  # Reported once, when the worker has gone with messages unread.
                continue
            if isinstance(message, BackendError):
                raise message
            if isinstance(message, Result):
                message.replace_large(StoredPayload.owned)  # type: ignore[arg-type]
            elif message.kind == "ended":
                worker.ended = message
                continue
            self._messages.append(message)

    def _read_exits(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while True:
                self._exited(*pickle.loads(self._control.recv(MOST_BYTES, socket.MSG_DONTWAIT)))

    def _exited(self, worker_id: str, status: int) -> None:
        worker = self._workers.pop(worker_id)
        self._selector.unregister(worker.channel.socket)
        self._devices.release(worker_id)
        with worker.channel.socket:
            self._read(worker)
        self._messages.append(worker.ended or worker.context.post_mortem(exit_cause(status)))
