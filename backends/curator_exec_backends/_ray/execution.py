"""One set of workers that an engine schedules, as the driver's side of a phase sees it."""

from __future__ import annotations

import abc
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import ray
from ray.exceptions import RayActorError, RayError

from curator_exec.backend import Bundle, Node, StepSpec
from curator_exec_backends._ray.engine_plan import EnginePlan
from curator_exec_backends._ray.liveness import off_silent_nodes
from curator_exec_backends._ray.step_worker import StepWorker, WorkerSpec

_MOST_SOURCE_STARTS = 12  # More than the driver allows for a task's deaths and for failed set-ups together.


@attrs.frozen
class Failed:
    """The engine has given up on an execution."""

    error: str


@attrs.frozen(kw_only=True)
class Launch:
    """What an execution is to run. The three sequences have an entry for each step.

    Attributes:
        nodes: Those that the plans were made for.
        inputs: How many tasks are left to enter, if that is known.
        emit: Takes each bundle that leaves the last step, or `Failed`. Safe from any thread.
    """

    name: str
    steps: Sequence[StepSpec]
    plans: Sequence[EnginePlan]
    workers: Sequence[WorkerSpec]
    nodes: Sequence[Node]
    inputs: int | None
    emit: Callable[[object], None]

    def useful_workers(self) -> Iterator[int]:
        """For each step, the most workers worth starting. An unsized one needs no more than it gets calls."""
        tasks = self.inputs
        for step in self.steps:
            is_known = tasks is not None and not step.settings.sizing
            yield max(1, math.ceil((tasks or 0) / step.batch_size)) if is_known else sys.maxsize
            if any(stage.settings.fan_out for stage in step.stages):
                tasks = None


class Execution(abc.ABC):
    """Starts its workers when it is made. The driver calls it from one thread."""

    least_workers: Sequence[int]
    """For each step, the workers that the engine starts at once and keeps."""

    most_workers: Sequence[int]
    """For each step, the workers that the engine may grow to."""

    @abc.abstractmethod
    def submit(self, bundle: Bundle | ray.ObjectRef[Bundle]) -> None:
        """Queue a bundle for the first step. A source's outputs come as references."""

    @abc.abstractmethod
    def close(self, *, abort: bool) -> None:
        """Let go of the workers, which have torn down. With `abort`, bundles may still be under way."""


@attrs.frozen
class SourceOutputs:
    """What a source gave: the bundles that go back to the driver, and the references to those that go on."""

    returning: Sequence[Bundle]
    onward: Sequence[ray.ObjectRef[Bundle]]
    tasks: int


class CuratorSource:
    """The actor that calls a source stage."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._worker = StepWorker(spec)

    def process(self, bundle: Bundle) -> Iterator[Any]:
        """The returning bundles and the number of outputs, and then each other bundle as an object of its own."""
        pieces = list(self._worker.stream(bundle))
        yield [piece for piece in pieces if piece.returning], sum(len(piece.ids) for piece in pieces)
        for piece in pieces:
            if not piece.returning:
                yield piece


class SourceExecution(Execution):
    """A source stage is called once, so it gets a plain actor, whose room then goes to the other steps."""

    least_workers = most_workers = (1,)

    def __init__(self, launch: Launch) -> None:
        self._launch, self._closed, self._lock = launch, False, threading.Lock()
        self._actor = self._new_actor()

    def submit(self, bundle: Bundle | ray.ObjectRef[Bundle]) -> None:
        threading.Thread(target=self._call, args=(bundle,), name="curator-exec-source", daemon=True).start()

    def close(self, *, abort: bool) -> None:
        with self._lock:
            self._closed = True
            ray.kill(self._actor)

    def _new_actor(self) -> Any:
        options = off_silent_nodes(self._launch.plans[0].options).as_arguments()
        return ray.remote(**options)(CuratorSource).remote(self._launch.workers[0])

    def _call(self, bundle: Bundle | ray.ObjectRef[Bundle]) -> None:
        for _ in range(_MOST_SOURCE_STARTS):
            try:
                stream = self._actor.process.remote(bundle)
                ray.get(stream.completed())
                first, *onward = stream
                returning, tasks = ray.get(first)
            except RayError as error:
                failure = Failed(str(error))
                with self._lock:
                    if self._closed or not isinstance(error, RayActorError | ray.exceptions.OutOfMemoryError):
                        break
                    self._actor = self._new_actor()
            else:
                self._launch.emit(SourceOutputs(returning, onward, tasks))
                return
        self._launch.emit(failure)
