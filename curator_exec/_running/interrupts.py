"""Makes SIGTERM stop a run as Ctrl-C does."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


class Terminated(KeyboardInterrupt, SystemExit):
    """SIGTERM. It unwinds like Ctrl-C, and ends the process with the usual status if nobody catches it."""

    def __init__(self) -> None:
        super().__init__()
        self.code = 128 + signal.SIGTERM


def _terminate(*_: object) -> None:
    raise Terminated


@contextlib.contextmanager
def orderly_sigterm() -> Iterator[None]:
    """Inside the block SIGTERM raises `Terminated`, unless the program has a handler of its own."""
    before = signal.getsignal(signal.SIGTERM)
    is_stock = before == signal.SIG_DFL or getattr(before, "__module__", "").startswith("ray.")
    if not is_stock or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():  # A stream may be closed from another.
            signal.signal(signal.SIGTERM, before)
