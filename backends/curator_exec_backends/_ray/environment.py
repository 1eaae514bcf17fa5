"""Keeps the engines' changes to environment variables and handlers out of the caller's process."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator

# The variables that Ray and Xenna set in the driver. Any other may have been set by another thread of the caller's.
_ENGINES_OWN = re.compile(r"_*(RAY|XENNA)_|PYTHONBREAKPOINT$|GRPC_|OMP_NUM_THREADS$")


@contextlib.contextmanager
def borrowed_environment(**changes: str) -> Iterator[None]:
    """Apply `changes`, and afterwards undo them along with what an engine has set in the block."""
    before, excepthook = dict(os.environ), sys.excepthook
    os.environ.update(changes)
    try:
        yield
    finally:
        sys.excepthook = excepthook
        for name in {*changes, *filter(_ENGINES_OWN.match, {*os.environ, *before})}:
            if name in before:
                os.environ[name] = before[name]
            else:
                os.environ.pop(name, None)


@contextlib.contextmanager
def borrowed_signal(number: signal.Signals) -> Iterator[None]:
    """Afterwards, put back the signal's handler, which the block may have replaced."""
    handler = signal.getsignal(number)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(number, handler)


@contextlib.contextmanager
def kept_log_level(name: str) -> Iterator[None]:
    """Afterwards, put back the level of a logger that had one. Importing an engine may set it."""
    level = logging.getLogger(name).level
    try:
        yield
    finally:
        if level:
            logging.getLogger(name).setLevel(level)


@contextlib.contextmanager
def muted(descriptor: int) -> Iterator[None]:
    """Discard what native code writes to a file descriptor."""
    with open(os.dup(descriptor), "wb") as before, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
        try:
            yield
        finally:
            os.dup2(before.fileno(), descriptor)
