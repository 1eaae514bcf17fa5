"""How tasks travel. Each is encoded alone, so that tasks share no state and can be regrouped unopened."""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import pickle
import pkgutil
import sys
import tempfile
import threading
import types
from collections.abc import Callable, Sequence
from typing import IO, Any

import cloudpickle

LARGE = 64 * 1024  # From this size on, a buffer stays outside the pickle and the engine need not copy it.
_HUGE = 4 * 2**20
_KEPT_IN_MEMORY = 256 * 2**20
AS_THEY_ARE = frozenset({int, float, bool, str})  # Immutable, so a whole payload of them is pickled at once.
NUMBER_BYTES = 8
_MOST_CLASSES = 256

# A number or a short text is itself. Another small task is its pickle. A large one is a tuple of its pickle and
# its large buffers.
Encoded = int | float | str | bytes | tuple[Any, ...]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind.__name__ == "ndarray" and kind.__module__ == "numpy" and not obj.flags.writeable:
            return obj.copy().__reduce_ex__(5)  # Otherwise it would arrive read-only.
        if kind.__name__ == "ObjectRef" and (rays_pickle := sys.modules.get("ray.cloudpickle")):
            return pickle.loads, (rays_pickle.dumps(obj),)  # Only Ray's own pickler keeps the object's owner.
        if kind.__name__ == "Core" and kind.__module__ == "loguru._logger" and _is_shared_core(obj):
            return pkgutil.resolve_name, (
                "loguru:logger._core",
            )  # The caller's handlers stay where they are.
        if kind is types.CodeType:  # cloudpickle would drop the file's name, which tracebacks need.
            return _code_from, (*self.dispatch_table[kind](obj), obj.co_filename)
        return super().reducer_override(obj)


def _is_shared_core(core: object) -> bool:
    return core is sys.modules["loguru"].logger._core


def _code_from(
    build: Callable[..., types.CodeType], fields: tuple[Any, ...], filename: str
) -> types.CodeType:
    return build(*fields).replace(co_filename=filename)


def dumps(obj: object) -> bytes:
    """`obj` as one pickle. Classes and functions that cannot be imported travel by value."""
    forget_classes()  # Code is being sent, so this is a new run or job, and the classes may have changed.
    return _dumps(obj)


def _dumps(obj: object) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, protocol=5).dump(obj)
    return stream.getvalue()


class _TaskPickler(_Pickler):
    """Pickles a class that travels by value once, as that takes far longer than the task itself."""

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, type):
            return super().reducer_override(obj)
        if (data := _class_pickles.get(obj)) is None:
            if super().reducer_override(obj) is NotImplemented:
                return NotImplemented
            _remember(obj, data := _dumps(obj))
        return _class_from, (data,)


_class_pickles: dict[type, bytes] = {}  # The pickle that each class was last dumped to or loaded from.
_classes: dict[bytes, type] = {}


def _remember(cls: type, data: bytes) -> None:
    if len(_classes) >= _MOST_CLASSES:
        forget_classes()
    _classes[data], _class_pickles[cls] = cls, data


def _class_from(data: bytes) -> type:
    cls = _classes.get(data)
    if cls is None or _class_pickles.get(cls) != data:
        _remember(cls := pickle.loads(data), data)
    return cls


def forget_classes() -> None:
    """Have the classes of later tasks pickled and loaded afresh."""
    _class_pickles.clear()
    _classes.clear()


class _Encoder(threading.local):
    """Keeps a pickler for each thread, since making one takes longer than pickling a small task."""

    def __init__(self) -> None:
        self.idle: list[tuple[_Pickler, io.BytesIO, list[memoryview]]] = []

    def pickle(self, task: object) -> tuple[bytes, list[memoryview]]:
        """The task's pickle, and the large buffers that stay outside it."""
        pickler, stream, large = kit = self.idle.pop() if self.idle else self._new()
        pickler.dump(task)
        encoded = stream.getvalue(), large[:]
        if not pickler.globals_ref:  # Otherwise later functions would share the globals of these.
            pickler.memo = {}
            stream.seek(0)
            stream.truncate()
            large.clear()
            self.idle.append(kit)
        return encoded

    @staticmethod
    def _new() -> tuple[_Pickler, io.BytesIO, list[memoryview]]:
        stream = io.BytesIO()
        large: list[memoryview] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes >= LARGE:
                large.append(view)
            return view.nbytes < LARGE

        return _TaskPickler(stream, protocol=5, buffer_callback=in_band), stream, large


