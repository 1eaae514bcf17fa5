"""The driver's side: asks the fork server for workers, and turns their messages into events."""

from __future__ import annotations

import contextlib
import pickle
import selectors
import socket
import weakref
from collections.abc import Sequence
from typing import Any

import attrs

from curator_exec import BackendError, WorkerInfo
from curator_exec.backend import (
    Assignment,
    Cluster,
    Died,
    Event,
    Finished,
    Line,
    Logged,
    Payload,
    Placed,
    Plan,
    Reply,
    Seat,
    Session,
    Site,
    Started,
    Stopped,
    Work,
    post_mortem,
)
from curator_exec.toolkit import exit_cause
from curator_exec_backends.multiprocess import store
from curator_exec_backends.multiprocess.channel import MOST_BYTES, Channel
from curator_exec_backends.multiprocess.devices import Devices
from curator_exec_backends.multiprocess.launcher import ForkServer


class _Stored:
    """The handle of a payload. Its file goes when the scheduler lets go of it."""

    def __init__(self, path: str) -> None:
        self.path = path
        weakref.finalize(self, store.remove, path).atexit = False


@attrs.define(eq=False)
class _Worker:
    seat: Seat
    channel: Channel
    works: int = 0
    stopping: bool = False
    last_reply: Reply | None = None


class MultiprocessSession(Session):
    """One run's fork server and workers."""

    latency_s = 0.001

    def __init__(self, cluster: Cluster, server: ForkServer, *, preload: bytes | None = None) -> None:
        self._preload = preload
        self._cluster, self._devices = cluster, Devices(cluster.nodes[0])
        self._server, self._control, self._folders = server, server.control, server.folders
        self._workers: dict[str, _Worker] = {}
        self._events: list[Event] = []
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._control, selectors.EVENT_READ)

    def cluster(self) -> Cluster:
        return self._cluster

    def prepare(self, plan: Plan, assignments: Sequence[Assignment]) -> None:
        self._plan, self._assignments = plan, assignments
        if self._preload:
            with contextlib.suppress(ConnectionError):  # `poll` says that the server has ended.
                self._control.send(self._preload)

    def start(self, seat: Seat) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        worker = self._workers[seat.id] = _Worker(seat, Channel(ours, self._folders))
        self._selector.register(ours, selectors.EVENT_READ, worker)
        info = WorkerInfo(
            node_id=seat.node.id, worker_id=seat.id, devices=self._devices.take(seat.id, seat.resources)
        )
        hosted = self._plan.steps[seat.step].native["child_process"]
        with theirs, contextlib.suppress(ConnectionError):  # `poll` says that the server has ended.
            worker.channel.send(
                (self._assignments[seat.step], Site(worker=info, folder=self._folders[-1]), hosted)
            )
            socket.send_fds(self._control, [seat.id.encode()], [theirs.fileno()])
        self._events.append(Placed(seat))

    def submit(self, seat: Seat, work: Work, stored: Sequence[_Stored]) -> None:
        if worker := self._workers.get(seat.id):
            worker.works += 1
            self._send(worker, (work, [handle.path for handle in stored]))

    def stop(self, seat: Seat) -> None:
        if worker := self._workers.get(seat.id):
            worker.stopping = True
            self._send(worker, None)

    def poll(self, timeout_s: float) -> Sequence[Event]:
        for key, _ in self._selector.select(0 if self._events else timeout_s):
            if key.data is None:
                self._read_exits()
            elif key.data.seat.id in self._workers:
                self._read(key.data)
        if not self._events and (status := self._server.process.poll()) is not None:
            raise BackendError(f"the process that starts workers has ended: {exit_cause(status)}")
        events, self._events = self._events, []
        return events

    def outstanding(self) -> int:
        return sum(worker.works for worker in self._workers.values())

    def fetch(self, handle: _Stored) -> Payload | None:
        payload: Payload = store.read(handle.path)
        return payload

    def close(self) -> None:
        self._server.close()
        self._selector.close()
        for worker in self._workers.values():
            worker.channel.socket.close()

    def _send(self, worker: _Worker, message: Any) -> None:
        with contextlib.suppress(OSError):  # It has died, which the server is about to report.
            worker.channel.send(message)

    def _read(self, worker: _Worker) -> None:
        seat = worker.seat
        while True:
            try:
                kind, content = worker.channel.receive(socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except ConnectionError:  # Reported once, when the worker has gone with messages unread.
                continue
            match kind:
                case "started":
                    self._events.append(Started(seat, content))
                case "finished":
                    worker.works -= 1
                    self._events.append(Finished(seat, content[0], [_Stored(path) for path in content[1]]))
                case "logged":
                    self._events.append(Logged(content))
                case "stopped":
                    worker.last_reply = content
                case _:
                    raise BackendError(content)

    def _read_exits(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while True:
                self._ended(*pickle.loads(self._control.recv(MOST_BYTES, socket.MSG_DONTWAIT)))

    def _ended(self, worker_id: str, status: int) -> None:
        worker = self._workers.pop(worker_id)
        self._read(worker)
        self._selector.unregister(worker.channel.socket)
        worker.channel.socket.close()
        self._devices.release(worker_id)
        if worker.last_reply:
            self._events.append(Stopped(worker.seat, worker.last_reply))
            return
        crash, lines = post_mortem(self._folders[-1], worker_id, exit_cause(status))
        if worker.stopping:
            name = self._assignments[worker.seat.step].settings[0].name
            self._events += (
                Logged([*lines, Line(name, "stderr", "the worker died in teardown")]),
                Stopped(worker.seat, None),
            )
        else:
            self._events.append(Died(worker.seat, crash, lines))
