"""The fork server: a fresh interpreter with the worker runtime loaded, and with no threads or devices.

It forks a worker for each socket that the driver sends, and reports each worker's end. When the driver goes, in
whatever way, it ends the workers and removes the run's folders.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import select
import shutil
import signal
import socket
import traceback
from collections.abc import Sequence
from typing import NoReturn

from curator_exec.toolkit import die_with_parent, reuse_freed_memory
from curator_exec_backends.multiprocess import preload, worker
from curator_exec_backends.multiprocess.channel import MOST_BYTES, Channel

_PARENT_CHECK_S = 0.1


def serve(control_fd: int, driver: int, folders: Sequence[str]) -> NoReturn:
    """The server's main loop. A message without a socket is "end", or names modules to preload."""
    control, (woken, wake) = socket.socket(fileno=control_fd), socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    waiting = select.poll()
    for each in (control, woken):
        waiting.register(each, select.POLLIN)
    children: dict[int, tuple[str, int]] = {}  # Each one's worker id, and our end of its lifeline.
    reuse_freed_memory()
    gc.freeze()  # So that a collection in a worker does not copy the server's pages.
    gc.enable()
    try:
        while os.getppid() == driver:
            ready = dict(waiting.poll(_PARENT_CHECK_S * 1000))
            if woken.fileno() in ready:
                woken.recv(4096)
            if control.fileno() in ready:
                name, fds, *_ = socket.recv_fds(control, MOST_BYTES, 1)
                if not fds:
                    if name == b"end":
                        break
                    preload.load(name)
                    continue
                lifeline, ours = os.pipe()
                if not (pid := os.fork()):
                    signal.set_wakeup_fd(-1)
                    for each in (control, woken, wake):
                        each.close()
                    _become_worker(fds[0], lifeline, [ours, *(fd for _, fd in children.values())], folders)
                children[pid] = name.decode(), ours
                os.close(lifeline)
                os.close(fds[0])
            while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                worker_id, ours = children.pop(ended[0])
                os.close(ours)
                _kill(ended[0], group_only=True)
                with contextlib.suppress(OSError):
                    control.send(pickle.dumps((worker_id, os.waitstatus_to_exitcode(ended[1]))))
    except Exception:
        traceback.print_exc()
    finally:
        for pid in children:
            _kill(pid)
        for pid in children:
            os.waitpid(pid, 0)
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        worker.leave(0)


def _become_worker(channel: int, lifeline: int, others: Sequence[int], folders: Sequence[str]) -> NoReturn:
    try:
        os.setsid()  # Whatever a stage starts then ends with its worker.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for fd in others:
            os.close(fd)
        die_with_parent(lifeline)
        preload.reseed()
        os.set_inheritable(channel, False)
        worker.serve(Channel(socket.socket(fileno=channel), folders), folders)
    except ConnectionError:  # The driver has gone.
        pass
    except BaseException:
        traceback.print_exc()
    worker.leave(1)


def _kill(pid: int, *, group_only: bool = False) -> None:
    for kill in (os.killpg,) if group_only else (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
