"""Xenna's actor pool, changed so that it reserves in Ray, and neither drops nor repeats work. It overrides private methods.

The stock pool drops a task after three deaths, with the tasks queued beside it, and kills the calls of a worker
that it scales down.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from types import FunctionType, SimpleNamespace
from typing import Any

import attrs
import ray
from cosmos_xenna.ray_utils import actor_pool, stage_worker
from ray.exceptions import RayError, RayTaskError

from curator_exec_backends._ray.translate import ActorOptions

_CHECK_S = 1.0


def _is_death(error: BaseException | None) -> bool:
    """An error that was raised inside a worker can be an instance of these classes too."""
    return isinstance(error, actor_pool._ACTOR_DEATH_ERRORS) and not isinstance(error, RayTaskError)


class LosslessPool(actor_pool.ActorPool):  # type: ignore[misc]
    """Replaces a dead worker however often that happens: the workers' runtime bounds the deaths for each task."""

    def __init__(self, options: ActorOptions, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Ray chooses each worker's devices, as it alone knows which ones other jobs hold.
        self._params: Any = attrs.evolve(self._params, modify_cuda_visible_devices_env_var=False)
        self._reservation = attrs.evolve(options, runtime_env={}).as_arguments()
        self._draining: set[str] = set()
        self._without_room: list[Any] = []
        self._pings: dict[Any, str] = {}
        self._checked_at = time.monotonic()

    @property
    def is_changing(self) -> bool:
        """Whether workers are starting, or are finishing their work in order to stop."""
        return bool(self._draining or self._worker_groups_to_create or self.num_pending_actors)

    def forget_unplaced(self) -> None:
        """Give up the workers that found no room, ahead of a new plan."""
        self._without_room.clear()

    def add_actor_to_delete(self, worker: Any) -> None:
        """The worker gets no more tasks, and goes once it has none."""
        self._draining.add(worker.id)

    def delete_worker_groups(self) -> None:
        """Stop the drained workers."""
        self._worker_groups_to_create += self._without_room
        self._without_room.clear()
        for name in list(self._draining):
            if group := self._worker_groups.get(name):
                if self._is_busy(group):
                    continue
                self._delete_worker_group(name)
            for replacement in [w for w in self._worker_groups_to_create if w.id == name]:
                self._worker_groups_to_create.remove(replacement)
            self._draining.remove(name)

    def update(self) -> None:
        """One turn of the pool. Xenna itself notices a death only when it has a task on that worker."""
        super().update()
        if time.monotonic() - self._checked_at < _CHECK_S:
            return
        self._checked_at = time.monotonic()
        for ping in (
            ray.wait(list(self._pings), num_returns=len(self._pings), timeout=0)[0] if self._pings else ()
        ):
            self._has_died(self._ready_actors.get(self._pings.pop(ping)), ping)
        asked = set(self._pings.values())
        for name, actor in self._ready_actors.items():
            if not actor.is_running and name not in asked:
                self._pings[actor.actor_ref.__ray_ready__.remote()] = name

    def stop(self) -> None:
        """Xenna calls this when its loop ends, also in an error. The workers live on, so that they can tear down."""

    def kill(self) -> None:
        """End all workers, without waiting for those that are still starting, or stuck."""
        groups = (self._ready_actors, self._pending_actors, self._pending_node_actors)
        waiting = self._actors_waiting_for_node_setup.values()
        for actor in itertools.chain(*(group.values() for group in groups), *waiting):
            with contextlib.suppress(RayError):
                ray.kill(actor.actor_ref)

    def _create_actor_for_worker_group(self, *args: Any, **kwargs: Any) -> None:
        """Xenna's own method, which fixes the actor's options, with a class in view that adds the reservation."""
        stock = actor_pool.ActorPool._create_actor_for_worker_group
        reserving = SimpleNamespace(
            options=lambda **own: stage_worker.StageWorker.options(**own | self._reservation)
        )
        names = {**stock.__globals__, "stage_worker": SimpleNamespace(StageWorker=reserving)}
        FunctionType(stock.__code__, names)(self, *args, **kwargs)

    def _is_busy(self, group: Any) -> bool:
        return any(
            name not in self._ready_actors or self._ready_actors[name].is_running for name in group.actors
        )

    def _add_worker_group(self, worker: Any) -> bool:
        """A new worker waits for the draining one whose room it is to have."""
        if not self._draining and super()._add_worker_group(worker):
            return True
        self._without_room.append(worker)
        return False

    def _find_worker_groups_with_free_slots(self) -> list[Any]:
        """Xenna would queue a task behind another on the same node, while a worker elsewhere is idle."""
        groups = [g for g in super()._find_worker_groups_with_free_slots() if g.id_ not in self._draining]
        return [group for group in groups if not self._is_busy(group)] or groups

    def _move_pending_actor_to_ready_or_handle_failure(self, actor_id: str) -> None:
        group = self._worker_groups[self._pending_actors[actor_id].metadata.worker_group_id]
        try:
            super()._move_pending_actor_to_ready_or_handle_failure(actor_id)
        except RuntimeError as error:
            if not _is_death(error.__cause__):
                raise
            self.add_actor_to_create(group.worker_group)

    def _process_completed_task(self, actor: Any, slot_num: int, *args: Any, **kwargs: Any) -> bool:
        """A worker that dies while it hands over a task's outputs has not finished that task."""
        slot = actor.slots[slot_num]
        if not slot.has_task or self._has_died(actor, slot.get_task.object_ref.completed()):
            return False
        return bool(super()._process_completed_task(actor, slot_num, *args, **kwargs))

    def _has_died(self, actor: Any, ended_call: Any) -> bool:
        try:
            ray.get(ended_call)
        except RayError as error:
            if actor is not None and not _is_death(error):
                raise
            if actor is not None:
                self._handle_actor_death(actor.metadata.worker_group_id, error)
            return True
        return False

    def _handle_actor_death(self, wg_id: str, *args: Any, **kwargs: Any) -> None:
        self._consecutive_actor_deaths_by_wg_id.clear()
        for actor in self._ready_actors.values():
            for slot in actor.used_slots:
                slot.get_task.task.actor_death_retries = 0
        super()._handle_actor_death(wg_id, *args, **kwargs)
