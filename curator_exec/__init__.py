"""Write a pipeline of stages once, and run it the same way on one machine or on a cluster."""

import importlib
from typing import TYPE_CHECKING, Any

from curator_exec._authoring.composite import Branch, CompositeStage
from curator_exec._authoring.context import (
    NodeInfo,
    RunInfo,
    WorkerInfo,
    claim_output,
    count,
    count_dropped,
    observe,
    revoke_output,
    task_ids,
)
from curator_exec._authoring.function import stage
from curator_exec._authoring.preview import PreviewInfo
from curator_exec._authoring.stage import Barrier, ProcessingStage
from curator_exec._model.distribution import Distribution
from curator_exec._model.errors import (
    BackendError,
    CapacityError,
    CuratorError,
    SpecError,
    StageError,
    UnsupportedError,
)
from curator_exec._model.paths import PathUse
from curator_exec._model.settings import Placement, Resources
from curator_exec._pipeline import Pipeline, Stream

if TYPE_CHECKING:
    from curator_exec._reporting.result import Bottleneck, Failure, RunResult, StageStats

__all__ = [
    "BackendError",
    "Barrier",
    "Bottleneck",
    "Branch",
    "CapacityError",
    "CompositeStage",
    "CuratorError",
    "Distribution",
    "Failure",
    "NodeInfo",
    "PathUse",
    "Pipeline",
    "Placement",
    "PreviewInfo",
    "ProcessingStage",
    "Resources",
    "RunInfo",
    "RunResult",
    "SpecError",
    "StageError",
    "StageStats",
    "Stream",
    "UnsupportedError",
    "WorkerInfo",
    "claim_output",
    "count",
    "count_dropped",
    "observe",
    "revoke_output",
    "stage",
    "task_ids",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    results = importlib.import_module(f"{__name__}._reporting.result")  # On use, as no worker needs them.
    return getattr(results, name)
