"""What a backend puts in each of its workers. It is the only way in which a stage gets called."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from curator_exec._model.settings import Settings
from curator_exec._util.machine import DEVICE_VARIABLES, thread_variables
from curator_exec._worker.bundle import Bundle, Result
from curator_exec._worker.crashes import CrashLog
from curator_exec._worker.events import WorkerContext, WorkerEvent
from curator_exec._worker.faults import error_info
from curator_exec._worker.forks import end_forks_with_this_process
from curator_exec._worker.journal import Journal
from curator_exec._worker.messages import Assignment, LogLine
from curator_exec._worker.rate_limit import Permits
from curator_exec._worker.streaming import stream_pieces
from curator_exec._worker.worker import CALL_WAIT_S, Message, Spent, Worker

if TYPE_CHECKING:
    from curator_exec._worker.child import ChildWorker

_LINES_S = 0.5


class _StepPlan(Protocol):
    @property
    def child_process(self) -> bool: ...
    def applied_to(self, settings: Settings) -> Settings: ...


@attrs.define(kw_only=True, eq=False, slots=False)
class StepRunner:
    """One worker of one step. Send a copy to the worker's process, and there call `start`, `submit` and `stop`.

    These three return at once, and are safe from any thread. The stages' hooks and plain calls all run on one
    thread. After a crash that the process survives, the runner sets the stages up again by itself.

    Attributes:
        position: The step's position in its phase.
        batch_sizes: The tasks that one call takes, for each step of the phase.
        echo: Given when the process is the caller's own. It gets what the stages print.
    """

    assignment: Assignment
    position: int
    batch_sizes: tuple[int, ...]
    child_process: bool = False
    echo: Callable[[LogLine], None] | None = None

    def following(self, plan: _StepPlan) -> StepRunner:
        """A copy that takes its settings from `plan`."""
        settings = tuple(map(plan.applied_to, self.assignment.settings))
        assignment = attrs.evolve(self.assignment, settings=settings)
        return attrs.evolve(self, assignment=assignment, child_process=plan.child_process)

    def start(
        self, context: WorkerContext, emit: Callable[[Result | WorkerEvent], None], *, own_thread: bool = True
    ) -> None:
        """Set the stages up. `emit` gets all results and events, from any thread, and must pass them on in order.

        Without `own_thread`, nothing happens until you call `serve`.
        """
        self._context, self._emit = context, emit
        self._journal = Journal(context.folder, context.worker_id, self.assignment.settings[0].concurrency)
        self._journal.hold()
        self._requests: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._worker: Worker | ChildWorker | None = None
        self._crashes, self._unanswered = CrashLog(), set[int]()
        self._streams: dict[int, queue.SimpleQueue[Result]] = {}
        self._stream_origins = itertools.count(-1, -1)
        self._is_stopping = self._is_busy = self._is_spent = False
        self._tearing_down, self._ended = threading.Lock(), threading.Event()
        self._requests.put(self._start_worker)
        if self.child_process or not self.echo:
            threading.Thread(target=self._relay_lines, name="curator-exec-lines", daemon=True).start()
        if own_thread:
            threading.Thread(target=self.serve, name="curator-exec-stage", daemon=True).start()

    def serve(self, *, wait: bool = True) -> bool:
        """Work on this thread until the runner has ended. Without `wait`, do one thing, and say if there was any."""
        if wait and "asyncio" in sys.modules and threading.current_thread() is not threading.main_thread():
            asyncio = sys.modules["asyncio"]  # Python gives only the main thread a loop of its own accord.
            asyncio.set_event_loop(asyncio.new_event_loop())
        while not self._ended.is_set() and (wait or not self._requests.empty()):
            request, self._is_busy = self._requests.get(), True
            try:
                request()
            except BaseException as error:
                if self.echo and isinstance(error, KeyboardInterrupt):
                    raise
                fault = error_info(self.assignment.settings[0].name, error)
                self._heard(self._worker, self._context.event("failed", fault=fault, fatal=True))
            finally:
                self._is_busy = False
            if not wait:
                return True
        return False

    def submit(self, message: Any) -> None:
        """Take a bundle, or permits. Each bundle gets one or more `Result`s, unless the runner ends first.

        A stored payload is loaded on the calling thread, so that this can overlap with the stage's work.
        """
        if isinstance(message, Bundle):
            try:
                message = attrs.evolve(message, payload=message.payload.load())
            except LookupError:
                self._pass_on(Result(origin=message.origin, inputs_lost=True))
                return
        self._requests.put(functools.partial(self._take, message))

    def stream(self, bundle: Bundle) -> Iterator[Bundle]:
        """For an engine that moves bundles from step to step: submit `bundle`, and yield all that comes of it.

        Each piece must reach the next step, and in the end the driver. A bundle for another step is passed on as
        it is. Several threads may stream at once. After `stop`, nothing more comes.
        """
        if not self.takes(bundle):
            return iter([bundle])
        pieces = stream_pieces(bundle, self._results, self.batch_sizes, keeps=not self.assignment.discards)
        # A call may have failed only because of the teardown beside it.
        return itertools.takewhile(lambda _: not self._is_stopping, pieces)

    def takes(self, bundle: Bundle) -> bool:
        """Whether `bundle` is for this step."""
        return bundle.step == self.position and not bundle.returning

    def stop(self) -> None:
        """Tear the stages down, even during a call. The last event is "ended"."""
        if self._is_stopping:
            return
        self._is_stopping = True
        if worker := self._worker:
            worker.halt()
        self._requests.put(self._end)
        if self._is_busy:
            threading.Thread(target=self._end_beside_a_call, name="curator-exec-stop", daemon=True).start()

    def join(self, timeout_s: float | None = None) -> bool:
        """Wait until the runner has ended, and say whether it has."""
        return self._ended.wait(timeout_s)

    def kill(self) -> None:
        """End the child process, if there is one, without teardown."""
        self._is_stopping = True
        if worker := self._worker:
            worker.kill()
        self._ended.set()
        self._requests.put(lambda: None)

    def _start_worker(self) -> None:
        settings, context = self.assignment.settings[0], self._context
        if self._is_stopping:
            return
        env = dict(settings.env)
        if not self.echo:
            devices = {
                name: ",".join(context.devices.get(kind, ())) for kind, name in DEVICE_VARIABLES.items()
            }
            if cores := context.devices.get("neuron_cores"):
                devices["NEURON_RT_NUM_CORES"] = str(len(cores))
            env = {**thread_variables(settings.resources.cpus), **devices, **env}
        emit: Callable[[Message], None] = lambda message: self._heard(worker, message)  # noqa: E731
        worker: Worker | ChildWorker
        if self.child_process:
            from curator_exec._worker import child

            worker = child.ChildWorker(self.assignment, context, emit, env)
        else:
            if not self.echo:
                os.environ.update(env)
                end_forks_with_this_process()
            worker = Worker(self.assignment, context, emit, self.echo)
        self._worker = worker
        worker.start()

    def _take(self, message: Bundle | Permits) -> None:
        if isinstance(message, Bundle):
            self._unanswered.add(message.origin)
            if crashes := self._crashes.about(message.ids):
                message = attrs.evolve(message, crashes=tuple(dict.fromkeys([*message.crashes, *crashes])))
            if not self._worker:
                self._start_worker()
        if self._worker and not self._is_stopping:
            self._worker.take(message)

    def _heard(self, worker: Worker | ChildWorker | None, message: Message) -> None:
        """Takes all that a worker emits. The request to replace it is queued before anyone can react to the news."""
        if isinstance(message, BaseException):
            self._requests.put(functools.partial(self._raise, message))
            return
        if isinstance(message, Spent) or (
            isinstance(message, WorkerEvent) and (message.crash or message.fault)
        ):
            self._requests.put(functools.partial(self._retire, worker, message))
        if isinstance(message, WorkerEvent) and message.crash:
            self._crashes.add(message.crash)
        if not isinstance(message, Spent):
            self._pass_on(message)

    def _raise(self, error: BaseException) -> None:
        if not self._is_stopping:
            raise error

    def _retire(self, worker: Worker | ChildWorker | None, why: Spent | WorkerEvent) -> None:
        """Stop a worker that can take no more. The next bundle starts another, if this process may have one."""
        if worker is not self._worker:
            return
        if isinstance(why, WorkerEvent) and why.fatal:
            self.stop()
        elif why == Spent() and not self.child_process:
            self._is_spent = True
            self.stop()
        else:
            with self._tearing_down:
                if (event := self._stop_worker()).fault:
                    self._heard(None, attrs.evolve(event, kind="failed"))
            for origin in list(self._unanswered):
                self._pass_on(Result(origin=origin))
            if why == Spent(needs_main_thread=True):
                self.child_process = True
                self._start_worker()

    def _stop_worker(self) -> WorkerEvent:
        worker = self._worker
        event = worker.stop() if worker else self._context.event("ended")
        self._worker = None
        return event

    def _end(self) -> None:
        with self._tearing_down:
            if not self._ended.is_set():
                event = self._stop_worker()
                self._pass_on(attrs.evolve(event, spent=self._is_spent))
                self._journal.remove()
                self._ended.set()
        for origin, results in list(self._streams.items()):
            results.put(Result(origin=origin))

    def _end_beside_a_call(self) -> None:
        if not self._ended.wait(CALL_WAIT_S) and self._is_busy:
            self._end()

    def _results(self, bundle: Bundle) -> Iterator[Result]:
        origin = next(self._stream_origins)
        results = self._streams[origin] = queue.SimpleQueue()
        try:
            self.submit(attrs.evolve(bundle, origin=origin))
            while not self._is_stopping:
                yield (result := results.get())
                if result.is_last:
                    break
        finally:
            del self._streams[origin]

    def _pass_on(self, message: Result | WorkerEvent | None) -> None:
        if lines := self._journal.unread_lines():
            self._emit(self._context.event("logged", lines=lines))
        if isinstance(message, Result) and message.is_last:
            self._unanswered.discard(message.origin)
        if isinstance(message, Result) and message.origin < 0:
            with contextlib.suppress(KeyError):  # Its stream has been closed.
                self._streams[message.origin].put(message)
        elif message:
            self._emit(message)

    def _relay_lines(self) -> None:
        """Pass on what the stages print during long calls."""
        while not self._ended.wait(_LINES_S):
            self._pass_on(None)
