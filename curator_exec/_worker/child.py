"""Runs a `Worker` in a child process that can be replaced, for `max_calls`, `timeout_s` and `env`."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from curator_exec._util.processes import die_with_parent, exit_cause
from curator_exec._worker.bundle import Bundle, Result
from curator_exec._worker.callers import HaltedError
from curator_exec._worker.codec import Payload, Spool, size_of
from curator_exec._worker.crashes import Crash
from curator_exec._worker.events import WorkerContext, WorkerEvent
from curator_exec._worker.faults import error_info
from curator_exec._worker.journal import Journal
from curator_exec._worker.messages import Assignment
from curator_exec._worker.rate_limit import Permits
from curator_exec._worker.worker import Message, Worker

_WATCH_INTERVAL_S = 0.02
_EXIT_WAIT_S = 5
_CANCEL_WAIT_S = 1  # How long a worker that cancels calls itself is given to do so.


class ChildWorker:
    """Has the methods of `Worker`. A child that dies or runs past `timeout_s` is reported as "crashed"."""

    def __init__(
        self,
        assignment: Assignment,
        context: WorkerContext,
        emit: Callable[[Message], None],
        env: Mapping[str, str],
    ) -> None:
        self._assignment, self._context, self._emit, self._env = assignment, context, emit, env
        self._journal = Journal(context.folder, context.worker_id)
        self._ended = context.event("ended")
        self._pipe, self._theirs = Pipe()

    def start(self) -> None:
        """Start the child, which sets its stages up."""
        self._journal.write_hook("setup")  # The calls of an earlier child are no longer in flight.
        lifeline, self._lifeline = os.pipe()
        with self._theirs as theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    f"import {__name__} as c; c.serve({theirs.fileno()}, {lifeline})",
                ],
                pass_fds=(theirs.fileno(), lifeline),
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **self._env},
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the driver, which stops workers in order.
            )
        os.close(lifeline)
        self._watcher = threading.Thread(target=self._watch, name="curator-exec-child", daemon=True)
        self._watcher.start()
        self._send((self._assignment, self._context))

    def take(self, message: Bundle | Permits) -> None:
        """Pass a message on."""
        self._send(message)

    def halt(self) -> None:
        """Nothing is needed, as `stop` is never held up by a call."""

    def stop(self) -> WorkerEvent:
        """Interrupt the call under way, have the stages torn down, and wait for the child's end."""
        self._send(None)
        self._watcher.join()
        self._pipe.close()
        return self._ended

    def kill(self) -> None:
        """End the child, and all that it has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # The watcher reports how it died.
            self._pipe.send_bytes(pickle.dumps(message, 5))

    def _watch(self) -> None:
        """Pass on what the child says, until it has ended."""
        spool, payloads, crash = Spool(), list[Payload](), None
        with contextlib.suppress(EOFError, OSError):
            while not crash:
                # A process that the stage forked may keep the pipe open, so the child itself is watched too.
                if not self._pipe.poll(_WATCH_INTERVAL_S):
                    if self._process.poll() is not None and not self._pipe.poll():
                        break
                    crash = self._overdue()
                elif isinstance(message := pickle.loads(self._pipe.recv_bytes()), Payload):
                    payloads.append(spool.hold(message, sum(map(size_of, message.items))))
                elif isinstance(message, WorkerEvent) and message.kind == "ended":
                    self._ended = message
                    self._reap(_EXIT_WAIT_S)
                    return
                else:
                    if isinstance(message, Result):
                        message.replace_large(lambda _: payloads.pop(0))
                        spool = Spool()
                    self._emit(message)
        status = self._reap(0 if crash else _EXIT_WAIT_S)
        self._emit(self._context.event("crashed", crash=crash or self._journal.crash(exit_cause(status))))

    def _overdue(self) -> Crash | None:
        """The timeout to report, if a call has run for too long."""
        settings = self._assignment.settings[0]
        if not (limit := settings.timeout_s):
            return None
        # A call that should have been cancelled is late only if one of those in flight blocks the others.
        latest = time.monotonic() - limit - _CANCEL_WAIT_S * settings.cancels_calls
        crash = self._journal.crash(f"it ran past timeout_s={limit:g}", timed_out=True)
        is_late = any(call.since < latest for call in crash.calls)
        return crash if is_late and crash.calls == self._journal.calls() else None

    def _reap(self, wait_s: float) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(wait_s)
        self.kill()
        os.close(self._lifeline)
        return self._process.wait()


def serve(channel: int, lifeline: int) -> None:
    """The child's main loop. A second thread reads the pipe, so that a stop is heard during a call."""
    die_with_parent(lifeline)
    pipe, sending, inbox = Connection(channel), threading.Lock(), queue.SimpleQueue[Any]()
    assignment, context = pickle.loads(pipe.recv_bytes())

    def emit(message: Message) -> None:
        if isinstance(message, BaseException):
            message = context.event(
                "failed", fault=error_info(assignment.settings[0].name, message), fatal=True
            )
        # Large payloads go one by one, as together they need not fit in memory.
        large = message.take_large() if isinstance(message, Result) else []
        with sending:
            for part in (*large, message):
                pipe.send_bytes(pickle.dumps(part, 5))

    def read() -> None:
        while (message := pickle.loads(pipe.recv_bytes())) is not None:
            inbox.put(message)
        worker.halt()
        inbox.put(None)
        if worker.in_call:
            signal.pthread_kill(main, signal.SIGUSR1)

    def interrupt(*_: object) -> None:
        if worker.in_call:
            raise HaltedError

    worker, main = Worker(assignment, context, emit), threading.get_ident()
    signal.signal(signal.SIGUSR1, interrupt)
    threading.Thread(target=read, daemon=True).start()
    worker.start()
    for message in iter(inbox.get, None):
        worker.take(message)
    emit(worker.stop())
