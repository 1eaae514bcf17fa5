"""A Ray node as a child process, of the driver for the head and of a Spark task for a worker."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

import attrs

from curator_exec import BackendError

_STOP_S = 30


@attrs.frozen(kw_only=True)
class NodeSettings:
    """What a node is started with.

    Attributes:
        host: The head's IP address.
        address: The head's HOST:PORT. None starts the head.
        splits_gpus: Whether the cluster's nodes have fractions of a GPU.
    """

    host: str
    token: str = attrs.field(repr=False)
    address: str | None = None
    cpus: int = 0
    gpus: float = 0
    splits_gpus: bool = False
    memory_gb: float | None = None
    store_gb: float | None = None

    @property
    def is_head(self) -> bool:
        return self.address is None

    @property
    def on_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback


@attrs.frozen
class NodeProcess:
    """The parent's end of `_node`."""

    _process: subprocess.Popen[str]
    _log: IO[bytes]

    def ask(self, line: str, timeout_s: float) -> str:
        assert self._process.stdout
        self._send(line)
        if not select.select([self._process.stdout], [], [], timeout_s)[0]:
            raise BackendError(f"a Ray node did not answer within {timeout_s:g} s")
        if not (answer := self._process.stdout.readline()):
            raise self.failure()
        return str(answer).strip()

    def failure(self) -> BackendError:
        """Wait until the node ends, and say why it did."""
        status = self._process.wait()
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - 1500))
        return BackendError(
            f"a Ray node ended with status {status}: {self._log.read().decode(errors='replace')}"
        )

    def stop(self) -> None:
        self._send("stop")
        try:
            self._process.communicate(timeout=_STOP_S)
        except subprocess.TimeoutExpired:
            self._process.kill()  # Ray's processes share its fate.
            self._process.wait()

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{line}\n".encode())


@contextlib.contextmanager
def started_node(settings: NodeSettings, devices: str, timeout_s: float) -> Iterator[tuple[NodeProcess, str]]:
    """Runs a node that sees only the GPUs in `devices`. Yields it with the cluster's address."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "curator_exec_backends.spark._node"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": devices, "RAY_AUTH_MODE": "token"},
            start_new_session=True,  # Ctrl-C and Spark signal whole groups, and the node has to clean up.
        )
        node = NodeProcess(process, log)
        try:
            yield node, node.ask(json.dumps(attrs.asdict(settings)), timeout_s)
        finally:
            node.stop()
