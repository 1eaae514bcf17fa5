"""The options that all Ray backends take."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from curator_exec import SpecError
from curator_exec.backend import Backend, Cluster, Node, PipelineSpec, Session
from curator_exec_backends._ray.environment import borrowed_environment

if TYPE_CHECKING:
    from curator_exec_backends._ray.session import RaySession


@attrs.frozen(kw_only=True)
class RayBackend(Backend):
    """A backend on Ray.

    Attributes:
        num_cpus: The CPUs of the embedded cluster, which is started when there is no other. Default: all.
        num_gpus: Its GPUs. Default: all that Ray detects.
        resources: Its custom resources.
        object_store_memory_gb: The size of its object store. Default: Ray's choice.
        autoscaling: Whether the cluster can grow. By default this is detected.
        spare_nodes: The nodes that an autoscaler may add, written as in a cluster file. With them, a stage that
            could never fit is refused at once.
    """

    num_cpus: int | None = None
    num_gpus: int | None = None
    resources: Mapping[str, float] = attrs.field(factory=dict, hash=False)
    object_store_memory_gb: float | None = None
    autoscaling: bool | None = None
    spare_nodes: Sequence[Mapping[str, Any]] = attrs.field(default=(), hash=False)

    def __attrs_post_init__(self) -> None:
        rules = {
            "num_cpus": (type(self.num_cpus) is int and self.num_cpus >= 0, "a whole number"),
            "num_gpus": (type(self.num_gpus) is int and self.num_gpus >= 0, "a whole number"),
            "resources": (
                isinstance(self.resources, Mapping) and all(map(_is_amount, self.resources.values())),
                "names mapped to amounts",
            ),
            "object_store_memory_gb": (_is_amount(self.object_store_memory_gb, 0.08), "0.08 or more"),
            "autoscaling": (isinstance(self.autoscaling, bool), "True or False"),
        }
        if problems := [
            f"backend {self.name!r}: {name}={getattr(self, name)!r}: use {fix}"
            for name, (valid, fix) in rules.items()
            if not valid and getattr(self, name) is not None
        ]:
            raise SpecError(*problems)
        self._spare()

    def open(self, spec: PipelineSpec, address: str | None, verbose: bool) -> Session:
        with borrowed_environment():
            from curator_exec_backends._ray.autoscaler import Autoscaler
            from curator_exec_backends._ray.connection import connect
            from curator_exec_backends._ray.nodes import Survey

            session_class = self._session_class()
        gb = self.object_store_memory_gb
        embedded = {
            "num_cpus": self.num_cpus,
            "num_gpus": self.num_gpus,
            "resources": dict(self.resources or {}),
            "object_store_memory": gb and int(gb * 2**30),
        }
        with contextlib.ExitStack() as stack:
            is_ours = stack.enter_context(connect(address, embedded, verbose=verbose))
            autoscaler = Autoscaler(False if is_ours else self.autoscaling, self._spare())
            stack.callback(autoscaler.close)
            session = session_class(spec, Survey(spec), autoscaler, verbose=verbose)
            session.exits.push(stack.pop_all())
        return session

    @abc.abstractmethod
    def _session_class(self) -> type[RaySession]:
        """Import the engine."""

    def _spare(self) -> Sequence[Node]:
        return Cluster.from_dict({"spare": self.spare_nodes}, f"backend {self.name!r}: spare_nodes").spare


def _is_amount(value: Any, least: float = 0) -> bool:
    return type(value) in (int, float) and least <= value < float("inf")
