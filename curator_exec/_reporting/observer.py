"""Tells the user what a run is doing."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable, Collection, Sequence

from curator_exec._model.errors import SpecError
from curator_exec._reporting import logs
from curator_exec._reporting.formatting import printable
from curator_exec._reporting.gauges import Gauge, gauges
from curator_exec._reporting.records import RunRecord
from curator_exec._reporting.terminal import Terminal
from curator_exec._reporting.workers import LiveWorkers
from curator_exec._util import secrets
from curator_exec._worker.messages import LogLine
from curator_exec.storage import Location

_FRAME_S = 0.25
_PUBLISH_S = 1.0
_JOIN_TIMEOUT_S = 5
_SHORTEST_GAP_S, _LONGEST_GAP_S = 30.0, 300.0  # Between plain lines, which thin out as a run gets older.


class Observer:
    """Follows one run. The driver calls it from its own thread.

    That thread can be busy for long, in a stage, a barrier or a stream's consumer, so progress has its own.
    The views are imported on use, as a short run needs none.

    Args:
        streaming: The caller's code runs meanwhile and may print, so live lines need `progress=True`.
    """

    def __init__(
        self,
        result: RunRecord,
        *,
        progress: bool | None,
        report: str | os.PathLike[str] | None,
        streaming: bool = False,
    ) -> None:
        self.report: Location | None = None
        """Where the report will go."""
        if report is not None:
            from curator_exec._reporting.arguments import described
            from curator_exec._reporting.saving import checked_path

            self.report = checked_path(report)
            if result._spec and self.report.name.lower().endswith(".json"):
                result._described = described(result._spec)  # Before the stages' hooks add to their state.
        for stage in result._spec.stages if result._spec else ():
            secrets.remember_stage(stage.stage)
        self._result, self._wants_table = result, progress is True
        self._terminal, self._live = Terminal(), LiveWorkers(result)
        self._began, self._next_publish = time.monotonic(), 0.0
        self._wrote_lines = self._publishing_failed = False
        self._closed = threading.Event()
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(logs.watching(self._terminal.erase))
        live = self._terminal.size() is not None and (self._wants_table or not streaming)
        self._thread = threading.Thread(
            target=self._watch, args=(live,), name="curator-exec-progress", daemon=True
        )
        if progress is not False:
            self._thread.start()
        atexit.register(self.close)  # A stream that is never closed gets its report while imports still work.

    def update(self, publish: Callable[[Sequence[Gauge]], None]) -> None:
        """The result has new figures. Called a few times a second, and once more when the workers are gone."""
        alive, now = self._live.alive(), time.monotonic()
        if now >= self._next_publish or not alive:
            self._next_publish = now + _PUBLISH_S
            try:
                publish(gauges(self._result, alive))
            except Exception as error:
                if not self._publishing_failed:
                    self._publishing_failed = True
                    self._warn(f"metrics could not be published: {error!r}")

    def relay(self, line: LogLine) -> None:
        """Forward a line that a stage printed or logged."""
        if line.channel in ("stdout", "stderr"):
            self._terminal.print(logs.tagged(line.stage, line.text), stdout=line.channel == "stdout")
        else:
            logs.emit(line)
            self._terminal.redraw()

    def tell(self, text: str) -> None:
        """Print a message for the user, whatever the progress setting."""
        self._terminal.print("curator-exec: " + printable(secrets.hidden(text), keep="\n"))

    def check_rows(self, writers: Collection[str], *, collected: bool) -> None:
        """Every task has ended: warn of the stages that dropped all their rows."""
        if any(not stats.rows_out for stats in self._result.stages.values()):
            from curator_exec._reporting.funnel import emptied

            for warning in emptied(self._result, writers, collected=collected):
                self._warn(warning)

    def close(self) -> None:
        """The run has ended, in whatever way."""
        if self._closed.is_set():
            return
        self._closed.set()
        atexit.unregister(self.close)
        self._undo.close()
        # The garbage collector may close an abandoned stream on that very thread.
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_TIMEOUT_S)
        self._terminal.show(())
        result = self._result
        if result.status == "running":
            result.status, result.seconds = "stopped", time.monotonic() - self._began
        if self.report:
            self._save(self.report)
        if self._wants_table or self._wrote_lines or result.failures:
            self._print_summary()

    def _save(self, path: Location) -> None:
        from curator_exec._reporting.saving import save

        try:
            save(self._result, path)
        except (OSError, SpecError) as error:
            # Raising would cost the caller the outputs, or hide the run's own error.
            reason = getattr(error, "strerror", None) or error
            self._warn(f"the report could not be written to {path}: {reason}")

    def _print_summary(self) -> None:
        from curator_exec._reporting.table import headline, skipped_tasks, summary

        result = self._result
        if self._wants_table and (result.status != "failed" or result._workers):
            size = self._terminal.size()
            self._terminal.print(secrets.hidden(summary(result, size.columns if size else None)))
            return
        if self._wrote_lines:
            self.tell(headline(result))
        if skipped := skipped_tasks(result):
            self.tell(skipped)

    def _warn(self, text: str) -> None:
        self._result.notes.append(text)
        self.tell(text)

    def _watch(self, live: bool) -> None:
        if self._closed.wait(_FRAME_S):
            return
        from curator_exec._reporting.progress import Progress

        progress, next_line = Progress(self._result), _SHORTEST_GAP_S
        while not self._closed.wait(_FRAME_S):
            now = time.monotonic() - self._began
            if live and (size := self._terminal.size()):
                self._terminal.show(progress.frame(now, size.columns - 1, size.lines - 2))
            elif now >= next_line:
                self.tell(progress.line(now))
                self._wrote_lines = True
                next_line = now + min(max(now / 2, _SHORTEST_GAP_S), _LONGEST_GAP_S)
            else:
                progress.rows(now)
        self._terminal.show(())
