"""Stores tasks so that a later release, or an edited script, can load them.

An ordinary pickle names the module of each class in it, so those modules can never be moved. Here a library
registers a stable name for each class and function that it stores, and the pickle holds that name instead.
"""

from __future__ import annotations

import functools
import importlib
import io
import pickle
import pkgutil
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

from curator_exec._worker import codec

__all__ = ["dumps", "find", "loads", "register"]

_places: dict[tuple[str, str], str] = {}  # By package and stable name.
_names: dict[str, tuple[str, str]] = {}  # By place.
_moved: dict[str, str] = {}


def register(package: str, names: Mapping[str, str], moved: Mapping[str, str] | None = None) -> None:
    """Call it when `package` is imported. A place is written as "module:name".

    Args:
        names: The present place of each stable name. A stable name must never change.
        moved: For ordinary pickles of earlier releases: the present place of what was at an earlier one.
    """
    for name, place in names.items():
        _places[package, name], _names[place] = place, (package, name)
    _moved.update(moved or {})


@functools.cache
def find(package: str, name: str) -> Any:
    """The class or function with this stable name. Stored pickles call this."""
    importlib.import_module(package)
    if (package, name) not in _places:
        raise pickle.UnpicklingError(f"this release of {package} stores nothing called {name!r}: upgrade it")
    return pkgutil.resolve_name(_places[package, name])


def dumps(value: object) -> bytes:
    """`value` as a pickle, which `pickle.loads` opens too. Classes that cannot be imported are stored whole."""
    return _TaskPickler.dumps(value)


def loads(data: bytes | memoryview, *, buffers: Iterable[Any] = ()) -> Any:
    """What `dumps` stored, or what an earlier release pickled. Loading can run any code, so trust the source."""
    return _Unpickler(io.BytesIO(data), buffers=buffers).load()


class _Pickler(codec._Pickler):
    @classmethod
    def dumps(cls, value: object) -> bytes:
        stream = io.BytesIO()
        cls(stream, protocol=5).dump(value)
        return stream.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        is_named = isinstance(obj, type | types.FunctionType)
        if is_named and (name := _names.get(f"{obj.__module__}:{obj.__qualname__}")):
            return find, name
        return super().reducer_override(obj)


class _TaskPickler(_Pickler):
    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and reduced[0] is not find:
            return _script_class, (obj.__module__, obj.__qualname__, _dump_class(obj))
        return reduced


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        place = _moved.get(f"{module}:{name}")
        return pkgutil.resolve_name(place) if place else super().find_class(module, name)


# A class takes far longer to store and to load than a task does.
_dump_class = functools.lru_cache(_Pickler.dumps)
_load_class = functools.lru_cache(loads)


def _script_class(module: str, name: str, stored: bytes) -> type:
    """The class as the script defines it now, so that loaded tasks compare equal to new ones. Else, its copy."""
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) else _load_class(stored)


register(
    "curator_exec.persistence",
    {
        "code": "curator_exec._worker.codec:_code_from",
        "script_class": f"{__name__}:_script_class",
        "StagedPath": "curator_exec.storage._location:StagedPath",
    },
)
