"""Answers that were paid for, kept on a disk or in an object store."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import stat
from typing import Any

import attrs

from curator_exec import SpecError, storage

_FORMAT = "v1"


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
