"""Files behind a URL, through fsspec."""

from __future__ import annotations

import contextlib
import errno
import importlib.util
import io
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

from curator_exec._model.errors import SpecError, UnsupportedError
from curator_exec._util.urls import masked
from curator_exec.storage._location import ENCODED, REQUEST_BYTES, Entry, Location, T, U

# These follow the content, so a store gives the same value in a listing and for an open file.
_CONTENT_KEYS = ("ETag", "etag", "generation", "blob_id", "xet_hash")
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "created")
_SAME_SCHEMES = {"s3a": "s3", "gcs": "gs", "az": "abfs", "abfss": "abfs"}
_REQUESTS_AT_ONCE = 16


class InStore(Location):
    """A location in an object store, or on a server that has folders, such as HDFS.

    fsspec's object stores are the asynchronous ones. They have no folders, and replace an object in one step.
    """

    __slots__ = ()
    _is_url = True

    @property
    def local(self) -> None:
        return None

    @property
    def request_bytes(self) -> int:
        return REQUEST_BYTES

    def resolved(self) -> str:
        scheme, _, rest = self.path.partition("://")
        return f"{_SAME_SCHEMES.get(scheme, scheme)}://{rest.strip('/')}"

    def _system(self) -> Any:
        import fsspec

        scheme = self.path.partition("://")[0]
        if scheme in ("s3", "s3a") and not importlib.util.find_spec("s3fs"):
            raise UnsupportedError(
                f'{self} needs s3fs: install curator-exec with its s3 extra, as in pip install ".[s3]"'
            )
        if scheme in ("http", "https"):
            raise SpecError(
                f"{masked(self.path)} is on a web server, not in an object store: fetch it with DownloadStage"
            )
        try:
            return fsspec.core.url_to_fs(self.path, **self.options)[0]
        except (ImportError, ValueError) as error:
            raise SpecError(f"{self} cannot be opened: {error}") from None

    @contextlib.contextmanager
    def _asking(self, *, fresh: bool = True) -> Iterator[Any]:
        """The file system. Its errors become `OSError`s that name this path, as a store's own seldom do.

        Args:
            fresh: Forget the listings that fsspec has kept, since another process may have changed the store.
        """
        system = self._system()
        if fresh:
            system.invalidate_cache()
        try:
            yield system
        except Exception as error:  # The stores' clients share no base class.
            kinds = (FileNotFoundError, FileExistsError, PermissionError)
            kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
            raise kind(f"{self}: {str(error).replace(self.path, str(self))}") from error

    def info(self) -> Entry | None:
        with self._asking() as system:
            try:
                found = _entry(self.path, system.info(self.path))
            except FileNotFoundError:
                return None
            except PermissionError:  # The right to list may be limited to the keys below the path.
                if not system.ls(self.path):
                    raise
                return Entry(self.path, 0, "", is_folder=True)
            # Some tools mark a folder with an empty object of the same name.
            with contextlib.suppress(PermissionError):
                if not found.is_folder and not found.size and system.isdir(self.path):
                    return found._replace(is_folder=True)
            return found

    def list(self) -> dict[str, Entry]:
        with contextlib.suppress(FileNotFoundError), self._asking() as system:
            found = {info["name"].rstrip("/"): info for info in system.ls(self.path, detail=True)}
            return {entry.path.rpartition("/")[2]: entry for entry in self._below(system, found)}
        return {}

    def walk(self, enter: Callable[[str], bool] | None = None) -> Iterator[Entry]:
        with contextlib.suppress(FileNotFoundError), self._asking() as system:
            entries = self._below(system, system.find(self.path, detail=True))
            start = len(self.path) + 1
            return (e for e in entries if not enter or all(map(enter, e.path[start:].split("/")[:-1])))
        return iter(())

    def glob(self, pattern: str) -> Iterator[Entry]:
        with self._asking() as system:
            return self._below(system, system.glob((self / pattern).path, detail=True))

    def _below(self, system: Any, found: Mapping[str, Any]) -> Iterator[Entry]:
        """A file system gives names of its own, which may lack the scheme, the host and the account."""
        own = system._strip_protocol(f"{self.path}/").strip("/")
        prefix = f"{own}/" if own else ""
        names = sorted((name.lstrip("/"), name) for name in found if not name.endswith("/"))
        return (
            _entry(f"{self.path}/{inner.removeprefix(prefix)}", found[name])
            for inner, name in names
            if inner.startswith(prefix) and inner != prefix
        )

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        with self._asking() as system:
            return bytes(
                system.cat_file(self.path, start=None if stop is None and not start else start, end=stop)
            )

    def read_trusted(self, start: int = 0, stop: int | None = None) -> bytes:
        return self.read(start, stop)

    def check_trusted(self) -> None:
        pass

    @contextlib.contextmanager
    def open(self, *, expect: Entry | None = None, read_ahead: int | None = None) -> Iterator[IO[bytes]]:
        with self._asking(fresh=expect is None) as system:
            # One request gives one version, whole. Opening would add another request, for the object's details.
            is_small = expect and read_ahead is None and expect.size <= REQUEST_BYTES
            is_whole = is_small or (expect and expect.is_encoded)
            remote = None if is_whole else system.open(self.path, "rb", cache_type="none")
            details = getattr(remote, "details", {})
            if remote is None or _is_encoded(details):
                data = system.cat_file(self.path)
                if (expect and expect.is_encoded) or _is_encoded(details):
                    data = _as_named(data, self.name)
                remote, is_whole = io.BytesIO(data), True
        with remote:
            if expect and not expect.is_encoded:
                version = _version(details, _CONTENT_KEYS).strip('"')
                same_version = version in ("", expect.version.strip('"'))
                self._check_same(expect, remote.seek(0, os.SEEK_END), same_version=same_version)
                remote.seek(0)
            if is_whole:
                yield io.BufferedReader(remote)
            else:
                yield remote if read_ahead == 0 else io.BufferedReader(remote, read_ahead or REQUEST_BYTES)

    @contextlib.contextmanager
    def publish(
        self, *, sync: bool = False, exclusive: bool = False, scratch: Location | None = None
    ) -> Iterator[IO[bytes]]:
        with tempfile.NamedTemporaryFile() as spool:
            with open(spool.name, "wb") as file:
                yield file
            self._upload(
                lambda system, path, **how: system.put_file(spool.name, path, **how), exclusive, scratch
            )

    def write(
        self, data: bytes, *, sync: bool = False, exclusive: bool = False, scratch: Location | None = None
    ) -> None:
        self._upload(
            lambda system, path, **how: system.pipe_file(path, bytes(data), **how), exclusive, scratch
        )

    def _upload(self, send: Callable[..., object], exclusive: bool, scratch: Location | None) -> None:
        if not self._system().async_impl:
            partial = (scratch or self.parent) / f".curator-exec-{os.urandom(8).hex()}.partial"
            self.parent.make_folder()
            try:
                with self._asking() as system:
                    send(system, partial.path)
                partial.move_to(self, exclusive=exclusive)
            except BaseException:
                with contextlib.suppress(OSError):
                    partial.remove()
                raise
            return
        with self._asking() as system:
            if not exclusive:
                send(system, self.path)
                return
            try:
                send(system, self.path, mode="create")
            except FileExistsError:
                raise
            except OSError as error:  # s3fs reports most servers' refusals in this way.
                system.invalidate_cache()
                if system.exists(self.path):
                    raise FileExistsError("it exists already") from error
                has_conditions = error.errno != errno.ENOSYS
                send(system, self.path, mode="create" if has_conditions else "overwrite")

    def move_to(self, target: Location, *, exclusive: bool = False) -> None:
        target.parent.make_folder()
        if exclusive and target.info():
            raise FileExistsError(f"{target} exists already")
        with self._asking() as system:
            if system.async_impl:  # `mv` would list folders and expand globs.
                system.cp_file(self.path, target.path)
                system.rm_file(self.path)
            else:
                system.mv(self.path, target.path)

    def make_folder(self) -> None:
        with self._asking(fresh=False) as system:
            if not system.async_impl:
                system.makedirs(self.path, exist_ok=True)

    def check_writable(self) -> None:
        if (found := self.info()) and not found.is_folder:
            raise NotADirectoryError(f"{self} is a file, not a folder")

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._asking() as system:
            system.rm_file(self.path)

    def remove_tree(self) -> None:
        # A recursive `rm` would take the path for a glob.
        self.map(lambda entry: self.at(entry.path).remove(), self.walk())
        with contextlib.suppress(FileNotFoundError), self._asking() as system:
            if not system.async_impl:
                for folder, _, _ in sorted(system.walk(self.path), reverse=True):
                    system.rmdir(folder)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError), self._asking() as system:
            if not system.async_impl:
                system.rmdir(self.path)

    def map(self, action: Callable[[T], U], items: Iterable[T]) -> tuple[U, ...]:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return tuple(pool.map(action, items))


def _entry(path: str, info: Mapping[str, Any]) -> Entry:
    version = _version(info, _CONTENT_KEYS + _TIME_KEYS) + (ENCODED if _is_encoded(info) else "")
    return Entry(path, int(info.get("size") or 0), version, info["type"] == "directory")


def _version(info: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    return next((str(info[key]) for key in keys if info.get(key) is not None), "")


def _as_named(data: bytes, name: str) -> bytes:
    """A `.gz` file that is marked as gzip-encoded arrives unpacked, although its readers expect gzip."""
    import gzip

    is_unpacked = name.lower().endswith((".gz", ".tgz")) and not data.startswith(b"\x1f\x8b")
    return gzip.compress(data, compresslevel=0, mtime=0) if is_unpacked else data


def _is_encoded(info: Mapping[str, Any]) -> bool:
    """GCS lists such an object with its compressed size, sends it decompressed, and cannot send a range."""
    return bool(info.get("contentEncoding") == "gzip")
