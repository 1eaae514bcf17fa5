"""Keeps a child that a stage forks from acting as a worker, and from outliving it."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback

from curator_exec._util.processes import die_with_parent

_worker_pid = os.getpid()


def claim_process() -> None:
    """Note that this process is the one that calls stages."""
    global _worker_pid
    _worker_pid = os.getpid()


def exit_if_forked(error: BaseException | None = None) -> None:
    """End a forked child that has come back out of the stage's code, as the interpreter would have."""
    if os.getpid() == _worker_pid:
        return
    status = error.code if isinstance(error, SystemExit) else int(error is not None)
    with contextlib.suppress(Exception):
        if error is not None and not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif not isinstance(status, int | None):
            print(status, file=sys.stderr)
        sys.stdout.flush()
    os._exit(status if isinstance(status, int) else int(status is not None))


@functools.cache
def end_forks_with_this_process() -> None:
    """A forked child holds the worker's sockets open, so while it lives an engine cannot see the worker's death."""
    lifeline, writing_end = os.pipe()
    held = [writing_end]  # A child's own children find it closed.

    def in_child() -> None:
        if held:
            os.close(held.pop())
        # The owner of a signal belongs to the open file, so each child needs to open the pipe anew.
        with contextlib.suppress(OSError):
            die_with_parent(os.open(f"/dev/fd/{lifeline}", os.O_RDONLY | os.O_NONBLOCK), group=False)

    os.register_at_fork(after_in_child=in_child)
