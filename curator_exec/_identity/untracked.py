"""The values and paths that a user has declared to have no effect on results."""

from __future__ import annotations

import os
from typing import TypeVar

T = TypeVar("T")

objects: dict[int, object] = {}
"""By their ids. They are kept alive, so that no other object gets the same id."""
paths: set[str] = set()


def untracked(value: T) -> T:
    """Declare that `value` has no effect on any stage's results, and return it.

    Checkpoints and caches then ignore its state, as is right for `client = untracked(Client())`. For a path, as in
    `log = untracked("calls.log")`, they ignore the contents of the file or folder, but not the path itself.
    """
    given: object = value
    if isinstance(given, str | os.PathLike):
        paths.add(os.fspath(given))
    else:
        objects[id(value)] = value
    return value
