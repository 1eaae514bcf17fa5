"""What can be done with a file or a folder, wherever it is."""

from __future__ import annotations

import abc
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import IO, Any, ClassVar, NamedTuple, Self, TypeVar

import attrs

from curator_exec._util.urls import masked

T = TypeVar("T")
U = TypeVar("U")

# Two requests fetch a reader's usual span and the line that crosses its end.
REQUEST_BYTES = (4 << 20) + (128 << 10)
ENCODED = ";gzip"
_PASSWORD = re.compile(r"://[^/@]*:[^/]*@")


def shown(path: str) -> str:
    """`path` for a message or a record: without the password that a URL may hold."""
    return masked(path) if _PASSWORD.search(path) else path


class Entry(NamedTuple):
    """A file or a folder that was found.

    Attributes:
        path: Its whole path, spelt like the location that it was found under.
        version: A local file's modification time in nanoseconds, or an object's ETag or hash.
        inode: For a local file: equal for all the names of one file.
        problem: Why it cannot be read as a file, as with a broken link or a pipe. Empty if it can.
    """

    path: str
    size: int
    version: str
    is_folder: bool = False
    inode: tuple[int, int] | None = None
    problem: str = ""

    @property
    def is_encoded(self) -> bool:
        """Whether the store decompresses it on the way, so that `size` is not its length. Read it whole."""
        return self.version.endswith(ENCODED)


class StagedPath(str):
    """The path of a written file that waits to be published. It will move to `final` if the run succeeds.

    Later stages can open it as it is. The run's caller gets `final` instead, once the file is there.
    """

    final: str
    num_rows: int

    def __new__(cls, path: str, final: str = "", num_rows: int = 1) -> Self:
        staged = super().__new__(cls, path)
        staged.final, staged.num_rows = final, num_rows
        return staged


