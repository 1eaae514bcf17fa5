"""Runs each phase as a Ray Data dataset, with a `map_batches` over an actor pool for each step."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from curator_exec.backend import Node, PoolLayout, StepSpec
from curator_exec_backends._ray.backend import NativeBackend
from curator_exec_backends._ray.engine_plan import EnginePlan
from curator_exec_backends._ray.environment import borrowed_environment, kept_log_level
from curator_exec_backends._ray.native import NativeScheduler
from curator_exec_backends.ray_data.translate import MapBatchesPlan, TaskPool, translate

if TYPE_CHECKING:
    from curator_exec_backends._ray.execution import Execution, Launch

__all__ = ["RayDataBackend"]


class _RayData(NativeScheduler):
    name = "Ray Data"
    latency_s = 0.15
    spare_bundles = 2
    waits_for_room = True

    def translate(
        self, steps: Sequence[StepSpec], pools: Sequence[PoolLayout], nodes: Sequence[Node]
    ) -> Sequence[EnginePlan]:
        return translate(steps, pools, nodes)

    def most_tasks(self, plans: Sequence[EnginePlan]) -> int | None:
        return (
            1 if isinstance(plans[-1], MapBatchesPlan) and isinstance(plans[-1].compute, TaskPool) else None
        )

    def load(self) -> None:
        _prepare_feed()
        with borrowed_environment(), kept_log_level("ray.data"):
            import ray.data  # noqa: F401

    def launch(self, launch: Launch) -> Execution:
        self.load()
        from curator_exec_backends.ray_data.dataset import DatasetExecution

        with borrowed_environment():
            return DatasetExecution(launch)


def _prepare_feed() -> None:
    """Have an idle Ray worker ready for the feed. It imports Ray Data while this process does.

    If that is done, the call only resets the worker's idle time: Ray would end it once the actors hold the CPUs.
    """
    import ray

    from curator_exec_backends._ray.nodes import run_on

    module = "ray" if "ray.data" in sys.modules else "ray.data"
    run_on(ray.get_runtime_context().get_node_id(), _import, module)


def _import(module: str) -> None:
    importlib.import_module(module)


class RayDataBackend(NativeBackend):
    """The backend "ray_data", which lets Ray Data schedule the work. Its options are those of `RayActorPoolBackend`.

    The dataset has the name of the pipeline, and an operator `MapBatches(STAGE)` for each step.
    """

    name = "ray_data"
    _scheduler = _RayData()
