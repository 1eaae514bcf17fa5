"""Passes large messages through mapped files, in shared memory while that has room, or else on disk."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import pickle
import shutil
import weakref
from collections.abc import Sequence
from typing import Any

from curator_exec import BackendError
from curator_exec.backend import Payload

_SPARE_BYTES = 32 * 2**20  # Shared memory that is left to the stages' own libraries.


class StoredPayload(Payload):
    """The handle of a payload in a file."""

    def __init__(self, path: str, node_id: str | None) -> None:
        self._path, self.node_id = path, node_id

    @classmethod
    def of(cls, payload: Payload, folders: Sequence[str], node_id: str) -> StoredPayload:
        """Store `payload`."""
        return cls(write(folders, pack(payload)), node_id)

    def owned(self) -> StoredPayload:
        """In the driver: have the file deleted when the scheduler lets go of this handle."""
        weakref.finalize(self, remove, self._path).atexit = False
        return self

    def load(self) -> Payload:
        payload: Payload = read(self._path)
        return payload

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredPayload, (self._path, self.node_id)


def pack(value: object) -> list[Any]:
    """The pickle of `value`, followed by its large buffers, which are not copied."""
    buffers: list[pickle.PickleBuffer] = []
    return [pickle.dumps(value, 5, buffer_callback=buffers.append), *(buffer.raw() for buffer in buffers)]


def write(folders: Sequence[str], parts: Sequence[Any]) -> str:
    """Store what `pack` gave in the first of `folders` that has room. Returns the file's path."""
    sizes = [len(part) for part in parts]
    header = pickle.dumps(sizes)
    for folder in folders:
        path = os.path.join(folder, os.urandom(8).hex())
        try:
            if folder == folders[-1] or shutil.disk_usage(folder).free >= 2 * sum(sizes) + _SPARE_BYTES:
                with open(path, "wb") as file:  # Not mapped, so that a full disk is an error and no SIGBUS.
                    file.writelines([header, *parts])
                return path
        except OSError as error:
            remove(path)
            reason, is_full = error.strerror, error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    raise BackendError(
        f"tasks wait between stages in {os.path.dirname(folders[-1])}, which cannot take them ({reason})"
        + ": free some space there, or set TMPDIR to a larger folder" * is_full
    )


def read(path: str) -> Any:
    """The value at `path`, with its large buffers as read-only views of the file. `LookupError` if that has gone."""
    try:
        with open(path, "rb") as file:
            sizes, at = pickle.load(file), file.tell()
            view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except FileNotFoundError as error:
        raise LookupError(path) from error
    parts = []
    for size in sizes:
        parts.append(view[at : at + size])
        at += size
    return pickle.loads(parts[0], buffers=parts[1:])


def remove(path: str) -> None:
    """Delete a stored value. Those who have read it keep their views."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
