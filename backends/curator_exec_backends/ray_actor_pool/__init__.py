"""Runs each step on a pool of plain Ray actors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from curator_exec.backend import Cluster, PipelineSpec, Plan
from curator_exec_backends._ray.backend import RayBackend
from curator_exec_backends.ray_actor_pool.translate import translate

if TYPE_CHECKING:
    from curator_exec_backends._ray.session import RaySession


class RayActorPoolBackend(RayBackend):
    """The backend "ray_actor_pool"."""

    name = "ray_actor_pool"

    def translate(self, spec: PipelineSpec, cluster: Cluster) -> Plan:
        return translate(spec, cluster)

    def _session_class(self) -> type[RaySession]:
        from curator_exec_backends.ray_actor_pool.run import RayActorPoolSession

        return RayActorPoolSession
