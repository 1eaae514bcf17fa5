"""Answers that were paid for, kept on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
from typing import Any

import attrs

from curator_exec.toolkit import atomic_write

_FORMAT = "v1"


@attrs.frozen
class AnswerCache:
    """One file per request, so that workers on several nodes, and several runs, can share it without locks."""

    folder: str
    read_only: bool = False

    def get(self, request: str) -> list[Any] | None:
        """The stored answer to `request`. A file that a power cut left incomplete counts as absent."""
        absent = (FileNotFoundError, EOFError, pickle.UnpicklingError)
        with contextlib.suppress(*absent), open(self._path(request), "rb") as file:
            answer: list[Any] = pickle.load(file)
            return answer
        return None

    def put(self, request: str, answer: list[Any]) -> list[Any]:
        """Store `answer` and return it. If an equal request was answered meanwhile, that answer stands."""
        if (earlier := self.get(request)) is not None:
            return earlier
        if not self.read_only:
            path = self._path(request)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with atomic_write(path) as file:
                pickle.dump(answer, file, 5)
        return answer

    def _path(self, request: str) -> str:
        digest = hashlib.sha256(request.encode("utf-8", "surrogatepass")).hexdigest()
        return os.path.join(self.folder, _FORMAT, digest[:2], digest[2:])
