"""The main loop of a worker process."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import NoReturn

from curator_exec import BackendError
from curator_exec.backend import Result, StepRunner, WorkerEvent
from curator_exec_backends.multiprocess import store
from curator_exec_backends.multiprocess.channel import Channel


def serve(channel: Channel, folders: Sequence[str]) -> NoReturn:
    """Receives a runner, then its messages until None. The stages get the main thread, as they do in a script."""
    runner: StepRunner
    runner, context = channel.receive()

    def emit(message: Result | WorkerEvent) -> None:
        try:
            if isinstance(message, Result):
                message.replace_large(
                    lambda payload: store.StoredPayload.of(payload, folders, context.node_id)
                )
            channel.send(message)
        except BackendError as error:
            channel.send(error)
        except ConnectionError:  # The driver has gone.
            leave(1)
        if isinstance(message, WorkerEvent) and message.kind == "ended":
            leave(0)

    def listen() -> None:
        try:
            while (message := channel.receive()) is not None:
                runner.submit(message)
            runner.stop()
        except BackendError as error:
            channel.send(error)
        except BaseException:
            traceback.print_exc()
            leave(1)

    runner.start(context, emit, own_thread=False)
    threading.Thread(target=listen, name="curator-exec-listener", daemon=True).start()
    runner.serve()
    leave(0)


def leave(status: int) -> NoReturn:
    """End the process now, whatever its threads are doing."""
    try:
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            stream.flush()
    finally:
        os._exit(status)
