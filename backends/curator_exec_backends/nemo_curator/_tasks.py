"""Wraps Curator's tasks between stages, so that they have the attributes that the core reads."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from typing import Any

from nemo_curator.tasks import EmptyTask, FileGroupTask

_ADDED = "_curator_exec_added"
_NOT_IDENTITY = {"_stage_perf", "_metadata", "_source_id", "dataset_name"}
_LISTING_POSITION = {"partition_index", "total_partitions"}


def rows_of(task: Any) -> int:
    """The rows that a task counts as in reports. As with our readers, a group of files is one."""
    return 1 if isinstance(task, FileGroupTask | EmptyTask) else int(task.num_items)


def annotate(task: Any, rows: int, *, keyed: bool) -> Any:
    """`task`, with `num_rows` and, if it is `keyed`, `resume_key`. The task's own attributes win."""
    added: dict[str, Any] = {} if rows == 1 else {"num_rows": rows}
    if keyed:
        added["resume_key"] = functools.partial(list, _identity(task))
    if added := {name: value for name, value in added.items() if not hasattr(task, name)}:
        vars(task).update(added, **{_ADDED: tuple(added)})
    return task


def plain(task: Any) -> Any:
    """`task` without what `annotate` added."""
    state = vars(task)
    for name in state.pop(_ADDED, ()):
        del state[name]
    return task


def _identity(task: Any) -> list[Any]:
    """A source's values, less its timings and all that changes when another file joins the input."""
    fields = {f.name: getattr(task, f.name) for f in dataclasses.fields(task) if f.name not in _NOT_IDENTITY}
    metadata = {key: value for key, value in task._metadata.items() if key not in _LISTING_POSITION}
    versions = []
    for path in task.data if isinstance(task, FileGroupTask) else ():
        with contextlib.suppress(OSError, TypeError, ValueError):  # A URL is known by its text alone.
            status = os.stat(path)
            versions.append((status.st_size, status.st_mtime_ns))
    return [type(task), fields, metadata, versions]
