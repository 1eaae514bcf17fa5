"""Gives each runner a turn on the caller's thread."""

from __future__ import annotations

import contextlib
import queue
from collections import deque
from collections.abc import Sequence

from curator_exec.backend import Cluster, Result, ScheduledEngine, StepRunner, WorkerEvent, WorkerSlot
from curator_exec.toolkit import scratch_folder


class LocalEngine(ScheduledEngine):
    """Each `poll` lets one runner do one thing, so that the driver sees a failure before any further call."""

    def __init__(self) -> None:
        self._exits = contextlib.ExitStack()
        self._folder = self._exits.enter_context(scratch_folder())
        self._cluster = Cluster.this_machine(gpus=False)
        self._runners: deque[StepRunner] = deque()
        self._messages: queue.SimpleQueue[Result | WorkerEvent] = queue.SimpleQueue()

    def cluster(self) -> Cluster:
        return self._cluster

    def start(self, slot: WorkerSlot) -> None:
        self._messages.put(slot.context().event("starting"))
        slot.runner.start(slot.context(self._folder), self._messages.put, own_thread=False)
        self._runners.append(slot.runner)

    def send(self, slot: WorkerSlot, message: object) -> None:
        slot.runner.submit(message)

    def stop(self, slot: WorkerSlot) -> None:
        slot.runner.stop()

    def poll(self, timeout_s: float) -> Sequence[Result | WorkerEvent]:
        self._runners = deque(runner for runner in self._runners if not runner.join(0))
        for _ in range(len(self._runners)):
            self._runners.rotate(-1)
            if self._runners[-1].serve(wait=False):
                timeout_s = 0
                break
        messages = []
        with contextlib.suppress(queue.Empty):
            messages.append(self._messages.get(timeout=timeout_s))
            messages += (self._messages.get() for _ in range(self._messages.qsize()))
        return messages

    def close(self) -> None:
        while self._runners:
            self._runners.pop().kill()
        self._exits.close()
