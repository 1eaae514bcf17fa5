"""How a stage declares the paths that it reads and writes."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal

import attrs


def _text(path: str | os.PathLike[str]) -> str:
    return os.fspath(path)


@attrs.frozen
class PathUse:
    """A local path or a URL that a stage uses. The run checks all of them before any work starts.

    Attributes:
        kind: "input" is read. "folder" and "file" are written by this stage alone, and a second run is kept
            out of them. A "shared" folder, such as a cache, may have other users.
        argument: The stage's argument that names the path, for messages.
        extensions: For a folder: the endings of the data files in it.
        files: For an input: the files that will be read, if `path` is a folder or a glob. It may map each to
            its version. Those of the argument "path" are the run's sources.
        storage_options: Passed to fsspec for a URL.
        private: For a folder: if the run makes it, it is for its owner alone.
        takes_shards: For a folder: the shards of one array may write to it at once, and the stage keeps their
            files apart. Otherwise, each shard keeps the others out.
        recognize: For a file: gets the first 64 KiB of a file that is already there, and says whether it is an
            earlier one of this kind. If it is not, the run is refused, so that no unrelated file is replaced.
        guard: Makes a context manager that is held for the whole run, and is left once the workers have
            stopped. It sees the exception of a run that failed.
    """

    path: str = attrs.field(converter=_text)
    kind: Literal["input", "folder", "file", "shared"] = attrs.field(
        validator=attrs.validators.in_(("input", "folder", "file", "shared"))
    )
    argument: str = attrs.field(default="path", kw_only=True)
    extensions: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    files: Collection[str] | None = attrs.field(default=None, kw_only=True, repr=False)
    storage_options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)
    private: bool = attrs.field(default=False, kw_only=True)
    takes_shards: bool = attrs.field(default=False, kw_only=True)
    recognize: Callable[[bytes], bool] | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)
    guard: Callable[[], AbstractContextManager[object]] | None = attrs.field(
        default=None, kw_only=True, eq=False, repr=False
    )
