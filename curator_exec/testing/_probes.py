"""Stages and helpers that let a test see what happens inside workers."""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import attrs

from curator_exec._authoring.context import NodeInfo, WorkerInfo
from curator_exec._authoring.stage import ProcessingStage

_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "NEURON_RT_VISIBLE_CORES",
    "NEURON_RT_NUM_CORES",
    "OMP_NUM_THREADS",
    "FLAVOUR",
)


@attrs.frozen
class Log:
    """Events in a file that any process can append to."""

    path: str

    def add(self, kind: str, **facts: Any) -> None:
        """Record an event, with this process's id and the time."""
        with open(self.path, "ab", buffering=0) as file:
            file.write(
                json.dumps({"kind": kind, "pid": os.getpid(), "at": time.time(), **facts}).encode() + b"\n"
            )

    def of(self, kind: str | None = None, **facts: Any) -> list[dict[str, Any]]:
        """The events of one kind that have these facts."""
        if not os.path.exists(self.path):
            return []
        with open(self.path) as file:
            events = [json.loads(line) for line in file if line.endswith("\n")]
        return [e for e in events if kind in (None, e["kind"]) and facts.items() <= e.items()]

    def count(self, kind: str, fact: str, **facts: Any) -> Counter[Any]:
        """How often each value of `fact` occurs among some events."""
        return Counter(event[fact] for event in self.of(kind, **facts))

    def first_time(self, name: str) -> bool:
        """True only for the first caller, in any process."""
        try:
            os.close(os.open(f"{self.path}.{name}", os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            return False
        return True

    def most_at_once(self, **facts: Any) -> int:
        """The most workers that were between `setup` and `teardown` together."""
        live = most = 0
        for event in self.of(**facts):
            live += {"setup": 1, "teardown": -1}.get(event["kind"], 0)
            most = max(most, live)
        return most


def wait_until(condition: Callable[[], object], seconds: float = 120) -> None:
    """Return once `condition` holds. The limit only keeps a broken run from hanging."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the awaited condition never came about")
        time.sleep(0.02)


def after(seconds: float, value: Any) -> Any:
    """`value`, slowly."""
    time.sleep(seconds)
    return value


def is_alive(pid: int) -> bool:
    """Whether a process exists and is more than a zombie."""
    try:
        os.kill(pid, 0)
        if os.path.isdir("/proc"):
            with open(f"/proc/{pid}/stat") as file:
                return file.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
    return True


class Probe(ProcessingStage[Any, Any]):
    """Logs each of its hooks, and passes each task through `action`."""

    def __init__(self, log: Log, name: str = "probe", action: Callable[[Any], Any] | None = None) -> None:
        self._log, self.name, self._action = log, name, action

    def setup_on_node(self, node: NodeInfo) -> None:
        time.sleep(0.2)  # Long enough for another worker to overtake it, if it could.
        self._stray = True
        self._log.add("node", stage=self.name, node=node.node_id)

    def setup(self, worker: WorkerInfo) -> None:
        self._where = {"stage": self.name, "node": worker.node_id}
        variables = {name: os.environ.get(name) for name in _VARIABLES}
        self._log.add(
            "setup", devices=dict(worker.devices), stray="_stray" in vars(self), **variables, **self._where
        )

    def process(self, task: Any) -> Any:
        self._log.add("call", task=task if isinstance(task, int | str) else None, **self._where)
        return self._action(task) if self._action else task

    def teardown(self) -> None:
        self._log.add("teardown", **self._where)


class BatchProbe(Probe):
    """As `Probe`, for whole batches."""

    def process_batch(self, tasks: list[Any]) -> list[Any]:
        self._log.add("batch", size=len(tasks), **self._where)
        return [self.process(task) for task in tasks]
