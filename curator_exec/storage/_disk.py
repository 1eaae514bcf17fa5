"""Files on a local or mounted disk. The system is called directly, since fsspec knows no modes and no fsync."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from curator_exec._model.errors import SpecError
from curator_exec.storage._location import Entry, Location, T, U

_TRUST_VARIABLE = "CURATOR_EXEC_TRUST_STORAGE"


class OnDisk(Location):
    """A location on a disk."""

    __slots__ = ()
    _is_url = False

    @property
    def local(self) -> str:
        return self.path

    @property
    def request_bytes(self) -> int:
        return 1 << 20

    def resolved(self) -> str:
        return os.path.realpath(self.path)

    def info(self) -> Entry | None:
        return _entry(self.path)

    def list(self) -> dict[str, Entry]:
        found = ((name, _entry(os.path.join(self.path, name))) for name in sorted(self._names()))
        return {name: entry for name, entry in found if entry}

    def _names(self) -> Iterable[str]:
        try:
            return os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return ()

    def walk(self, enter: Callable[[str], bool] | None = None) -> Iterator[Entry]:
        return _walk(self.path, enter or bool, frozenset())

    def glob(self, pattern: str) -> Iterator[Entry]:
        found = glob.glob(os.path.join(glob.escape(self.path), pattern), recursive=True)
        return filter(None, map(_entry, sorted(map(os.path.normpath, found))))

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        with open(self.path, "rb") as file:
            return _range(file, start, stop)

    def read_trusted(self, start: int = 0, stop: int | None = None) -> bytes:
        with open(self.path, "rb") as file:
            self._check_trusted(os.fstat(file.fileno()))  # The very file that is read, whatever was renamed.
            return _range(file, start, stop)

    def check_trusted(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._check_trusted(os.stat(self.path))

    def _check_trusted(self, status: os.stat_result) -> None:
        if status.st_uid not in (os.geteuid(), 0):
            fault, remedy = f"belongs to another user (uid {status.st_uid})", "Use a folder of your own"
        elif status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and _is_shared(status.st_gid)):
            fault = f"is writable by other users (its mode is {stat.filemode(status.st_mode)})"
            remedy = "Use a new folder or, if nobody has changed this one, run `chmod -R go-w` on it"
        else:
            return
        if os.environ.get(_TRUST_VARIABLE) != "1":
            raise SpecError(
                f"{self} {fault}, so nothing is unpickled from it: a pickle can run any code. {remedy}. "
                f"If you trust all who can write there, set {_TRUST_VARIABLE}=1 on every node"
            )

    @contextlib.contextmanager
    def open(self, *, expect: Entry | None = None, read_ahead: int | None = None) -> Iterator[IO[bytes]]:
        def check() -> None:
            if expect:
                status = os.fstat(file.fileno())
                self._check_same(
                    expect, status.st_size, same_version=str(status.st_mtime_ns) == expect.version
                )

        with open(self.path, "rb") as file:
            check()
            yield file
            check()

    @contextlib.contextmanager
    def publish(
        self, *, sync: bool = False, exclusive: bool = False, scratch: Location | None = None
    ) -> Iterator[IO[bytes]]:
        self.parent.make_folder()
        partial = OnDisk(f"{(scratch or self.parent).path}/.curator-exec-{os.urandom(8).hex()}.partial")
        mode = 0o600 if self.private_root else 0o666
        try:
            with open(partial.path, "wb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
                self._pass_mode_to(partial)
                yield file
            if sync:
                _sync(partial.path)
            partial._rename(self, exclusive)
            if sync:
                with contextlib.suppress(OSError):  # Some file systems cannot do this for a folder.
                    _sync(self.parent.path)
        except BaseException:
            partial.remove()
            raise

    def move_to(self, target: Location, *, exclusive: bool = False) -> None:
        assert isinstance(target, OnDisk)
        target.parent.make_folder()
        target._pass_mode_to(self)
        self._rename(target, exclusive)

    def _pass_mode_to(self, successor: Location) -> None:
        if self.private_root:
            return
        with contextlib.suppress(FileNotFoundError, PermissionError):  # Some mounts have no modes.
            status = os.stat(self._mode_from or self.path)
            os.chmod(successor.path, stat.S_IMODE(status.st_mode))
            os.chown(successor.path, -1, status.st_gid)

    def _rename(self, target: Location, exclusive: bool) -> None:
        if exclusive:
            try:
                os.link(self.path, target.path)
            except OSError:  # The name is taken, or this file system has no hard links.
                if os.path.lexists(target.path):
                    raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target.path) from None
            else:
                self.remove()
                return
        os.replace(self.path, target.path)

    def make_folder(self) -> None:
        if not os.path.isdir(self.path):
            self.parent.make_folder()
            is_private = self.private_root and f"{self.path}/".startswith(f"{self.private_root}/")
            os.makedirs(self.path, 0o700 if is_private else 0o777, exist_ok=True)

    def check_writable(self) -> None:
        if not os.path.lexists(self.path):
            self.parent.check_writable()
        elif not os.path.isdir(self.path):
            raise NotADirectoryError(f"{self} is a file, not a folder")
        elif not os.access(self.path, os.W_OK | os.X_OK):
            raise PermissionError(f"{self} is not writable")

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)

    def remove_tree(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.path)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    def map(self, action: Callable[[T], U], items: Iterable[T]) -> tuple[U, ...]:
        return tuple(map(action, items))


def _entry(path: str) -> Entry | None:
    try:
        status = os.stat(path)
    except OSError as error:
        if os.path.islink(path):
            return Entry(path, 0, "", problem=f"cannot be read: {error.strerror}")
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return None
        raise
    is_folder = stat.S_ISDIR(status.st_mode)
    problem = "" if is_folder or stat.S_ISREG(status.st_mode) else "is a pipe or a device, not a file"
    inode = (status.st_dev, status.st_ino) if status.st_ino else None
    return Entry(path, status.st_size, str(status.st_mtime_ns), is_folder, inode, problem)


def _walk(folder: str, enter: Callable[[str], bool], above: frozenset[str]) -> Iterator[Entry]:
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        with os.scandir(folder) as scan:
            paths = [f"{item.path}/" if item.is_dir() else item.path for item in scan]
    except (FileNotFoundError, NotADirectoryError):
        return
    for path in sorted(paths):
        if not path.endswith("/"):
            if entry := _entry(path):
                yield entry
        elif enter(os.path.basename(path[:-1])):
            yield from _walk(path[:-1], enter, above | {real})


def _range(file: IO[bytes], start: int, stop: int | None) -> bytes:
    file.seek(start)
    return file.read(-1 if stop is None else stop - start)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_shared(group_id: int) -> bool:
    """False for the group that many systems give each user alone, along with a umask of 002."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(group_id), pwd.getpwuid(os.geteuid())
    except KeyError:
        return True
    return group.gr_name != user.pw_name or bool(set(group.gr_mem) - {user.pw_name})
