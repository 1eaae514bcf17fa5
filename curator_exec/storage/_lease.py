"""Keeps other processes out of a place, on any disk or store, without file locks.

A lease is a small file that names its holder and says until when it holds. It is made with an exclusive write,
and renewed by a thread. It ends when it is removed, when its time has passed, or when its holder is known to be
dead. The machines' clocks must agree to within half of `_LASTS_S`.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Iterator

import attrs

from curator_exec._model.errors import BackendError, SpecError
from curator_exec._model.shard import Shard
from curator_exec.storage._location import Location

FOLDER_LEASE = ".curator-exec-lock"
"""The name of the lease that a run holds on each of its output folders."""

_FORMAT = 2
_LASTS_S = 60.0
_RENEWED_EVERY_S = 5.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0
_OWNER = ".curator-exec-owner"
_held: dict[str, Lease] = {}  # This process's leases, by token.


@attrs.frozen
class _Holder:
    """What a lease's file says. A file that cannot be understood has no holder, and its time has passed."""

    token: str = ""
    host: str = ""
    pid: int = 0
    until: float = 0
    machine: str = ""
    takes_turns: bool = False

    @classmethod
    def of(cls, file: Location) -> _Holder | None:
        try:
            stored = json.loads(file.read())
            return cls(**{name: stored[name] for name in attrs.fields_dict(cls) if name in stored})
        except FileNotFoundError:
            return None
        except (TypeError, ValueError):
            return cls()

    def is_alive(self) -> bool | None:
        """Whether the process exists. None if it is on another machine."""
        if self.host != socket.gethostname() or self.machine not in ("", _machine()):
            return None
        if self.pid == os.getpid():  # The number may have been reused, as in a container that was restarted.
            return self.token in _held
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/stat", "rb") as status:
            return status.read().rpartition(b") ")[2][:1] != b"Z"  # Killed, but not yet reaped.
        return True

    def has_ended(self) -> bool:
        return self.until < time.time() or self.is_alive() is False


def _machine() -> str:
    """Equal for the processes that can see each other's ids. Containers may share a host name and not those."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return ""


class Lease:
    """A lease that this process has taken. Call `check` before each write that the lease protects."""

    def __init__(self, file: Location, what: str, *, takes_turns: bool = False) -> None:
        self._file, self._what, self._token = file, what, os.urandom(8).hex()
        self._takes_turns = takes_turns
        self._until, self._is_lost, self._renewing = 0.0, False, threading.Lock()

    @property
    def proof(self) -> tuple[Location, str]:
        """The lease's file, and a text in it that no other lease has."""
        return self._file, self._token

    def check(self) -> None:
        """Raise `BackendError` if the lease is lost. It asks the store only if a renewal is overdue."""
        if self._is_lost or self._until - time.time() < _LASTS_S / 2:
            self.confirm()

    def confirm(self) -> None:
        """Renew the lease now. Raise `BackendError` if it is lost, or cannot be renewed."""
        with self._renewing:
            try:
                self._is_lost = self._is_lost or not self._is_ours(self._file)
                if not self._is_lost:
                    self._write(self._file)
            except OSError as error:
                raise BackendError(f"the lease on {self._what} cannot be renewed: {error}") from error
        if self._is_lost:
            raise BackendError(
                f"this run has lost its lease on {self._what}, so it stops: it was suspended or cut off for "
                f"over {_LASTS_S:.0f} s and another run took over, or {self._file} was removed"
            )

    def _is_ours(self, file: Location) -> bool:
        holder = _Holder.of(file)
        return holder is not None and holder.token == self._token

    def _write(self, file: Location, *, exclusive: bool = False) -> None:
        until = time.time() + _LASTS_S
        holder = _Holder(self._token, socket.gethostname(), os.getpid(), until, _machine(), self._takes_turns)
        file.write(json.dumps({"format": _FORMAT, **attrs.asdict(holder)}).encode(), exclusive=exclusive)
        self._until = holder.until

    def _try(self, file: Location) -> _Holder | None:
        """Take `file` if it is free, or if its lease has ended. Otherwise, return its holder."""
        while True:
            if (holder := _Holder.of(file)) is None:
                with contextlib.suppress(FileExistsError):
                    self._write(file, exclusive=True)
            elif holder.token == self._token:
                return None
            elif not holder.has_ended():
                return holder
            else:
                # Of the processes that find it ended, only the one that holds a second lease replaces it.
                succession = file.parent / f"{file.name}.next"
                if rival := self._try(succession):
                    return rival
                if _Holder.of(file) == holder:
                    self._write(file)
                succession.remove()

    def _take(self) -> None:
        first, pause_s = None, _FIRST_PAUSE_S
        while holder := self._try(self._file):
            wait = self._takes_turns and holder.takes_turns
            # A holder on another machine may have been killed. Only a renewal shows that it was not.
            if not wait and (holder.is_alive() or holder != (first := first or holder)):
                raise SpecError(
                    f"another run is writing to {self._what} (process {holder.pid} on {holder.host}): "
                    "wait for it, or choose another path"
                )
            if holder is first:
                from loguru import logger

                left = holder.until - time.time()
                logger.info(
                    "{} is held by a run on {}: waiting up to {:.0f} s", self._what, holder.host, left
                )
            time.sleep(pause_s * os.urandom(1)[0] / 255)  # Many that wait then ask at different moments.
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _renew_until(self, ended: threading.Event) -> None:
        while not ended.wait(_RENEWED_EVERY_S):
            with contextlib.suppress(BackendError):  # `check` reports it, if it lasts.
                self.confirm()

    def _release(self) -> None:
        with contextlib.suppress(OSError):  # It then ends by itself.
            if self._is_ours(self._file):
                self._file.remove()


