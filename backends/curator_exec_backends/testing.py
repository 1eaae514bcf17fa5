"""A Ray cluster of several nodes on this machine, for tests. It stays on loopback and contacts nothing."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import ray
from ray.cluster_utils import Cluster

from curator_exec.backend import Node
from curator_exec_backends._ray.environment import borrowed_environment
from curator_exec_backends._ray.internals import forget_token, private_start, without_log_monitor

__all__ = ["SimulatedCluster"]

_QUICK_DEATH = {  # A lost node is noticed in about five seconds rather than forty.
    "health_check_initial_delay_ms": 10_000,  # On a busy machine, a new node takes a while to answer.
    "health_check_period_ms": 1000,
    "health_check_failure_threshold": 4,
    "object_manager_pull_timeout_ms": 2000,  # And its objects are given up soon after, not half a minute later.
}


class SimulatedCluster:
    """A context manager. Inside it this process is connected, and child processes find it by `RAY_ADDRESS`.

    Args:
        head_cpus: The head has none by default, as in most real clusters.
        metrics: Whether the head serves Ray's metrics. That adds seconds to its start.
    """

    def __init__(self, head_cpus: int = 0, object_store_mb: int = 500, *, metrics: bool = False) -> None:
        self.ids: dict[str, str] = {}
        """Node ids by name. The head is "head"."""
        self._head_cpus, self._store = head_cpus, object_store_mb * 2**20
        self._metrics = metrics
        self._nodes: dict[str, Any] = {}
        self._token = secrets.token_hex(32)

    @classmethod
    @contextlib.contextmanager
    def standard(cls, *, metrics: bool = False) -> Iterator[Self]:
        """The cluster that `curator_exec.testing.ClusterConformance` expects. Its devices are only declared."""
        with cls(metrics=metrics) as cluster:
            cores = {"neuron_cores": 2}
            cluster.add_node(
                "large", cpus=4, gpus=2, custom=cores, labels={"zone": "a", Node.GPU_MEMORY_LABEL: "80"}
            )
            cluster.add_node("small", cpus=2, custom=cores, labels={"zone": "b"})
            yield cluster

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as exits:
            exits.callback(forget_token)
            self._cluster = Cluster()
            exits.callback(self._shut_down)
            self._start(
                "head", num_cpus=self._head_cpus, include_dashboard=False, _system_config=_QUICK_DEATH
            )
            variables = {
                "RAY_ADDRESS": self._cluster.address,
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": self._token,
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            }
            exits.enter_context(borrowed_environment(**variables))
            with private_start(self._token):
                ray.init(self._cluster.address, log_to_driver=False, configure_logging=False)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def add_node(
        self,
        name: str,
        *,
        cpus: int,
        gpus: int = 0,
        memory_gb: float = 4,
        custom: Mapping[str, float] | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> str:
        """Start a node, and return its id."""
        return self._start(
            name,
            num_cpus=cpus,
            num_gpus=gpus,
            memory=int(memory_gb * 2**30),
            resources=dict(custom or {}),
            labels=dict(labels or {}),
        )

    def kill_node(self, name: str, *, wait: bool = True) -> None:
        """End a node's processes without warning. With `wait`, return once Ray knows."""
        self._end(name, wait=wait, graceful=False)

    def remove_node(self, name: str) -> None:
        """Shut a node down. It tells Ray, so this is quicker than `kill_node`."""
        self._end(name, wait=True, graceful=True)

    def _end(self, name: str, *, wait: bool, graceful: bool) -> None:
        node_id = self.ids[name]
        if node := self._nodes.pop(name, None):
            self._cluster.remove_node(node, allow_graceful=graceful)
        while wait and any(entry["Alive"] for entry in ray.nodes() if entry["NodeID"] == node_id):
            time.sleep(0.1)

    @contextlib.contextmanager
    def reserved(self, bundles: Sequence[Mapping[str, float]]) -> Iterator[Any]:
        """A placement group that is ready. To a run that does not name it, it is another job."""
        before = ray.available_resources().get("CPU", 0)
        group = ray.util.placement_group([dict(bundle) for bundle in bundles])
        try:
            if not group.wait(60):
                raise TimeoutError(f"the cluster has no room for {bundles}")
            self._await_free_cpus(before - sum(bundle.get("CPU", 0) for bundle in bundles))
            yield group
        finally:
            ray.util.remove_placement_group(group)
            self._await_free_cpus(before)

    def _await_free_cpus(self, count: float) -> None:
        deadline = time.monotonic() + 3
        while ray.available_resources().get("CPU", 0) != count and time.monotonic() < deadline:
            time.sleep(0.05)

    def _start(self, name: str, **options: Any) -> str:
        with private_start(self._token, metrics=self._metrics and name == "head"), without_log_monitor():
            self._nodes[name] = self._cluster.add_node(object_store_memory=self._store, **options)
        self.ids[name] = self._nodes[name].node_id
        return self.ids[name]

    def _shut_down(self) -> None:
        with borrowed_environment():
            ray.shutdown()
            self._cluster.shutdown()
