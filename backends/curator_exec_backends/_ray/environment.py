"""Keeps the engines' changes to environment variables and `sys.excepthook` out of the caller's process."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def borrowed_environment(**changes: str) -> Iterator[None]:
    """Apply `changes`, and afterwards undo them along with whatever the block itself has set."""
    before, excepthook = dict(os.environ), sys.excepthook
    os.environ.update(changes)
    try:
        yield
    finally:
        sys.excepthook = excepthook
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})
