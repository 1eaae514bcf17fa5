"""What the author of a backend needs. The guide is docs/writing-a-backend.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from curator_exec._model.cluster import Cluster as Cluster
    from curator_exec._model.cluster import Node as Node
    from curator_exec._model.settings import Autoscale as Autoscale
    from curator_exec._model.settings import Fixed as Fixed
    from curator_exec._model.settings import PerNode as PerNode
    from curator_exec._model.settings import Settings as Settings
    from curator_exec._planning.backend import Backend as Backend
    from curator_exec._planning.engine import Engine as Engine
    from curator_exec._planning.engine import Handover as Handover
    from curator_exec._planning.engine import Lost as Lost
    from curator_exec._planning.engine import Notice as Notice
    from curator_exec._planning.engine import PhasePlan as PhasePlan
    from curator_exec._planning.engine import PhaseRun as PhaseRun
    from curator_exec._planning.plan import Note as Note
    from curator_exec._planning.plan import Plan as Plan
    from curator_exec._planning.plan import PoolPlan as PoolPlan
    from curator_exec._planning.plan import StepPlan as StepPlan
    from curator_exec._planning.pools import PoolLayout as PoolLayout
    from curator_exec._scheduler.engine import ScheduledEngine as ScheduledEngine
    from curator_exec._scheduler.workers import WorkerSlot as WorkerSlot
    from curator_exec._spec.spec import PipelineSpec as PipelineSpec
    from curator_exec._spec.spec import StepSpec as StepSpec
    from curator_exec._worker.bundle import Bundle as Bundle
    from curator_exec._worker.bundle import Result as Result
    from curator_exec._worker.codec import Payload as Payload
    from curator_exec._worker.coordinator import StepCoordinator as StepCoordinator
    from curator_exec._worker.events import WorkerContext as WorkerContext
    from curator_exec._worker.events import WorkerEvent as WorkerEvent
    from curator_exec._worker.step_runner import StepRunner as StepRunner

# Each name is loaded when it is used, so that a worker imports no more than it needs.
_NAMES = {
    "_model.cluster": "Cluster Node",
    "_model.settings": "Autoscale Fixed PerNode Settings",
    "_planning.backend": "Backend",
    "_planning.engine": "Engine Handover Lost Notice PhasePlan PhaseRun",
    "_planning.plan": "Note Plan PoolPlan StepPlan",
    "_planning.pools": "PoolLayout",
    "_scheduler.engine": "ScheduledEngine",
    "_scheduler.workers": "WorkerSlot",
    "_spec.spec": "PipelineSpec StepSpec",
    "_worker.bundle": "Bundle Result",
    "_worker.codec": "Payload",
    "_worker.coordinator": "StepCoordinator",
    "_worker.events": "WorkerContext WorkerEvent",
    "_worker.step_runner": "StepRunner",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"curator_exec.{_MODULES[name]}"), name)
