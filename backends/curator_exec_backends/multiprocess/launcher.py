"""Starts a run's fork server. This module is small, so that the server boots while the driver is still being imported."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys

from curator_exec.toolkit import scratch_folder

_SHARED_MEMORY = "/dev/shm"
# The caller's main module is never imported: its classes and functions travel by value, as they do to a cluster.
_PROGRAM = """
import gc, sys
gc.disable()
sys.path[:] = {path!r}
from curator_exec_backends.multiprocess.server import serve
serve({control}, {driver}, {folders!r})
"""


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Two ends for datagrams. They block, whatever default timeout the caller has set."""
    pair = socket.socketpair(type=socket.SOCK_DGRAM)
    for end in pair:
        end.setblocking(True)
    return pair


class ForkServer:
    """The server's process, the socket to it, and the run's folders: in shared memory, if there is any, and on disk."""

    def __init__(self) -> None:
        with contextlib.ExitStack() as stack:
            parents = [_SHARED_MEMORY, None] if os.access(_SHARED_MEMORY, os.W_OK) else [None]
            self.folders = [stack.enter_context(scratch_folder(parent)) for parent in parents]
            self.control, theirs = socket_pair()
            stack.enter_context(self.control)
            with theirs:
                path = [entry for entry in sys.path if isinstance(entry, str)]
                code = _PROGRAM.format(
                    path=path, control=theirs.fileno(), driver=os.getpid(), folders=self.folders
                )
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", code],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for the driver, which stops workers in order.
                )
            self._exits = stack.pop_all()

    def close(self) -> None:
        """End the server and its workers, and remove the folders."""
        with self._exits:
            with contextlib.suppress(OSError):
                self.control.send(b"end")
            self.process.wait()
