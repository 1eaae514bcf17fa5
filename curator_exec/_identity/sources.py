"""The keys by which a checkpoint knows its sources."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import stat
import types
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import attrs

from curator_exec import storage
from curator_exec._identity import files
from curator_exec._identity.stage import fingerprint
from curator_exec._identity.state import is_ours
from curator_exec._model.errors import SpecError
from curator_exec._util.identity import UnstableError, describe, digest


class SourceKeys:
    """Gives each source task of one run its identity: its value, and the state of the files and folders that it names.

    Args:
        key: The run's option. What it returns stands for the task, and only a path to a file is looked up in that.
    """

    def __init__(self, key: Callable[[Any], object] | None) -> None:
        self._key = key
        self._listing = functools.lru_cache(16)(_listing)
        self._unreachable: set[str] = set()

    def __call__(self, task: object) -> str:
        value = task if self._key is None else self._key(task)
        try:
            text = describe(value)
            if self._key is None and type(value) is not int:
                text += "".join(map(self._stamp, _leaves(value)))
            elif isinstance(value, str | os.PathLike):
                text += _local_stamp(os.fspath(value), folders=False)
        except (UnstableError, SpecError, OSError) as error:
            raise UnstableError(
                f"{error}: pass key=, a function that gives each input a stable identity"
            ) from None
        return digest(text)

    def _stamp(self, leaf: Any) -> str:
        if callable(leaf):
            return fingerprint(leaf)
        name = os.fspath(leaf)
        return self._object_stamp(name) if files.is_url(name) else _local_stamp(name, folders=True)

    def _object_stamp(self, url: str) -> str:
        """Nothing if the driver cannot reach the store. The stage then has its own way in, as `DownloadStage` does."""
        bucket = "/".join(url.split("/")[:3])
        if bucket in self._unreachable:
            return ""
        with contextlib.suppress(OSError, SpecError):
            if place := files.located(url):
                entry = self._listing(place.parent).get(place.name)
                return f"@{entry.size}:{entry.version}" if entry and not entry.is_folder else _all_at(place)
        self._unreachable.add(bucket)
        return ""


def _listing(folder: storage.Location) -> Mapping[str, storage.Entry]:
    """One request answers for a thousand inputs, where the user has the right to list."""
    with contextlib.suppress(PermissionError):
        return folder.list()
    return {}


def _local_stamp(path: str, *, folders: bool) -> str:
    try:
        status = os.stat(os.path.expanduser(path))
    except (OSError, ValueError):
        return (
            _all_at(storage.locate(path))
            if folders and "*" in path and "/" in path and " " not in path
            else ""
        )
    link = f">{os.path.realpath(path)}" if os.path.islink(path) else ""
    if stat.S_ISREG(status.st_mode):
        return f"@{status.st_size}:{status.st_mtime_ns}{link}"
    return _all_at(storage.locate(path)) + link if folders and stat.S_ISDIR(status.st_mode) else ""


def _all_at(place: storage.Location) -> str:
    return "".join(f"@{name}:{entry.size}:{entry.version}" for name, entry in files.files_at(place) or ())


def _leaves(value: Any) -> Iterator[Any]:
    """The paths and the functions in a task. The library's own tasks carry the versions of their files."""
    if isinstance(value, str) or not (is_ours(type(value)) or hasattr(value, "resume_key")):
        if files.may_be_path(value) or isinstance(value, types.FunctionType | functools.partial):
            yield value
        elif not isinstance(value, str | int | float | type):
            for part in _parts(value):
                yield from _leaves(part)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Set):
        return sorted(value, key=describe)
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=describe)]
    if attrs.has(type(value)):
        return [getattr(value, field.name) for field in attrs.fields(type(value)) if field.eq]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]
    return [item for item in getattr(value, "__dict__", {}).values() if files.may_be_path(item)]
