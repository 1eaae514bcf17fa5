"""Ends a child process with its parent, and describes exit statuses."""

from __future__ import annotations

import fcntl
import os
import select
import signal
import sys
import threading


def exit_cause(status: int) -> str:
    """An exit status, which is negative for a signal, in words."""
    return (
        f"it exited with status {status}"
        if status >= 0
        else f"signal {-status} ({signal.strsignal(-status)})"
    )


def die_with_parent(lifeline: int, *, group: bool = True) -> None:
    """End this process, or its whole group, when the parent ends. That holds the pipe's other end, and never writes."""
    target = -os.getpid() if group else os.getpid()
    if sys.platform == "linux":  # The kernel sends the signal, so it works while a call holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, target)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        waiting = select.poll()
        waiting.register(lifeline, select.POLLIN)
        if waiting.poll(0):  # The parent has ended already, so no signal will come.
            os.kill(target, signal.SIGKILL)
    else:
        os.set_blocking(lifeline, True)
        threading.Thread(
            target=lambda: (os.read(lifeline, 1), os.kill(target, signal.SIGKILL)), daemon=True
        ).start()


def reuse_freed_memory() -> None:
    """In a worker: keep large freed buffers. glibc would give them back after each batch, and fault them in again."""
    import ctypes

    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 128 << 20)
