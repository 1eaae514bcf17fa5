"""What the driver knows of the workers of one execution."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs

from curator_exec.backend import Bundle, Node, PhaseRun, WorkerEvent
from curator_exec_backends._ray.execution import Launch
from curator_exec_backends._ray.hub import Registration
from curator_exec_backends._ray.translate import ActorOptions

_STRAGGLER_S = 5  # How long work waits for the rest of an unsized pool that has some workers.
_STALL_S = 120
_BUSY = 0.6  # From this share of its workers' time on, a step would gain from more of them.


class WorkerRegistry:
    """Who is up, who is missing, and how busy each step is. Steps are known by their index in the pipeline."""

    def __init__(self, launch: Launch, least_workers: Sequence[int]) -> None:
        self._began = self._changed = time.monotonic()
        self.opened_at = self.startup_s = 0.0
        """When work began to flow, and how long the workers had taken to be ready."""
        self.live: dict[str, Registration] = {}
        self.actors: list[Any] = []
        self.nodes: set[str] = set()
        self._reserved = {
            s.index: _amounts(p.options) for s, p in zip(launch.steps, launch.plans, strict=True)
        }
        self._least = {step.index: count for step, count in zip(launch.steps, least_workers, strict=True)}
        self._needed = {
            s.index: min(count, count if s.settings.sizing else 1)
            for s, count in zip(launch.steps, least_workers, strict=True)
        }
        self._owed, self._set_up = Counter(self._needed), Counter[int]()
        self.busy_s = dict.fromkeys(self._least, 0.0)
        self.longest_s = 0.0
        """The most that one step has spent on one bundle."""
        self._per_row = {s.index for s in launch.steps if s.settings.per_row and s.settings.concurrent}
        self.bundles_at_once = {
            s.index: 2
            if s.index in self._per_row
            else PhaseRun.CONCURRENT_BUNDLES
            if s.settings.concurrent
            else 1
            for s in launch.steps
        }
        """How many bundles keep one worker busy. Where calls are on rows, that depends on the tasks."""

    def joined(self, worker: Registration) -> None:
        """A worker has its process and its resources."""
        self.live[worker.context.worker_id], self._changed = worker, time.monotonic()
        if worker.actor is not None:
            self.actors.append(worker.actor)
        self.nodes.add(worker.context.node_id)
        self._owed -= Counter([worker.context.step])

    def changed(self, event: WorkerEvent) -> None:
        """Follow a worker's life."""
        if event.kind != "logged":
            self.touch()
        if event.kind in ("ready", "failed", "crashed"):
            self._set_up[event.step] += 1
        elif event.kind in ("ended", "died"):
            self.live.pop(event.worker_id, None)
            # Its replacement may have joined before the death was known.
            self._owed[event.step] += (
                event.kind == "died" and self.counts()[event.step] < self._needed[event.step]
            )

    def measure(self, bundle: Bundle) -> None:
        """Take in the times on a bundle's account."""
        for step in self.busy_s:
            if events := [event for event in bundle.account.events if event.step == step]:
                seconds, tasks = sum(event.seconds for event in events), sum(event.tasks for event in events)
                self.busy_s[step] += seconds
                self.longest_s = max(self.longest_s, seconds)
                if step in self._per_row and tasks:
                    wanted = math.ceil(max(event.credit for event in events) / tasks) + 1
                    self.bundles_at_once[step] = min(max(2, wanted), PhaseRun.CONCURRENT_BUNDLES)

    def counts(self) -> Counter[int]:
        """How many workers each step has."""
        return Counter(worker.context.step for worker in self.live.values())

    def saturated(self) -> list[int]:
        """The steps whose workers have been busy for most of the time."""
        counts, worked_s = self.counts(), time.monotonic() - self.opened_at
        return [step for step, seconds in self.busy_s.items() if seconds >= _BUSY * worked_s * counts[step]]

    def is_open(self) -> bool:
        """Whether work may flow. It waits for whole pools, so that their first workers do not take it all."""
        if not self.opened_at:
            awaited = self._least if self.quiet_s < _STRAGGLER_S else self._needed
            if all(self._set_up[step] >= count for step, count in awaited.items()):
                self.opened_at = time.monotonic()
                self.startup_s = self._changed - self._began
        return bool(self.opened_at)

    def touch(self) -> None:
        """Count the wait for missing workers from now."""
        self._changed = time.monotonic()

    @property
    def quiet_s(self) -> float:
        """How long ago a worker last came, was set up or left."""
        return time.monotonic() - self._changed

    @property
    def is_short(self) -> bool:
        """Whether a worker that must start, or replace a dead one, has not done so yet."""
        return self._owed.total() > 0

    @property
    def is_stalled(self) -> bool:
        """Whether it has been short for so long that another job must have taken the room."""
        return self.is_short and self.quiet_s > _STALL_S

    def pending(self, step: int) -> int:
        """The workers of a step that are not ready yet."""
        return max(self._owed[step], 0 if self.opened_at else self._least[step] - self._set_up[step])

    def without_ours(self, nodes: Sequence[Node]) -> list[Node]:
        """`nodes` as they would be once these workers had ended."""
        ours: dict[str, Counter[str]] = {node.key: Counter() for node in nodes}
        for worker in self.live.values():
            ours.get(worker.context.node_id, Counter()).update(self._reserved[worker.context.step])
        return [
            attrs.evolve(
                n, in_use={k: left for k, used in n.in_use.items() if (left := used - ours[n.key][k]) > 0.01}
            )
            for n in nodes
        ]


def _amounts(options: ActorOptions) -> dict[str, float]:
    held = options.as_resources()
    return {"CPU": held.cpus, "GPU": held.gpus, "memory": held.memory_gb, **held.custom}
