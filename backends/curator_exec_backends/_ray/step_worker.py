"""What runs inside a process that an engine schedules: a step's runner, tied to the hub."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Iterator
from typing import Any

import attrs
import ray
from ray.exceptions import RayError

from curator_exec.backend import Bundle, Result, StepRunner, WorkerContext, WorkerEvent
from curator_exec_backends._ray.actor import death_of, enter_worker
from curator_exec_backends._ray.host import Hosted
from curator_exec_backends._ray.hub import Registration
from curator_exec_backends._ray.liveness import LOOK_S, silent_nodes
from curator_exec_backends._ray.nodes import run_on


@attrs.frozen(kw_only=True)
class WorkerSpec:
    """All that a worker needs. `runner` is the reference to a `StepRunner`."""

    runner: ray.ObjectRef[StepRunner]
    hub: Hosted
    takes_turns: bool = False


class StepWorker:
    """Sets up when it is made, and tears down on the hub's stop signal or when `stop` is called."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._runner, self._hub, self._takes_turns = ray.get(spec.runner), spec.hub, spec.takes_turns
        self._id = f"{self._runner.assignment.step}-{os.urandom(4).hex()}"
        self._has_begun, self._has_ended = threading.Event(), False
        context, here = enter_worker(self._runner, self._id), ray.get_runtime_context()
        self._actor = here.current_actor if here.get_actor_id() else None
        self._runner.start(context, self._emit, own_thread=False)
        neighbours = self._ask(
            "join", Registration(context=context, actor=self._actor, takes_turns=spec.takes_turns)
        )
        if neighbours is None:
            self._runner.stop()
        else:
            threading.Thread(target=self._listen, name="curator-exec-listener", daemon=True).start()
        for death in filter(None, map(death_of, neighbours or ())):
            self._ask("report", death)
        threading.Thread(target=self._runner.serve, name="curator-exec-stage", daemon=True).start()
        self._has_begun.wait()

    def stream(self, bundle: Bundle) -> Iterator[Bundle]:
        """As `StepRunner.stream`. After the stop signal, nothing comes of a bundle."""
        if not self._runner.takes(bundle):
            yield bundle
            return
        if (
            self._has_ended
            or (crashes := self._ask("begin", self._id, bundle.ids, bundle.origin, bundle.stamps)) is None
        ):
            return
        has_turn = self._takes_turns
        for number, piece in enumerate(self._runner.stream(attrs.evolve(bundle, crashes=crashes))):
            is_split = piece.stamps != bundle.stamps
            if is_split and not number:
                self._ask("split", self._id, bundle.origin, bundle.stamps)
            if has_turn and (not is_split or piece.stamps[-1].pieces):
                has_turn = False
                self._ask("end_turn", self._id)
            yield piece

    def stop(self) -> None:
        """Tear down, and wait until the hub knows. Safe from any thread."""
        self._runner.stop()
        self._runner.join()

    def _emit(self, event: Result | WorkerEvent) -> None:
        assert isinstance(event, WorkerEvent)
        if event.permits:  # This comes on the stages' event loop, which must not wait.
            granted = self._hub.send("report", event).future()
            granted.add_done_callback(lambda done: done.exception() or self._runner.submit(done.result()))
            return
        self._has_ended |= event.kind == "ended"
        self._ask("report", event)
        if event.kind != "logged":
            self._has_begun.set()

    def _ask(self, method: str, *args: Any) -> Any:
        try:
            return self._hub.call(method, *args)
        except RayError:
            if method != "join" and not self._has_ended:  # The driver is gone, or takes this worker for dead.
                os._exit(1)
            return None

    def _listen(self) -> None:
        is_stopping = False
        while not self._has_ended:
            if is_stopping := self._ask("heartbeat", self._id, is_stopping):
                self._runner.stop()
        if is_stopping and not self._actor and self._runner.join():  # The driver has no handle to kill it by.
            os._exit(0)


async def examine(context: WorkerContext) -> WorkerEvent | None:
    """For the hub: a worker's "died" event, unless it is alive."""
    look = asyncio.wrap_future(run_on(context.node_id, death_of, context).future())
    while not (await asyncio.wait([look], timeout=LOOK_S))[0]:
        if silent_nodes([context.node_id]):
            return context.event("died")
    try:
        death: WorkerEvent | None = look.result()
    except RayError:  # Its node went with it, and no task is to blame.
        return context.event("died")
    return death