_encoder = _Encoder()


def encode(task: Any, *, snapshot: bool = False) -> Encoded:
    """Encode one task. Unless `snapshot` is set, its large buffers are shared with it rather than copied."""
    kind = type(task)
    if kind in AS_THEY_ARE and (kind is not str or len(task) < LARGE):
        return task  # type: ignore[no-any-return]
    data, large = (pickle.dumps(task, 5), []) if kind is bytes or kind is str else _encoder.pickle(task)
    return (data, *(map(bytes, large) if snapshot else large)) if large or len(data) >= LARGE else data


def decode(item: Encoded) -> Any:
    """A fresh, writable copy of the task."""
    if type(item) is bytes:
        return pickle.loads(item)
    if type(item) is tuple:
        return pickle.loads(item[0], buffers=[_writable(memoryview(buffer)) for buffer in item[1:]])
    return item


def _writable(buffer: memoryview) -> bytearray | mmap.mmap:
    if buffer.nbytes < _HUGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return bytearray(buffer)
    copy = mmap.mmap(-1, buffer.nbytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        copy.madvise(mmap.MADV_HUGEPAGE)  # Faulting small pages in would take longer than the copy.
    copy.write(buffer)
    return copy


def size_of(item: Encoded) -> int:
    """The bytes that an encoded task takes."""
    if isinstance(item, tuple):
        return sum(memoryview(part).nbytes for part in item)
    return len(item) + NUMBER_BYTES if isinstance(item, (bytes, str)) else NUMBER_BYTES


class Payload:
    """Encoded tasks that move together.

    A backend that keeps large payloads in a store of its own subclasses this as a handle. The subclass sets
    `node_id`, and defines `load` and `__reduce__`.
    """

    __slots__ = ("items",)

    node_id: str | None = None
    """The node that stores the tasks. None if they are at hand."""

    def __init__(self, items: Sequence[Encoded]) -> None:
        self.items = items

    def load(self) -> Payload:
        """The payload, in memory. Raises `LookupError` if the store has lost it."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        items = self.items
        if tuple in set(map(type, items)):
            items = [tuple(map(pickle.PickleBuffer, i)) if type(i) is tuple else i for i in items]
        return Payload, (items,)


class _Spooled(Payload):
    """A payload that waits on disk. It is read when an engine pickles it."""

    __slots__ = ("_file", "_offset", "_size")

    def __init__(self, file: IO[bytes], payload: Payload) -> None:
        self._file, self._offset = file, file.tell()
        pickle.dump(payload, file, 5)
        file.flush()
        self._size = file.tell() - self._offset

    def load(self) -> Payload:
        with io.BytesIO() as data:
            while (done := data.tell()) < self._size:  # One read returns 2 GB at most.
                data.write(os.pread(self._file.fileno(), self._size - done, self._offset + done))
            loaded: Payload = pickle.loads(data.getbuffer())
        return loaded

    def __reduce__(self) -> tuple[Any, ...]:
        return self.load().__reduce__()


class Spool:
    """Holds payloads until their call has succeeded: the first in memory, the rest in a nameless file."""

    def __init__(self) -> None:
        self._held = 0
        self._file: IO[bytes] | None = None

    def hold(self, payload: Payload, nbytes: int) -> Payload:
        """`payload`, or a stand-in that reads it back."""
        fits = self._held < _KEPT_IN_MEMORY
        self._held += nbytes
        if fits:
            return payload
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (closed with its last payload)
            return _Spooled(self._file, payload)
        except OSError as error:
            raise OSError(
                f"outputs beyond {_KEPT_IN_MEMORY >> 20} MiB wait in {tempfile.gettempdir()}, which cannot take "
                f"them ({error.strerror}): free some space there, or set TMPDIR to a larger folder"
            ) from error
