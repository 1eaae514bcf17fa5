"""Hands a run's gauges to Ray's Prometheus exporter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ray.util.metrics import Gauge


class Exporter:
    """Publishes from a process that is connected to Ray, which puts "ray_" before each name."""

    def __init__(self) -> None:
        self._gauges: dict[str, Gauge] = {}

    def publish(self, gauges: Sequence[tuple[str, Mapping[str, str], float]]) -> None:
        """Set each gauge, given as a name, tags and a value. A name always comes with the same tag keys."""
        for name, tags, value in gauges:
            if name not in self._gauges:
                self._gauges[name] = Gauge(name, name.replace("_", " "), tuple(tags))
            self._gauges[name].set(value, dict(tags))
