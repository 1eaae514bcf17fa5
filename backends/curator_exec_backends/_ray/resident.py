"""What runs inside a Ray actor: the process's one station, and the calls that the driver makes on it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
import ray._private.worker

from curator_exec import WorkerInfo
from curator_exec.backend import (
    Assignment,
    Crash,
    Line,
    Payload,
    Reply,
    Result,
    Site,
    Station,
    Work,
    post_mortem,
)

_LISTEN_S = 0.5


class _Resident:
    station: Station | None = None
    lock = threading.Lock()
    stopped = False


def _folder(run_id: str) -> str:
    """Inside Ray's session folder, which is removed with its logs. Simulated nodes share one, hence the id."""
    session = ray._private.worker.global_worker.node.get_session_dir_path()
    return os.path.join(session, "curator-exec", f"{run_id}-{ray.get_runtime_context().get_node_id()}")


def start(assignments: Sequence[ray.ObjectRef[Assignment]], worker_id: str, hosted: bool) -> Reply:
    """Create the station and start it. The reference comes in a list so that it passes through any call."""
    assignment, context = ray.get(assignments[0]), ray.get_runtime_context()
    devices = {name: tuple(map(str, ids)) for name, ids in context.get_accelerator_ids().items() if ids}
    worker = WorkerInfo(node_id=context.get_node_id(), worker_id=worker_id, devices=devices)
    if hosted:  # Otherwise a Ray call in the child process would start a second cluster.
        os.environ["RAY_ADDRESS"] = context.gcs_address
    with _Resident.lock:
        if _Resident.stopped:
            return Reply(spent=True)
        _Resident.station = Station(
            assignment, Site(worker=worker, folder=_folder(assignment.run_id)), hosted=hosted
        )
    return _Resident.station.start()


def process(work: Work, stored: Sequence[Payload]) -> tuple[Result, list[Payload]]:
    """As `Station.process`."""
    assert _Resident.station is not None
    return _Resident.station.process(work, stored)


def listen() -> list[Line]:
    """Wait until the stages have said something. As one such call is always open, it also shows a death."""
    while True:
        time.sleep(_LISTEN_S)
        if _Resident.station and not _Resident.stopped and (lines := _Resident.station.said()):
            return lines


def stop() -> Reply:
    """As `Station.stop`."""
    with _Resident.lock:
        _Resident.stopped = True
    return _Resident.station.stop() if _Resident.station else Reply(spent=True)


def examine(run_id: str, worker_id: str, cause: str) -> tuple[Crash, list[Line]]:
    """Read a dead worker's journal. This runs in another process on its node."""
    return post_mortem(_folder(run_id), worker_id, cause)


def invoke(_actor: object, function: Callable[..., Any], *args: Any) -> Any:
    """Adapts a function to `__ray_call__`, which passes the actor first."""
    return function(*args)
