"""Tracks one execution and its resources, and passes the events of all executions to the driver in one queue."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import ray
from ray.exceptions import RayActorError, RayError

from curator_exec.backend import StepSpec
from curator_exec_backends._ray.execution import Execution, Failed, Launch
from curator_exec_backends._ray.host import Hosted, forget_host
from curator_exec_backends._ray.hub import AllStopped, Hub
from curator_exec_backends._ray.registry import WorkerRegistry
from curator_exec_backends._ray.step_worker import examine

_END_S = 30  # Usually a thread ends at once. Ray must not be shut down under it, or its next call starts a new Ray.


class Inbox:
    """Events, each with the execution that it comes from. Any thread may put, and one takes."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[RunningExecution, object]] = queue.SimpleQueue()
        self._passed_over: deque[tuple[RunningExecution, object]] = deque()

    def put(self, sender: RunningExecution, event: object) -> None:
        """Add an event."""
        self._queue.put((sender, event))

    def events(self, timeout_s: float) -> Iterator[tuple[RunningExecution, object]]:
        """All that has come. Waits up to `timeout_s` for the first."""
        with contextlib.suppress(queue.Empty):
            while True:
                yield self._passed_over.popleft() if self._passed_over else self._queue.get(timeout=timeout_s)
                timeout_s = 0

    def events_of(self, running: RunningExecution, deadline: float) -> Iterator[object]:
        """One execution's events, up to `deadline`. Those of others are kept."""
        earlier, self._passed_over = self._passed_over, deque()
        self._passed_over += (item for item in earlier if item[0] is not running)
        yield from (event for sender, event in earlier if sender is running)
        with contextlib.suppress(queue.Empty):
            while True:
                item = self._queue.get(timeout=max(0, deadline - time.monotonic()))
                if item[0] is running:
                    yield item[1]
                else:
                    self._passed_over.append(item)


class RunningExecution:
    """Starts a hub and an execution, which both report to the inbox."""

    def __init__(
        self,
        steps: Sequence[StepSpec],
        describe: Callable[[Hosted, Callable[[object], None]], Launch],
        start: Callable[[Launch], Execution],
        inbox: Inbox,
    ) -> None:
        self._inbox, self._emit = inbox, functools.partial(inbox.put, self)
        self.hub = Hosted.create(Hub, {step.index: step.settings for step in steps}, examine)
        try:
            launch = describe(self.hub, self._emit)
            self.execution = start(launch)
        except BaseException:
            self.hub.delete()
            raise
        self.registry = WorkerRegistry(launch, self.execution.least_workers)
        pools = zip(self.execution.most_workers, launch.useful_workers(), strict=True)
        self._has_single_workers = all(min(counts) == 1 for counts in pools)
        self._listener = threading.Thread(target=self._listen, name="curator-exec-hub", daemon=True)
        self._listener.start()

    def takes_work(self) -> bool:
        """Where each step has one worker there is no pool to wait for, and work travels while they start."""
        return self.registry.is_open() or self._has_single_workers

    def stop(self, grace_s: float, note: Callable[[RunningExecution, object], None], *, abort: bool) -> None:
        """Have the workers tear down, give their last events to `note`, and only then let the engine end them."""
        try:
            self.hub.send("stop")
            for event in self._inbox.events_of(self, time.monotonic() + grace_s):
                if isinstance(event, AllStopped):
                    for worker in list(self.registry.live.values()):  # Any that are left ended with the hub.
                        note(self, worker.context.event("died"))
                    break
                note(self, event)
        finally:
            self.hub.delete()
            with contextlib.suppress(RayError):
                self.execution.close(abort=abort)
            for actor in self.registry.actors:
                with contextlib.suppress(RayError, ValueError):  # It is gone already.
                    ray.kill(actor)
            self._listener.join(_END_S)

    def _listen(self) -> None:
        event: object = None
        try:
            while not isinstance(event, AllStopped):
                for event in self.hub.call("events"):
                    self._emit(event)
        except RayError as error:
            if isinstance(error, RayActorError):
                forget_host()
            self._emit(Failed(f"the actor through which its workers reach the driver has ended: {error}"))
            self._emit(AllStopped())
