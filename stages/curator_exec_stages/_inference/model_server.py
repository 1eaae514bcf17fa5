"""A model server that belongs to one worker."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Sequence

import aiohttp
from loguru import logger
from yarl import URL

from curator_exec.toolkit import FatalError, exit_cause, hidden

_HOST = "127.0.0.1"
_START_WAIT_S = 1800  # A first start may download the model.
_STOP_WAIT_S, _POLL_S = 3, 0.05
_LOG_LINES = 20
_MODEL_FILES = (".gguf", ".safetensors", ".jinja")
# Runs the server beside a shell that reads a pipe from the worker. However the worker ends, even by `kill -9`, the
# pipe closes, and the shell kills the server and all that it started.
_GUARD = 'exec 3<&0 </dev/null; (trap "" TERM; read _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec "$@" 3<&-'


class ModelServer:
    """Runs `command` with the worker's environment, and so on the worker's devices.

    Attributes:
        url: The API's address, which changes with each start.
    """

    def __init__(self, command: Sequence[str]) -> None:
        self._command = list(command)
        # vLLM listens on every interface unless told otherwise. SGLang and llama.cpp keep to loopback.
        is_vllm = any(os.path.basename(word).partition(".entrypoints")[0] == "vllm" for word in command)
        if is_vllm and not any(word.partition("=")[0] == "--host" for word in command):
            self._command += ["--host", _HOST]
        self._starting = asyncio.Lock()

    async def start(self) -> None:
        """Start the server on a free port, and wait until it is healthy. Call `stop` afterwards, also if this raises."""
        with socket.create_server((_HOST, 0)) as free:
            port = free.getsockname()[1]
        self.url = URL.build(scheme="http", host=_HOST, port=port, path="/v1")
        self._process = subprocess.Popen(
            ["sh", "-c", _GUARD, "sh", *(word.replace("{port}", str(port)) for word in self._command)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "LLAMA_ARG_HOST": _HOST},  # llama.cpp's container images set it to 0.0.0.0.
            start_new_session=True,
            errors="replace",
        )
        self._log: deque[str] = deque(maxlen=_LOG_LINES)
        self._reader = threading.Thread(target=_read_log, args=(self._process, self._log), daemon=True)
        self._reader.start()
        if problem := await self._wait_until_healthy():
            await self.stop()
            raise FatalError(f"the server {self._command[0]} did not start: {problem}.{self._last_words()}")

    async def restart_if_dead(self) -> bool:
        """Start the server again if it has ended, and say so. Callers wait while it starts."""
        async with self._starting:
            if (status := self._process.poll()) is None:
                return False
            await self.stop()
            logger.warning(
                "The model server ended, and is started again: {}.{}", exit_cause(status), self._last_words()
            )
            await self.start()
            return True

    async def stop(self) -> None:
        """End the server and all that it started: first by asking, and after a few seconds by force."""
        assert self._process.stdin is not None
        if self._process.stdin.closed:
            return
        try:
            self._signal(signal.SIGTERM)
            deadline = time.monotonic() + _STOP_WAIT_S
            while self._process.poll() is None and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_S)
        finally:
            self._signal(signal.SIGKILL)
            self._process.stdin.close()
            self._process.wait()
            self._reader.join(1)

    async def _wait_until_healthy(self) -> str | None:
        """Returns what went wrong, if anything."""
        deadline = time.monotonic() + _START_WAIT_S
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(30)) as session:
            while (status := self._process.poll()) is None:
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    async with session.get(self.url.with_path("/health")) as response:
                        if response.status < 500 or response.status == 501:  # Not every server has this page.
                            return None
                if time.monotonic() > deadline:
                    return f"it was not healthy after {_START_WAIT_S} s"
                await asyncio.sleep(_POLL_S)
        return exit_cause(status)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _last_words(self) -> str:
        return f" Its last output:\n{hidden(''.join(self._log)).rstrip()}" if self._log else ""


def model_paths(command: Sequence[str]) -> list[str]:
    """The models on this machine that a server's command names. Other files, such as its log, do not count."""
    words = (word.partition("=")[2] if word.startswith("-") else word for word in command)
    return [
        os.path.abspath(word)
        for word in filter(None, words)
        if (word.endswith(_MODEL_FILES) and os.path.isfile(word)) or os.path.isfile(f"{word}/config.json")
    ]


def _read_log(process: subprocess.Popen[str], lines: deque[str]) -> None:
    assert process.stdout is not None
    with process.stdout:
        lines.extend(process.stdout)
