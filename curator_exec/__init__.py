"""Write a stage once; run it the same way on Ray Data, a Ray actor pool or Xenna."""

from curator_exec._authoring.context import (
    NodeInfo,
    RunInfo,
    WorkerInfo,
    claim_output,
    count,
    count_dropped,
    task_ids,
)
from curator_exec._authoring.function import stage
from curator_exec._authoring.stage import Barrier, CompositeStage, ProcessingStage
from curator_exec._values.errors import (
    BackendError,
    CapacityError,
    CuratorError,
    SpecError,
    StageError,
    UnsupportedError,
)
from curator_exec._values.settings import Placement, Resources

__all__ = [
    "BackendError",
    "Barrier",
    "CapacityError",
    "CompositeStage",
    "CuratorError",
    "NodeInfo",
    "Placement",
    "ProcessingStage",
    "Resources",
    "RunInfo",
    "SpecError",
    "StageError",
    "UnsupportedError",
    "WorkerInfo",
    "claim_output",
    "count",
    "count_dropped",
    "stage",
    "task_ids",
]
