"""Tells whether a cluster can grow, and asks it to."""

from __future__ import annotations

from collections.abc import Sequence

import ray

from curator_exec.backend import Cluster, Demand, Node


class Autoscaler:
    """One run's dealings with Ray's autoscaler. `enabled` is None if that has to be detected."""

    def __init__(self, enabled: bool | None, spare: Sequence[Node]) -> None:
        self._enabled, self._spare = enabled, spare
        self._asked: list[dict[str, float]] = []

    def describe(self, nodes: Sequence[Node]) -> Cluster:
        """`nodes`, with what is known about those that may come."""
        if self._enabled is None:
            self._enabled = bool(self._spare) or not any(node.cpus for node in nodes)
        return Cluster(nodes=nodes, can_grow=self._enabled, spare=self._spare if self._enabled else ())

    def request(self, demands: Sequence[Demand]) -> Sequence[Demand]:
        """As `Session.request`."""
        bundles = [{"CPU": d.settings.resources.cpus} for d in demands for _ in range(d.count)]
        if bundles != self._asked:
            self._asked = bundles
            ray.autoscaler.sdk.request_resources(bundles=bundles)
        return ()

    def close(self) -> None:
        """Withdraw all demand."""
        self.request(())
