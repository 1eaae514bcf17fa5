"""Answers that were paid for, kept on a disk or in an object store."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import pickle
import stat
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import attrs

from curator_exec import SpecError, storage

P = ParamSpec("P")
T = TypeVar("T")

_FORMAT = "v1"
_QUICK_S, _MOST_SPARE_S = 0.0004, 0.2


@attrs.frozen
class AnswerCache:
    """One file per request, so that workers on several nodes, and several runs, can share it without locks."""

    folder: storage.Location
    read_only: bool = False

    def prepare(self) -> None:
        """Refuse a folder that others can write to, or that cannot be written, before any call is paid for."""
        entries = self.folder / _FORMAT
        self.folder.check_trusted()
        entries.check_trusted()
        if self.read_only:
            return
        try:
            entries.make_folder()
            if entries.local and (mode := stat.S_IMODE(os.stat(entries.local).st_mode)) & 0o077:
                with contextlib.suppress(PermissionError):  # Release 0.2.0 left its entries open to all.
                    os.chmod(entries.local, mode & ~0o077)
            probe = entries / f".probe-{os.urandom(8).hex()}"
            probe.write(b"")
            probe.remove()
        except OSError as error:
            raise SpecError(f"cache_dir={str(self.folder)!r} cannot be written: {error}") from None

    def get(self, request: str) -> list[Any] | None:
        """The stored answer to `request`. A file that a power cut left incomplete counts as absent."""
        with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):
            answer: list[Any] = pickle.loads(self._entry(request).read_trusted())
            return answer
        return None

    def put(self, request: str, answer: list[Any], *, replace: bool = False) -> list[Any]:
        """Store `answer` and return it. Without `replace`, an answer that was stored meanwhile stands."""
        if not replace and (earlier := self.get(request)) is not None:
            return earlier
        if not self.read_only:
            self._entry(request).write(pickle.dumps(answer, 5))
        return answer

    def _entry(self, request: str) -> storage.Location:
        digest = hashlib.sha256(request.encode("utf-8", "surrogatepass")).hexdigest()
        return self.folder / f"{_FORMAT}/{digest[:2]}/{digest[2:]}"


@attrs.define
class CacheCalls:
    """Calls a cache from an event loop. On a quick disk that costs less than handing each call to a thread.

    Attributes:
        spare_s: How much longer calls may hold up the loop. Once it is used up, all later ones get threads.
    """

    spare_s: float

    @classmethod
    def of(cls, cache: AnswerCache | None) -> CacheCalls:
        """An object store is known to be slow. A folder may be on a network, which only trying it shows."""
        return cls(_MOST_SPARE_S if cache and cache.folder.local else 0)

    async def run(self, action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """The result of `action`."""
        if self.spare_s <= 0:
            return await asyncio.to_thread(action, *args, **kwargs)
        began = time.perf_counter()
        result = action(*args, **kwargs)
        self.spare_s = min(self.spare_s + _QUICK_S - (time.perf_counter() - began), _MOST_SPARE_S)
        return result
