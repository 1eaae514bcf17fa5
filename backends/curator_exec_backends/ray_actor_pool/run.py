"""Carries work to plain Ray actors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ray

from curator_exec.backend import Assignment, Plan, Result, Seat, Work
from curator_exec_backends._ray.session import CONCURRENT_CALLS, RaySession
from curator_exec_backends.ray_actor_pool.actor import CuratorWorker

_Actor: Any = ray.remote(max_concurrency=CONCURRENT_CALLS)(CuratorWorker)


class RayActorPoolSession(RaySession):
    """One run on the actor pool."""

    latency_s = 0.005

    def prepare(self, plan: Plan, assignments: Sequence[Assignment]) -> None:
        super().prepare(plan, assignments)
        self._actors: dict[str, Any] = {}

    def hire(self, seat: Seat, options: dict[str, Any]) -> None:
        actor = self._actors[seat.id] = _Actor.options(**options).remote()
        self.hired(seat, actor)

    def carry(self, seat: Seat, work: Work, refs: Sequence[Any]) -> None:
        stream, work_id = self._actors[seat.id].process.remote(work, *refs), work.id

        def answer() -> tuple[Result, Sequence[Any]]:
            ended.result()
            first, *stored = stream
            return ray.get(first), stored

        ended = stream.completed().future()
        ended.add_done_callback(lambda _: self.answered(seat, work_id, answer))

    def forget(self, seat: Seat) -> None:
        self._actors.pop(seat.id, None)
