"""The `Pool` class, which has the interface of `multiprocessing.Pool`."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, Self, TypeVar

import attrs

from curator_exec._driver.options import RunOptions
from curator_exec._model.errors import SpecError
from curator_exec._model.settings import Autoscale, Placement, Resources
from curator_exec._planning.backend import Backend
from curator_exec._planning.registry import find_backend
from curator_exec._pool.calls import NAME, Calls, Style
from curator_exec._pool.dispatcher import Dispatcher
from curator_exec._pool.jobs import AsyncResult, Callback, IMapIterator, IMapJob, MapJob, pickled
from curator_exec._pool.scripts import dumps
from curator_exec._spec.compiler import compile_pipeline
from curator_exec._spec.spec import PipelineSpec

T = TypeVar("T")
R = TypeVar("R")

_MOST_CHUNKS, _FEWEST_CHUNKS = 10_000, 64  # Into which `map` cuts its items by default.
_FUNCTION_BYTES = 256 * 2**20  # Each chunk carries the function, so a large one gets fewer chunks.


class Pool:
    """`multiprocessing.Pool` on workers that come and go with the backlog and the cluster.

    An exception of the function reaches the caller as it is, with the worker's traceback as its `__cause__`. A chunk
    that kills four workers gives `StageError`, and the others go on. If no worker gets room in time, every call raises
    `CapacityError`.

    It differs from the standard library's pool in these ways:

    - After a worker's death, its calls may be made again. Each result is delivered once.
    - Calls must not wait for each other, since two are never promised to run at the same time.
    - A worker keeps the globals that its initializer uses or that it has assigned. Other globals travel with each
      chunk.
    - `imap` goes on with the next chunk after an exception. If several chunks of a `map` fail, the earliest is raised.
    - An exception in a callback is logged, and there is no `context` argument.

    Args:
        processes: The most workers. By default, as many as the backlog can use and the cluster can give.
        initializer: Called with `initargs` in each worker, before its first task.
        maxtasksperchild: The chunks after which a worker's process is replaced.
        min_processes: The workers that are kept while there is nothing to do, once there has been.
        resources: What each worker reserves: one CPU by default.
        labels: As on a stage, and so are `placement` and `env`.
        backend: A name or a backend object. By default `CURATOR_EXEC_BACKEND`, or else "auto". That is
            "ray_actor_pool" if this process is connected to Ray, or `address` or `RAY_ADDRESS` is set, and
            otherwise "multiprocess".
        address: The Ray cluster. By default the caller's connection, `RAY_ADDRESS`, or an embedded one.
        startup_timeout_s: How long work may wait while there is no room for any worker.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        *,
        min_processes: int = 0,
        resources: Resources | None = None,
        labels: Mapping[str, str] | None = None,
        placement: Placement | None = None,
        env: Mapping[str, str] | None = None,
        backend: str | Backend | None = None,
        address: str | None = None,
        startup_timeout_s: float = 300,
    ) -> None:
        processes = None if processes is None else _counted("processes", processes)
        if maxtasksperchild is not None:
            maxtasksperchild = _counted("maxtasksperchild", maxtasksperchild)
        min_processes = _counted("min_processes", min_processes, least=0)
        if processes and min_processes > processes:
            raise SpecError(f"min_processes={min_processes}: use at most processes={processes}")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        stage = Calls(dumps((initializer, tuple(initargs))) if initializer else None).with_(
            resources=Resources() if resources is None else resources,
            max_calls=maxtasksperchild,
            labels=labels,
            placement=placement,
            env=env,
        )
        backend = find_backend(backend, has_address=bool(address), on_ray="ray_actor_pool")
        options = RunOptions.checked(
            {
                "backend": backend.for_pool(),
                "address": address,
                "startup_timeout_s": startup_timeout_s,
                "progress": False,
            }
        )
        self._processes = processes
        sizing = Autoscale(min_processes, processes, initial=min_processes)
        self._dispatcher = Dispatcher(_spec(stage, sizing), options)
        weakref.finalize(self, self._dispatcher.close)

    def apply(
        self, func: Callable[..., R], args: Iterable[Any] = (), kwds: Mapping[str, Any] | None = None
    ) -> R:
        """`func(*args, **kwds)`, on a worker."""
        return self.apply_async(func, args, kwds).get()

    def apply_async(
        self,
        func: Callable[..., R],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        callback: Callable[[R], object] | None = None,
        error_callback: Callable[[BaseException], object] | None = None,
    ) -> AsyncResult[R]:
        """As `apply`, without waiting. Callbacks run on the pool's thread, which waits for them."""
        return self._gather("apply", func, [(tuple(args), dict(kwds or {}))], 1, callback, error_callback)

    def map(self, func: Callable[[T], R], iterable: Iterable[T], chunksize: int | None = None) -> list[R]:
        """`[func(item) for item in iterable]`."""
        return self.map_async(func, iterable, chunksize).get()

    def map_async(
        self,
        func: Callable[[T], R],
        iterable: Iterable[T],
        chunksize: int | None = None,
        callback: Callable[[list[R]], object] | None = None,
        error_callback: Callable[[BaseException], object] | None = None,
    ) -> AsyncResult[list[R]]:
        """As `map`, without waiting."""
        return self._gather("map", func, iterable, chunksize, callback, error_callback)

    def starmap(
        self, func: Callable[..., R], iterable: Iterable[Iterable[Any]], chunksize: int | None = None
    ) -> list[R]:
        """`[func(*item) for item in iterable]`."""
        return self.starmap_async(func, iterable, chunksize).get()

    def starmap_async(
        self,
        func: Callable[..., R],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callable[[list[R]], object] | None = None,
        error_callback: Callable[[BaseException], object] | None = None,
    ) -> AsyncResult[list[R]]:
        """As `starmap`, without waiting."""
        return self._gather("starmap", func, iterable, chunksize, callback, error_callback)

    def imap(self, func: Callable[[T], R], iterable: Iterable[T], chunksize: int = 1) -> IMapIterator[R]:
        """The results in order. The iterable is drawn only a bounded way ahead of what has been read."""
        return self._stream(func, iterable, chunksize, ordered=True)

    def imap_unordered(
        self, func: Callable[[T], R], iterable: Iterable[T], chunksize: int = 1
    ) -> IMapIterator[R]:
        """As `imap`, in the order in which chunks finish."""
        return self._stream(func, iterable, chunksize, ordered=False)

    def close(self) -> None:
        """Accept no more work. The workers end once what was submitted is done."""
        self._dispatcher.close()

    def terminate(self) -> None:
        """End the workers now. Results that were not ready raise `CuratorError`."""
        self._dispatcher.terminate()

    def join(self) -> None:
        """Wait for the workers to end, after `close` or `terminate`."""
        self._dispatcher.join()

    def __enter__(self) -> Self:
        self._dispatcher.check_running()
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("pool objects cannot be passed between processes or pickled")

    def _gather(
        self,
        style: Style,
        func: Callable[..., Any],
        iterable: Iterable[Any],
        chunksize: int | None,
        callback: Callback,
        error_callback: Callback,
    ) -> AsyncResult[Any]:
        self._dispatcher.check_running()
        size = None if chunksize is None else _counted("chunksize", chunksize)
        result: AsyncResult[Any] = AsyncResult(callback, error_callback)
        if not (items := list(iterable)):
            result._end([], None)
        elif isinstance(function := pickled(func), BaseException):
            result._end(None, function)
        else:
            affordable = max(_FEWEST_CHUNKS, min(_MOST_CHUNKS, _FUNCTION_BYTES // len(function)))
            size = size or -(-len(items) // (4 * self._processes if self._processes else affordable))
            self._dispatcher.submit(MapJob(style, function, items, size, result))
        return result

    def _stream(
        self, func: Callable[..., Any], iterable: Iterable[Any], chunksize: int, *, ordered: bool
    ) -> IMapIterator[Any]:
        self._dispatcher.check_running()
        arguments = iter(iterable), _counted("chunksize", chunksize)
        job = IMapJob(dumps(func), ordered=ordered)
        self._dispatcher.submit(job)
        threading.Thread(target=job.feed, args=arguments, name="curator-exec-imap", daemon=True).start()
        return IMapIterator(job)


def _counted(name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise SpecError(f"{name}={value!r}: use a whole number, {least} or more")
    return int(value)


def _spec(stage: Calls, sizing: Autoscale) -> PipelineSpec:
    """A stage cannot ask to go down to no workers, so the sizing is put into the compiled spec."""
    spec = compile_pipeline(NAME, [stage])
    step = spec.steps[0]
    sized = attrs.evolve(step.stages[0], settings=attrs.evolve(step.settings, sizing=sizing))
    phase = attrs.evolve(spec.phases[0], steps=(attrs.evolve(step, stages=(sized,)),))
    return attrs.evolve(spec, phases=(phase,))
