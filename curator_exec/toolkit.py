"""Helpers for people who write stages or backends. The stage library and the adapters use nothing else of the core's."""

from curator_exec._authoring.context import DroppedRows, position_in_source, report_failure, run_outputs
from curator_exec._identity.caches import CacheIdentity
from curator_exec._identity.files import file_digest
from curator_exec._identity.stage import fingerprint
from curator_exec._identity.untracked import untracked
from curator_exec._model.shard import Shard
from curator_exec._util import checks
from curator_exec._util.functions import is_async
from curator_exec._util.identity import describe, digest
from curator_exec._util.machine import (
    DEVICE_VARIABLES,
    gpu_ids,
    gpu_memory_gb,
    listed_devices,
    thread_variables,
    usable_cpus,
    usable_memory_gb,
)
from curator_exec._util.processes import die_with_parent, exit_cause, reuse_freed_memory
from curator_exec._util.row_calls import FatalError, RetryLaterError, RowCalls
from curator_exec._util.scratch import scratch_folder
from curator_exec._util.secrets import hidden
from curator_exec._util.urls import masked

__all__ = [
    "DEVICE_VARIABLES",
    "CacheIdentity",
    "DroppedRows",
    "FatalError",
    "RetryLaterError",
    "RowCalls",
    "Shard",
    "checks",
    "describe",
    "die_with_parent",
    "digest",
    "exit_cause",
    "file_digest",
    "fingerprint",
    "gpu_ids",
    "gpu_memory_gb",
    "hidden",
    "is_async",
    "listed_devices",
    "masked",
    "position_in_source",
    "report_failure",
    "reuse_freed_memory",
    "run_outputs",
    "scratch_folder",
    "thread_variables",
    "untracked",
    "usable_cpus",
    "usable_memory_gb",
]
