"""Keeps objects beside the driver for workers to call, since a driver cannot take Ray's calls itself.

One actor, which reserves nothing, serves all the runs of a connection. So only the first run waits for its process.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import attrs
import ray

from curator_exec_backends._ray.nodes import on_node

_MOST_OPEN_CALLS = 100_000


class CuratorHost:
    """The actor. A call may come before its object has been created, and fails once that is deleted."""

    def __init__(self) -> None:
        self._objects: defaultdict[str, asyncio.Future[Any]] = defaultdict(asyncio.Future)
        self._calls: defaultdict[str, set[asyncio.Task[Any]]] = defaultdict(set)
        self._deleted: set[str] = set()

    async def create(self, name: str, make: Callable[..., object], *args: Any) -> None:
        """Keep what `make` returns."""
        if name not in self._deleted:
            self._objects[name].set_result(make(*args))

    async def call(self, name: str, method: str, *args: Any) -> Any:
        """Await a method of an object."""
        if name in self._deleted:
            raise LookupError(name)
        target = await asyncio.shield(self._objects[name])
        calls = self._calls[name]
        calls.add(task := asyncio.create_task(getattr(target, method)(*args)))
        await asyncio.wait([task])
        calls.discard(task)
        if task.cancelled():
            raise LookupError(name)
        return task.result()

    async def delete(self, name: str) -> None:
        """Let go of an object, and end the calls that wait in it."""
        self._deleted.add(name)
        self._objects.pop(name, None)
        for task in self._calls.pop(name, ()):
            task.cancel()


class _Hosts:
    lock = threading.Lock()
    current: tuple[object, Any] = (None, None)  # The connection, and its actor.


def host_actor() -> Any:
    """The connection's actor. The first call starts it."""
    here = ray.get_runtime_context()
    connection = here.get_node_id(), here.get_job_id()
    with _Hosts.lock:
        if _Hosts.current[0] != connection:
            options = {"scheduling_strategy": on_node(connection[0]), "max_concurrency": _MOST_OPEN_CALLS}
            _Hosts.current = connection, ray.remote(num_cpus=0, **options)(CuratorHost).remote()
        return _Hosts.current[1]


def forget_host() -> None:
    """Have the next object get a new actor, as this one has died."""
    _Hosts.current = (None, None)


@attrs.frozen
class Hosted:
    """The handle of an object in the host. Its methods are coroutines. Send the handle through Ray."""

    actor: Any
    name: str

    @classmethod
    def create(cls, make: Callable[..., object], *args: Any) -> Hosted:
        """Have the host call `make`. This does not wait."""
        hosted = cls(host_actor(), os.urandom(8).hex())
        hosted.actor.create.remote(hosted.name, make, *args)
        return hosted

    def send(self, method: str, *args: Any) -> Any:
        """Start a call, and return the reference to its value."""
        return self.actor.call.remote(self.name, method, *args)

    def call(self, method: str, *args: Any) -> Any:
        """The value of a call. Raises `RayError` if the object or its host has gone."""
        return ray.get(self.send(method, *args))

    def delete(self) -> None:
        """End the object."""
        self.actor.delete.remote(self.name)
