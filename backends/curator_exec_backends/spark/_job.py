"""The Spark job whose tasks are the worker nodes. It runs until it is cancelled."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any

from curator_exec import BackendError, CapacityError
from curator_exec_backends.spark._process import NodeProcess, NodeSettings, started_node
from curator_exec_backends.spark._sizing import Layout, visible_devices

_POLL_S = 0.2
_ANSWER_S = 30
_LEAVE_S = 20


@contextlib.contextmanager
def worker_nodes(
    context: Any, head: NodeProcess, layout: Layout, settings: NodeSettings, timeout_s: float
) -> Iterator[None]:
    """Enters once every node has joined, and exits once Spark has its resources back."""
    job = _Job(context, layout, functools.partial(_hold, settings, layout.tasks_per_node, timeout_s))
    deadline = time.monotonic() + timeout_s
    job.start()
    try:
        while (joined := int(head.ask("", _ANSWER_S))) < layout.nodes:
            job.join(_POLL_S)
            if not job.is_alive():
                raise BackendError(f"Spark could not run {layout}: {reason(job.error)}") from job.error
            if time.monotonic() > deadline:
                raise CapacityError(
                    f"asked Spark for {layout}, but {joined} joined within {timeout_s:g} s. Its executors are "
                    "busy, too few or too small, or cannot reach the driver: ask for less, or raise timeout_s"
                )
        yield
    finally:
        deadline = time.monotonic() + _LEAVE_S
        while job.is_alive() and time.monotonic() < deadline:  # A job that is not yet submitted ignores this.
            with contextlib.suppress(Exception):  # The session may have been stopped.
                context.cancelJobGroup(job.group)
            job.join(_POLL_S)
        with contextlib.suppress(BackendError):
            while int(head.ask("", _ANSWER_S)) and time.monotonic() < deadline:
                time.sleep(_POLL_S)


def reason(error: BaseException | None) -> str:
    """An error from Spark without its Java stack."""
    lines = [line for line in str(error).splitlines() if not re.match(r"\s+(at |\.\.\. \d+ more)|\s*$", line)]
    return "\n".join(dict.fromkeys(lines))[-2000:]


class _Job(threading.Thread):
    """Job groups belong to a thread, so the caller's own jobs are not touched."""

    def __init__(self, context: Any, layout: Layout, task: Any) -> None:
        super().__init__(name="ray-on-spark", daemon=True)
        self.group = f"ray-on-spark-{secrets.token_hex(4)}"
        self.error: Exception | None = None
        self._spark, self._layout, self._task = context, layout, task

    def run(self) -> None:
        from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests

        layout = self._layout
        try:
            self._spark.setJobGroup(self.group, f"Ray nodes: {layout}", interruptOnCancel=True)
            count = layout.nodes * layout.tasks_per_node
            tasks = self._spark.parallelize(range(count), count).map(self._task)
            if layout.resize:
                needs = TaskResourceRequests().cpus(layout.cpus)
                if layout.gpus:
                    needs.resource("gpu", layout.gpus)
                tasks = tasks.withResources(ResourceProfileBuilder().require(needs).build)
            tasks.collect()
        except Exception as error:
            self.error = error


def _hold(settings: NodeSettings, tasks_per_node: int, timeout_s: float, index: int) -> None:
    """One Spark task. It fails if its node ends, so that Spark starts another."""
    from pyspark import TaskContext

    if index % tasks_per_node:
        threading.Event().wait()  # It only keeps its cores for a node.
    devices = ""
    if settings.gpus:
        task: Any = TaskContext.get()
        given = task.resources().get("gpu")
        if not given or len(given.addresses) < settings.gpus:
            raise CapacityError(
                f"Spark gave the task fewer than {settings.gpus:g} GPU: check the discovery script"
            )
        devices = visible_devices(given.addresses, os.environ.get("CUDA_VISIBLE_DEVICES"))
    with started_node(settings, devices, timeout_s) as (node, _):
        raise node.failure()
