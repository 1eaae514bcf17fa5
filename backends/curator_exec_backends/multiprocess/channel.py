"""The socket between the driver and one worker."""

from __future__ import annotations

import pickle
import socket
from collections.abc import Sequence
from typing import Any

from curator_exec import BackendError
from curator_exec_backends.multiprocess import store

MOST_BYTES = 2048  # The most that a Unix datagram holds by default on macOS.


class Channel:
    """Each message is one datagram. A longer one goes through a file, so a sender never waits for a busy reader."""

    def __init__(self, end: socket.socket, folders: Sequence[str]) -> None:
        self.socket, self._folders = end, folders

    def send(self, message: object) -> None:
        """Safe from any thread. Raises `OSError` if the other end has gone."""
        parts = store.pack(message)
        is_short = len(parts) == 1 and len(parts[0]) <= MOST_BYTES
        self.socket.send(parts[0] if is_short else pickle.dumps(store.write(self._folders, parts)))

    def receive(self, flags: int = 0) -> Any:
        """The next message, which is never text: text names a file."""
        message = pickle.loads(self.socket.recv(MOST_BYTES, flags))
        if not isinstance(message, str):
            return message
        try:
            return store.read(message)
        except LookupError:
            raise BackendError(f"{message}, which held a message of this run, was deleted") from None
        finally:
            store.remove(message)
