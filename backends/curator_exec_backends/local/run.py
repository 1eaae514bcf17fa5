"""Calls each station in turn."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from curator_exec import WorkerInfo
from curator_exec.backend import (
    Assignment,
    Cluster,
    Event,
    Finished,
    Payload,
    Plan,
    Seat,
    Session,
    Site,
    Started,
    Station,
    Stopped,
    Work,
)
from curator_exec.toolkit import scratch_folder


class LocalSession(Session):
    """Queues the driver's requests, and carries out one in each `poll`. A payload is its own handle."""

    def __init__(self) -> None:
        self._exits = contextlib.ExitStack()
        self._folder = self._exits.enter_context(scratch_folder())
        self._stations: dict[str, Station] = {}
        self._calls: deque[tuple[Seat, Callable[[], Event]]] = deque()

    def cluster(self) -> Cluster:
        return Cluster.this_machine(gpus=False)

    def prepare(self, plan: Plan, assignments: Sequence[Assignment]) -> None:
        self._plan, self._assignments = plan, assignments

    def start(self, seat: Seat) -> None:
        site = Site(worker=WorkerInfo(node_id=seat.node.id, worker_id=seat.id), folder=self._folder)
        hosted = self._plan.steps[seat.step].native["child_process"]
        station = self._stations[seat.id] = Station(
            self._assignments[seat.step], site, hosted=hosted, echo=self.echo
        )
        self._calls.append((seat, lambda: Started(seat, station.start())))

    def submit(self, seat: Seat, work: Work, stored: Sequence[Any]) -> None:
        self._calls.append((seat, lambda: Finished(seat, *self._stations[seat.id].process(work, stored))))

    def stop(self, seat: Seat) -> None:
        self._calls = deque(call for call in self._calls if call[0] != seat)
        self._calls.append((seat, lambda: Stopped(seat, self._stations.pop(seat.id).stop())))

    def poll(self, timeout_s: float) -> Sequence[Event]:
        if self._calls:
            return [self._calls.popleft()[1]()]
        time.sleep(min(timeout_s, 0.001))
        return []

    def outstanding(self) -> int:
        return len(self._calls)

    def fetch(self, handle: Any) -> Payload | None:
        payload: Payload = handle
        return payload

    def close(self) -> None:
        while self._stations:
            self._stations.popitem()[1].kill()
        self._exits.close()
