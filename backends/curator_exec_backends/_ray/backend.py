"""The options that all Ray backends take."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import attrs

from curator_exec import SpecError
from curator_exec.backend import Backend, Cluster, Engine, Node, PipelineSpec, Plan
from curator_exec.toolkit import checks, usable_cpus
from curator_exec_backends._ray.environment import borrowed_environment
from curator_exec_backends._ray.native import Fallback, NativeScheduler, translate_phases
from curator_exec_backends._ray.translate import ActorPoolPlan

if TYPE_CHECKING:
    from curator_exec_backends._ray.autoscaler import Autoscaler
    from curator_exec_backends._ray.nodes import NodeReader


@attrs.frozen(kw_only=True)
class RayBackend(Backend):
    """The base of the Ray backends. `RayActorPoolBackend` describes its options."""

    num_cpus: int | None = None
    num_gpus: int | None = None
    resources: Mapping[str, float] = attrs.field(factory=dict, hash=False)
    object_store_memory_gb: float | None = None
    autoscaling: bool | None = None
    spare_nodes: Sequence[Mapping[str, Any]] = attrs.field(default=(), hash=False)

    def __attrs_post_init__(self) -> None:
        if problems := checks.attribute_problems(
            self,
            num_cpus=checks.optional(checks.whole()),
            num_gpus=checks.optional(checks.whole()),
            resources=checks.optional(checks.AMOUNTS),
            object_store_memory_gb=checks.optional(checks.number(0.08)),
            autoscaling=checks.optional(checks.FLAG),
        ):
            raise SpecError(*(f"backend {self.name!r}: {problem}" for problem in problems))
        self._spare()

    def translate(self, spec: PipelineSpec, cluster: Cluster) -> Plan:
        return Plan(steps=[ActorPoolPlan.of(step, cluster.at_most) for step in spec.steps])

    def open(self, spec: PipelineSpec, address: str | None, verbose: bool) -> Engine:
        with self._connected(spec, address, verbose) as parts:
            from curator_exec_backends._ray.actor_pool import ActorPoolEngine

            return ActorPoolEngine(*parts)

    @contextlib.contextmanager
    def _connected(
        self, spec: PipelineSpec, address: str | None, verbose: bool
    ) -> Iterator[tuple[NodeReader, Autoscaler, contextlib.ExitStack]]:
        """What an engine is made of. It takes the connection over from the stack."""
        with borrowed_environment():
            from curator_exec_backends._ray.autoscaler import Autoscaler
            from curator_exec_backends._ray.connection import connect
            from curator_exec_backends._ray.nodes import NodeReader
        gb = self.object_store_memory_gb
        embedded = {
            "num_cpus": usable_cpus() if self.num_cpus is None else int(self.num_cpus),
            "num_gpus": self.num_gpus and int(self.num_gpus),
            "resources": {name: float(amount) for name, amount in (self.resources or {}).items()},
            "object_store_memory": gb and int(gb * 2**30),
        }
        with contextlib.ExitStack() as stack:
            is_ours = stack.enter_context(connect(address, embedded, verbose=verbose))
            autoscaler = Autoscaler(False if is_ours else self.autoscaling, self._spare())
            stack.callback(autoscaler.close)
            yield NodeReader(spec), autoscaler, stack

    def _spare(self) -> Sequence[Node]:
        return Cluster.from_dict({"spare": self.spare_nodes}, f"backend {self.name!r}: spare_nodes").spare


class NativeBackend(RayBackend):
    """A backend whose engine schedules what it can. The rest runs on the actor pool."""

    _scheduler: ClassVar[NativeScheduler]

    def translate(self, spec: PipelineSpec, cluster: Cluster) -> Plan:
        return translate_phases(self._scheduler, spec, cluster)

    def open(self, spec: PipelineSpec, address: str | None, verbose: bool) -> Engine:
        with self._connected(spec, address, verbose) as parts:
            from curator_exec_backends._ray.engine import RayEngine

            return RayEngine(spec, self._scheduler, *parts)

    def for_pool(self) -> Backend:
        return _ForPool(self)


@attrs.frozen
class _ForPool(Backend):
    """A backend's cluster and options, always on the actor pool."""

    backend: NativeBackend

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.backend.name

    def missing(self) -> str | None:
        return self.backend.missing()

    def translate(self, spec: PipelineSpec, cluster: Cluster) -> Plan:
        reason = f"{self.backend._scheduler.name} cannot schedule this, because {Fallback.POOL.value}"
        return attrs.evolve(RayBackend.translate(self.backend, spec, cluster), reason=reason)

    def open(self, spec: PipelineSpec, address: str | None, verbose: bool) -> Engine:
        return RayBackend.open(self.backend, spec, address, verbose)