@contextlib.contextmanager
def lease(file: Location, *, what: str = "", wait: bool = False) -> Iterator[Lease]:
    """Hold the lease that is kept in `file`, for the length of the block.

    The lease of a process that was killed ends at once for others on its machine. On other machines it ends
    within a minute, and they wait for that.

    Args:
        what: What it protects, for messages. By default, the file's folder.
        wait: Take turns with the others that pass this. Any other live holder makes it raise `SpecError`.
    """
    taken = Lease(file, what or str(file.parent), takes_turns=wait)
    with contextlib.ExitStack() as stack:
        _held[taken._token] = taken
        stack.callback(_held.pop, taken._token)
        try:
            taken._take()
        except OSError as error:
            raise SpecError(f"cannot write to {taken._what}: {error}") from error
        stack.callback(taken._release)
        ended = threading.Event()
        renewer = threading.Thread(
            target=taken._renew_until, args=(ended,), name="curator-exec-lease", daemon=True
        )
        renewer.start()
        stack.callback(renewer.join)
        stack.callback(ended.set)
        yield taken


def folder_lease(folder: Location, shard: Shard | None = None) -> Location:
    """The file of the lease that a run holds on an output folder. Each shard has its own."""
    return folder / (f"{FOLDER_LEASE}.{shard.label}" if shard else FOLDER_LEASE)


def held_lease(file: Location) -> Lease | None:
    """The lease in `file`, if this process has taken it."""
    newest_first = reversed(list(_held.values()))
    return next((held for held in newest_first if held._file.path == file.path and held._until), None)


@contextlib.contextmanager
def temporary(folder: Location) -> Iterator[Location]:
    """Make `folder`, and remove it afterwards. Those beside it that killed processes left are removed first.

    The folders of other machines stay, since their processes may only be suspended.
    """
    for name, entry in folder.parent.list().items():
        with contextlib.suppress(OSError):  # Such as another user's.
            holder = _Holder.of(folder.parent / name / _OWNER) if entry.is_folder else None
            if holder and holder.is_alive() is False:
                (folder.parent / name).remove_tree()
    owner = Lease(folder / _OWNER, str(folder))
    _held[owner._token] = owner
    try:
        owner._write(folder / _OWNER)
        yield folder
    finally:
        del _held[owner._token]
        with contextlib.suppress(OSError):  # The next run tries again.
            folder.remove_tree()
