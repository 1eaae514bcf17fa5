"""Opens the last step's outputs for the caller, and puts them in order."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Generator, Sequence
from typing import Any

from curator_exec._authoring.context import TaskId
from curator_exec._driver.failures import FailurePolicy
from curator_exec._driver.sources import SourceTracker
from curator_exec._worker.codec import AS_THEY_ARE, Encoded, decode
from curator_exec._worker.ids import Ids
from curator_exec._worker.messages import ErrorInfo, LocalCause
from curator_exec.storage import StagedPath

Batch = tuple[Sequence[TaskId], Sequence[Any]]


def opened(
    ids: Sequence[TaskId], items: Sequence[Encoded], stage: str, policy: FailurePolicy, sources: SourceTracker
) -> Batch:
    """The tasks. One that cannot be unpickled is a failure of `stage`, which made it."""
    if AS_THEY_ARE.issuperset(map(type, items)):
        return ids, items
    kept, tasks = [], []
    for task_id, item in zip(ids, items, strict=True):
        try:
            tasks.append(decode(item))
        except Exception as error:
            sources.fail(task_id)
            text = f"its output cannot be unpickled: {error!r}"
            if fatal := policy.task_failed(
                ErrorInfo(stage=stage, task_id=task_id, error=text, cause=LocalCause(error))
            ):
                raise fatal from error
        else:
            kept.append(task_id)
    return ids if len(kept) == len(ids) else kept, tasks


def once_published(batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
    """A run's outputs. The paths of staged files are held back until the run has moved them into place."""
    held: list[Batch] = []
    with contextlib.closing(batches):
        for ids, tasks in batches:
            if StagedPath in map(type, tasks):
                held.append((ids, [task.final if type(task) is StagedPath else task for task in tasks]))
            else:
                yield ids, tasks
    yield from held


def in_input_order(batches: list[Batch]) -> list[Any]:
    """All the outputs, sorted by id. Usually whole batches can be sorted, which is much quicker."""
    batches = sorted((batch for batch in batches if batch[0]), key=lambda batch: batch[0][0])
    are_ranges = all(isinstance(ids, Ids) and isinstance(ids.numbers, range) for ids, _ in batches)
    if are_ranges and all(first[-1] < second[0] for (first, _), (second, _) in itertools.pairwise(batches)):
        return list(itertools.chain.from_iterable(tasks for _, tasks in batches))
    pairs = itertools.chain.from_iterable(itertools.starmap(zip, batches))
    return [task for _, task in sorted(pairs, key=operator.itemgetter(0))]
