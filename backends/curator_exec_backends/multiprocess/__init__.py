"""Worker processes on this machine, under the core's scheduler, without Ray."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import attrs

from curator_exec import SpecError
from curator_exec.backend import Backend
from curator_exec.toolkit import checks

if TYPE_CHECKING:
    from curator_exec.backend import Cluster, Engine, PipelineSpec, Plan
    from curator_exec_backends.multiprocess.launcher import ForkServer

__all__ = ["MultiprocessBackend"]


class _Warm(threading.local):
    server: ForkServer | None = None


_warm = _Warm()


@attrs.frozen(kw_only=True)
class MultiprocessBackend(Backend):
    """The quickest way to use all of one machine.

    Attributes:
        num_cpus: The CPUs to share out. Default: those that this process's affinity and cgroups allow.
        num_gpus: The GPUs. Default: the NVIDIA devices that this process can see.
        resources: Custom resources, such as `{"neuron_cores": 2}`.
    """

    name = "multiprocess"
    single_machine = True

    num_cpus: int | None = None
    num_gpus: int | None = None
    resources: Mapping[str, float] = attrs.field(factory=dict, hash=False)

    def __attrs_post_init__(self) -> None:
        count = checks.optional(checks.whole(0))
        problems = checks.attribute_problems(self, num_cpus=count, num_gpus=count, resources=checks.AMOUNTS)
        if problems:
            raise SpecError(*(f"backend {self.name!r}: {problem}" for problem in problems))

    def own_cluster(self, *, gpus: bool = True) -> Cluster:
        """This machine. Looking for GPUs takes time, so a run does that only if it needs one."""
        from curator_exec.backend import Cluster

        (node,) = Cluster.this_machine(gpus=gpus).nodes
        declared = {"cpus": self.num_cpus, "gpus": self.num_gpus, "custom": dict(self.resources)}
        return Cluster(nodes=[attrs.evolve(node, **{k: v for k, v in declared.items() if v is not None})])  # type: ignore[arg-type]

    def translate(self, spec: PipelineSpec, cluster: Cluster) -> Plan:
        from curator_exec_backends.multiprocess.translate import translate

        return translate(spec)

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        from curator_exec_backends.multiprocess.launcher import ForkServer

        outer, _warm.server = _warm.server, ForkServer()
        try:
            yield
        finally:
            unused, _warm.server = _warm.server, outer
            if unused:
                unused.close()

    def open(self, spec: PipelineSpec, address: str | None, verbose: bool) -> Engine:
        from curator_exec_backends.multiprocess.engine import MultiprocessEngine
        from curator_exec_backends.multiprocess.launcher import ForkServer
        from curator_exec_backends.multiprocess.preload import request_for

        needs_gpus = any(s.settings.resources.gpus or s.settings.resources.gpu_memory_gb for s in spec.steps)
        cluster, server, _warm.server = self.own_cluster(gpus=needs_gpus), _warm.server, None
        return MultiprocessEngine(cluster, server or ForkServer(), preload=request_for(spec))
