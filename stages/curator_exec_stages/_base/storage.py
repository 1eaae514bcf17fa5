"""Local paths and object-store URLs, through fsspec."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

from curator_exec import SpecError, toolkit
from curator_exec.toolkit import masked
from curator_exec_stages._extras import require

PathLike = str | os.PathLike[str]
Options = Mapping[str, Any] | None

_LONGEST_STEM = 150
# Two requests fetch a reader's usual span and the line that crosses its end.
REQUEST_BYTES = (4 << 20) + (128 << 10)
_PASSWORD = re.compile(r"://[^/@]*:[^/]*@")


def is_url(path: str) -> bool:
    """Whether `path` is in an object store rather than on a disk."""
    return "://" in path


def absolute(path: object, owner: str) -> str:
    """`path` as a URL or an absolute local path, without a trailing slash. `owner` is named in errors."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text.strip():
        raise SpecError(f"{owner}: path={path!r}: use a path or a URL")
    text = text.removeprefix("file://")
    return text.rstrip("/") if is_url(text) else os.path.abspath(os.path.expanduser(text))


def checked_options(options: object, owner: str) -> dict[str, Any]:
    """`storage_options` as a dictionary. Errors leave the value out, as it may hold a secret."""
    if options is not None and not isinstance(options, Mapping):
        raise SpecError(f'{owner}: storage_options: use a mapping, such as {{"endpoint_url": ...}}, or None')
    return dict(options or {})


def shown(path: str) -> str:
    """`path` for a message or a record: without the password that a URL may hold."""
    return masked(path) if _PASSWORD.search(path) else path


def filesystem(path: str, options: Options = None, *, cached: bool = False) -> Any:
    """The fsspec filesystem that holds `path`. Unless `cached`, it forgets the listings that it has fetched."""
    import fsspec

    if not is_url(path):
        return fsspec.filesystem("file")
    protocol = path.partition("://")[0]
    if protocol in ("s3", "s3a"):
        require(shown(path), "s3", "s3fs")
    if protocol in ("http", "https"):
        raise SpecError(
            f"{masked(path)} is on a web server, not in an object store: fetch it with DownloadStage"
        )
    try:
        system, _ = fsspec.core.url_to_fs(path, **(options or {}))
    except (ImportError, ValueError) as error:
        raise SpecError(f"{shown(path)} cannot be opened: {error}") from None
    if not cached:
        system.invalidate_cache()
    return system


def open_file(path: str, options: Options = None) -> IO[bytes]:
    """`path`, open for reading bytes."""
    if not is_url(path):
        return open(path, "rb")
    return io.BufferedReader(filesystem(path, options).open(path, "rb", cache_type="none"), REQUEST_BYTES)


@contextlib.contextmanager
def atomic_write(
    path: str, options: Options = None, *, scratch: str | None = None, sync: bool = True
) -> Iterator[IO[bytes]]:
    """A file that appears at `path`, whole, only if the block ends without an exception.

    `scratch` is a local folder on the same disk for the unfinished file; by default, the file's own.
    With `sync`, the file also survives a power cut.
    """
    make_parent(path, options)
    if is_url(path):
        with tempfile.NamedTemporaryFile() as spool:
            with open(spool.name, "wb") as file:
                yield file
            filesystem(path, options).put_file(spool.name, path)
        return
    if scratch:
        os.makedirs(scratch, exist_ok=True)
    with toolkit.atomic_write(
        path, temporary=scratch and f"{scratch}/.{os.urandom(8).hex()}.tmp", sync=sync
    ) as file:
        yield file


def make_parent(path: str, options: Options = None) -> None:
    """Make the folder that holds `path`. Object stores have none, and asking would create a bucket."""
    if not is_url(path):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    elif not (system := filesystem(path, options)).async_impl:
        system.makedirs(path.rpartition("/")[0], exist_ok=True)


def digest(text: str) -> str:
    """A short, stable hash."""
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=5).hexdigest()


def file_stem(name: str) -> str:
    """`name` made safe as one visible file name. Names that had to change get a hash, so they stay apart."""
    # Other tools skip names that start with a dot or an underscore.
    safe = re.sub(r'[\x00-\x1f\\:*?"<>|\[\]\ud800-\udfff]', "_", name.replace("/", "__")).lstrip("._")
    safe = safe.encode()[:_LONGEST_STEM].decode(errors="ignore")
    return name if safe == name and name else f"{safe or 'part'}-{digest(name)}"