@attrs.frozen(repr=False)
class Location(abc.ABC):
    """A file or a folder, which need not exist. Make one with `locate`. Its failures are `OSError`s.

    Attributes:
        path: An absolute local path or a URL, without a trailing slash.
        options: What fsspec is given for a URL.
        private_root: The files that are made here, and the folders from this one down, are for their owner
            alone. In an object store, the bucket's policy decides instead.
    """

    _is_url: ClassVar[bool]
    path: str
    options: Mapping[str, Any] = attrs.field(factory=dict, hash=False)
    private_root: str | None = None
    _mode_from: str | None = attrs.field(default=None, alias="_mode_from", eq=False)

    def __str__(self) -> str:
        return shown(self.path)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __truediv__(self, name: str) -> Self:
        return attrs.evolve(self, path=f"{self.path.removesuffix('/')}/{name}")

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        """The folder that holds this."""
        return attrs.evolve(self, path=self.path.rpartition("/")[0] or "/")

    def at(self, path: str) -> Location:
        """Another absolute path or URL, with the same options."""
        return kind_of(path)(path, self.options, self.private_root)

    @property
    @abc.abstractmethod
    def local(self) -> str | None:
        """The path, for a library that needs a file on a disk. None for an object."""

    @property
    @abc.abstractmethod
    def request_bytes(self) -> int:
        """How many bytes one read should fetch."""

    @abc.abstractmethod
    def resolved(self) -> str:
        """Text that is equal for all the ways of naming this place. Links are followed."""

    def followed(self) -> Location:
        """Where a link leads, so that a write there leaves the link in place."""
        return self.at(self.resolved()) if self.local else self

    @abc.abstractmethod
    def info(self) -> Entry | None:
        """What is here, if anything. It needs no right to list."""

    @abc.abstractmethod
    def list(self) -> dict[str, Entry]:
        """What is directly in this folder, by name. A folder that does not exist is empty."""

    @abc.abstractmethod
    def walk(self, enter: Callable[[str], bool] | None = None) -> Iterator[Entry]:
        """The files below this folder, in order of path. A disk is read only as far as needed.

        Links are followed, but not round a loop. A folder that cannot be read is an error, not an empty one.

        Args:
            enter: Gets the name of each subfolder, and says whether to look into it.
        """

    @abc.abstractmethod
    def glob(self, pattern: str) -> Iterator[Entry]:
        """The files and folders that match `pattern`, which is relative to this folder, in order of path."""

    @abc.abstractmethod
    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """The file's bytes, or a range of them."""

    @abc.abstractmethod
    def read_trusted(self, start: int = 0, stop: int | None = None) -> bytes:
        """Like `read`, for bytes that will be unpickled. It refuses what `check_trusted` refuses."""

    @abc.abstractmethod
    def check_trusted(self) -> None:
        """Raise `SpecError` if this belongs to another user, or if others may write to it.

        Whoever can write a pickle can run code in the program that loads it. An object store is trusted,
        since its policy cannot be seen from here. So is every disk when CURATOR_EXEC_TRUST_STORAGE is 1,
        which is meant for mounts that show made-up owners and modes.
        """

    @abc.abstractmethod
    def open(
        self, *, expect: Entry | None = None, read_ahead: int | None = None
    ) -> AbstractContextManager[IO[bytes]]:
        """The file, open for reading.

        Args:
            expect: Raise `OSError` unless the file has this size and version.
            read_ahead: Where only a part will be read: how many bytes a request to a store fetches at least.
        """

    @abc.abstractmethod
    def publish(
        self, *, sync: bool = False, exclusive: bool = False, scratch: Location | None = None
    ) -> AbstractContextManager[IO[bytes]]:
        """A file that appears here, whole, when the block ends without an exception. Folders are made.

        A file that it replaces passes its mode on, unless the location is private.

        Args:
            sync: Wait until the file would survive a power cut.
            exclusive: Raise `FileExistsError` rather than replace a file. Of several writers one wins, on a
                disk with hard links and in a store with conditional writes.
            scratch: A folder on the same disk for the unfinished file, which a kill leaves behind. It must
                exist. By default, the file's own.
        """

    def write(
        self, data: bytes, *, sync: bool = False, exclusive: bool = False, scratch: Location | None = None
    ) -> None:
        """`publish` these bytes."""
        with self.publish(sync=sync, exclusive=exclusive, scratch=scratch) as file:
            file.write(data)

    def in_place_of(self, other: Location) -> Self:
        """This location, for a file that will be moved to `other`. It gets that file's mode from the start."""
        return attrs.evolve(self, _mode_from=other.path)

    @abc.abstractmethod
    def move_to(self, target: Location, *, exclusive: bool = False) -> None:
        """Put this file in the place of `target`, as `publish` would. Both are on one disk or in one store."""

    @abc.abstractmethod
    def make_folder(self) -> None:
        """Make this folder and those above it. An object store has none, and no bucket is made."""

    @abc.abstractmethod
    def check_writable(self) -> None:
        """Raise `OSError` if it is plain, without writing, that no file can be made in this folder."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Remove this file, if it is there."""

    @abc.abstractmethod
    def remove_tree(self) -> None:
        """Remove this folder with all that is in it, if it is there."""

    @abc.abstractmethod
    def remove_if_empty(self) -> None:
        """Remove this folder if nothing is in it."""

    @abc.abstractmethod
    def map(self, action: Callable[[T], U], items: Iterable[T]) -> tuple[U, ...]:
        """`action` of each item, in order. For an object store many run at once, to hide its latency."""

    def _check_same(self, expect: Entry, size: int, *, same_version: bool) -> None:
        if size != expect.size:
            raise OSError(f"{self} changed during the run, from {expect.size} to {size} bytes")
        if not same_version:
            raise OSError(
                f"{self} changed during the run: its size is the same, but its modification time or ETag is "
                "not. Run again once nothing writes to it, and let every node see the same file"
            )


def kind_of(path: str) -> type[Location]:
    """The class for `path`. Only this function asks whether a path is a URL."""
    return next(kind for kind in Location.__subclasses__() if kind._is_url == ("://" in path))
