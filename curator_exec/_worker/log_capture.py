"""Catches what stages print and log, and tags it with the stage."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TextIO

from curator_exec._authoring.context import active
from curator_exec._worker.messages import LogLine

_listener: ContextVar[LogCapture | None] = ContextVar("listener")


class _Tap:
    """Stands in for stdout or stderr. What is written outside a stage goes straight through."""

    def __init__(self, stream: TextIO, channel: str) -> None:
        self.stream, self._channel = stream, channel

    def write(self, text: str) -> int:
        logs = _listener.get(_Taps.whole_process)
        return logs.write(self._channel, text) if logs else self.stream.write(text)

    def isatty(self) -> bool:
        return not _listener.get(_Taps.whole_process) and self.stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class _Taps:
    """The process has one pair of streams, so all who listen share one pair of taps."""

    lock, users = threading.Lock(), 0
    whole_process: LogCapture | None = (
        None  # In a worker's own process, threads that a stage starts count too.
    )

    @classmethod
    def change_users(cls, change: int) -> None:
        with cls.lock:
            cls.users += change
            for channel in ("stdout", "stderr"):
                stream = getattr(sys, channel)
                if cls.users and not isinstance(stream, _Tap):
                    setattr(sys, channel, _Tap(stream, channel))
                elif not cls.users and isinstance(stream, _Tap):
                    setattr(sys, channel, stream.stream)


def running_stage() -> str | None:
    """The name of the stage whose code this thread is running, if any."""
    return logs.speaker if (logs := _listener.get(None)) else None


class LogCapture:
    """Passes each line to `sink`. With `own_process`, loguru's messages are redirected there too."""

    def __init__(self, sink: Callable[[LogLine], None], *, own_process: bool) -> None:
        self.stage = ""
        self._sink, self._wants_loguru = sink, own_process
        self._partial: dict[
            tuple[str, int], str
        ] = {}  # By thread, so that the lines of concurrent calls stay whole.
        if own_process:
            _Taps.whole_process = self

    @property
    def speaker(self) -> str:
        """The stage that this thread runs."""
        return (call.stage if (call := active.call) else "") or self.stage

    def write(self, channel: str, text: str) -> int:
        """Take in what a stage has printed. Of a progress bar, only the last state is kept."""
        key = channel, threading.get_ident()
        *lines, partial = (self._partial.pop(key, "") + text).split("\n")
        if partial := partial.rstrip("\r").rpartition("\r")[2]:
            self._partial[key] = partial
        for line in lines:
            self._pass_on(LogLine(self.speaker, channel, line.rstrip("\r").rpartition("\r")[2]))
        return len(text)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Catch what is printed inside the block, and in the asyncio tasks that it starts."""
        if self._wants_loguru and "loguru" in sys.modules:
            self._wants_loguru = False
            logger = sys.modules["loguru"].logger
            with contextlib.suppress(ValueError):
                logger.remove(0)  # The default handler, which would repeat each message on stderr.
            logger.add(self._logged, level=0, format="{message}")
        token = _listener.set(self)
        _Taps.change_users(1)
        try:
            yield
        finally:
            _Taps.change_users(-1)
            for key in list(self._partial):
                if partial := self._partial.pop(key, ""):
                    self._pass_on(LogLine(self.speaker, key[0], partial))
            _listener.reset(token)

    def _pass_on(self, line: LogLine) -> None:
        token = _listener.set(None)  # The sink may print, and must not be heard again.
        try:
            self._sink(line)
        finally:
            _listener.reset(token)

    def _logged(self, message: Any) -> None:
        record = message.record
        trace = "".join(traceback.format_exception(*record["exception"])) if record["exception"] else ""
        level, text = record["level"], f"{record['message']}\n{trace}".rstrip()
        self._sink(LogLine(self.speaker, level.name, text, level.no))
