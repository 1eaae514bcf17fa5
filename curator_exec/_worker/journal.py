"""A file on a worker's node that outlives its process: the calls in flight, and what its stages printed."""

from __future__ import annotations

import contextlib
import fcntl
import json
import marshal
import mmap
import os
import sys
import threading
from pathlib import Path

from curator_exec._authoring.context import TaskId
from curator_exec._worker.crashes import CallRecord, Crash
from curator_exec._worker.messages import LogLine

# The file has a header, then a slot for each call that can be in flight, and then the lines.
_SIZE, _LINES_READ, _NUMBER, _STAGE, _HOOK = range(5)  # The header's fields, of eight bytes each.
_SLOT_BYTES = 512
_HOOKS = ("", "setup", "teardown")
_NUMBERED = -1


class Journal:
    """One worker's journal. Writing a call's record makes no system call.

    Args:
        concurrency: Given by the first to open it. Slot 0 is for calls that do not overlap, and this many follow.
    """

    def __init__(self, folder: str, worker_id: str, concurrency: int = 0) -> None:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        self._path, self._lock = Path(folder, f"{worker_id}.journal"), threading.Lock()
        self._file = open(self._path, "a+b", buffering=0)  # noqa: SIM115 (it lives as long as this object)
        if not (size := int.from_bytes(os.pread(self._file.fileno(), 8, 0), sys.byteorder)):
            self._file.truncate(size := (concurrency + 2) * _SLOT_BYTES)
        self._slots = mmap.mmap(self._file.fileno(), size)
        self._header = memoryview(self._slots)[:_SLOT_BYTES].cast("q")
        self._header[_SIZE] = size

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):  # It could not be opened.
            self._file.close()

    def hold(self) -> None:
        """Show others that the worker is alive, until this process ends."""
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def is_held(self) -> bool:
        """Whether another process holds the journal."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return False

    def write(self, slot: int, call: CallRecord | None) -> None:
        """Record the call that is in `slot`, or that none is."""
        data, at = marshal.dumps(tuple(call)) if call else b"\0", (slot + 1) * _SLOT_BYTES
        self._slots[at : at + len(data)] = data

    def write_numbered(self, prefix: TaskId, first: int) -> memoryview:
        """For calls on tasks whose ids share `prefix`. Before each, store the id's number and the stage in the result."""
        self._header[_NUMBER], self._header[_STAGE] = first, 0
        self.write(0, CallRecord(_NUMBERED, prefix))
        return self._header[_NUMBER : _STAGE + 1]

    def write_hook(self, hook: str) -> None:
        """Record that "setup" or "teardown" has begun, or with "" that it has ended. No call is in flight then."""
        self._slots[_SLOT_BYTES::_SLOT_BYTES] = bytes(len(self._slots) // _SLOT_BYTES - 1)
        self._header[_HOOK] = _HOOKS.index(hook)

    def calls(self) -> tuple[CallRecord, ...]:
        """The calls in flight."""
        found = []
        for slot in (n for n, is_used in enumerate(self._slots[_SLOT_BYTES::_SLOT_BYTES], 1) if is_used):
            with contextlib.suppress(ValueError, EOFError, TypeError):  # It is being written.
                call = CallRecord(*marshal.loads(self._slots[slot * _SLOT_BYTES : (slot + 1) * _SLOT_BYTES]))
                if call.stage == _NUMBERED:
                    call = CallRecord(self._header[_STAGE], (*call.task_id, self._header[_NUMBER]))
                found.append(call)
        return tuple(found)

    def crash(self, cause: str, *, timed_out: bool = False) -> Crash:
        """The end of the stages' process, with what it was doing."""
        return Crash(cause=cause, calls=self.calls(), hook=_HOOKS[self._header[_HOOK]], timed_out=timed_out)

    def log(self, line: LogLine) -> None:
        """Keep a line for the user."""
        with contextlib.suppress(OSError):  # A full disk must not fail the stage that printed.
            self._file.write(json.dumps([line.stage, line.channel, line.text, line.level]).encode() + b"\n")

    def unread_lines(self) -> list[LogLine]:
        """The lines that no earlier call has returned."""
        with self._lock:
            start, descriptor = self._header[_SIZE] + self._header[_LINES_READ], self._file.fileno()
            data = os.pread(descriptor, os.fstat(descriptor).st_size - start, start)
            data = data[: data.rfind(b"\n") + 1]
            self._header[_LINES_READ] += len(data)
        lines = []
        for text in data.splitlines():
            with contextlib.suppress(ValueError):  # It was cut short by a death or a full disk.
                lines.append(LogLine(*json.loads(text)))
        return lines

    def remove(self) -> None:
        """Delete the file."""
        self._path.unlink(missing_ok=True)
