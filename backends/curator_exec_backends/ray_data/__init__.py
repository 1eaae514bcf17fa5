"""Runs each step as a Ray Data `map_batches` over an actor pool."""

from __future__ import annotations

from typing import TYPE_CHECKING

from curator_exec.backend import Cluster, PipelineSpec, Plan
from curator_exec_backends._ray.backend import RayBackend
from curator_exec_backends.ray_data.translate import translate

if TYPE_CHECKING:
    from curator_exec_backends._ray.session import RaySession


class RayDataBackend(RayBackend):
    """The backend "ray_data"."""

    name = "ray_data"

    def translate(self, spec: PipelineSpec, cluster: Cluster) -> Plan:
        return translate(spec, cluster)

    def _session_class(self) -> type[RaySession]:
        from curator_exec_backends.ray_data.run import RayDataSession

        return RayDataSession
