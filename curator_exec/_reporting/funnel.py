"""A run's counts by the stages that the user wrote: a composite is one stage."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeVar

import attrs

from curator_exec._model import routes
from curator_exec._reporting.formatting import finite, largest
from curator_exec._reporting.records import RunRecord, StageStats
from curator_exec._spec.spec import StageGroup
from curator_exec._worker.messages import add_counts

Record = TypeVar("Record", bound=RunRecord)


@attrs.frozen
class Level:
    """One bar of the funnel. `stored` says that the stage answered batches with single tasks."""

    kept: float
    lost: float
    stored: bool = False


def groups(result: RunRecord) -> Sequence[StageGroup]:
    """The user's stages, in the order in which they were written."""
    return result._spec.groups if result._spec else [StageGroup(name, (name,)) for name in result.stages]


def fused(result: RunRecord) -> set[str]:
    """The compiled stages that share their workers with the one before."""
    return {stage.name for status in result._steps for stage in status.spec.stages[1:]}


def totals(result: RunRecord) -> dict[str, StageStats]:
    """The counts of each of the user's stages. A composite takes in at its first child, and puts out at its last."""
    joined, found = fused(result), {}
    for group in groups(result):
        parts = [result.stages[name] for name in group.stages]
        first, last = parts[0], parts[-1]
        steps = [first, *(result.stages[name] for name in group.stages[1:] if name not in joined)]
        nodes = {node for part in parts for node in part.workers_per_node}
        found[group.name] = StageStats(
            tasks_in=first.tasks_in,
            rows_in=first.rows_in,
            tasks_out=last.tasks_out,
            rows_out=last.rows_out,
            **{
                f: sum(getattr(p, f) for p in parts)
                for f in ("dropped", "failed", "retries", "setup_s", "busy_s")
            },
            restarts=sum(part.restarts for part in steps),
            peak_memory=max(part.peak_memory for part in parts),
            drops=_summed([part.drops for part in parts]),
            metrics=_summed([part.metrics for part in parts]),
            distributions={name: each for part in parts for name, each in part.distributions.copy().items()},
            workers_per_node={node: max(p.workers_per_node.get(node, 0) for p in parts) for node in nodes},
        )
    return found


def whole_job(result: Record) -> Record:
    """A copy whose counts also cover the work that the checkpoint held as finished."""
    job = copy.copy(result)
    job.stages, job._earlier, job._uncounted = copy.deepcopy(result.stages), {}, 0
    if result._uncounted:
        job.notes = [
            *result.notes,
            "the counts leave out the work of a release before 0.3.0, which stored none",
        ]
    for name in job.stages.keys() & result._earlier.keys():
        add_counts(job.stages[name], result._earlier[name])
    return job


def _summed(counts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for some in counts:
        total.update(some)
    return dict(total)


def levels(result: RunRecord) -> dict[str, Level]:
    """The funnel's bars. Beside batches of rows, stages that only handle file names or the like are left out."""
    stages, forks = totals(result), {group.name for group in groups(result) if group.kind == "fork"}
    batches = any(s.rows_in > s.tasks_in or s.rows_out > s.tasks_out for s in stages.values())
    found = {}
    for name, stats in stages.items():
        gap, singles_out = max(0, stats.rows_in - stats.rows_out), stats.rows_out == stats.tasks_out
        explained = sum(finite(rows) or 0 for rows in stats.drops.values())
        singles = singles_out and stats.rows_in <= stats.tasks_in
        if name in forks or (
            batches and (singles or _handles_plans(stats)) and not (stats.drops or stats.failed)
        ):
            continue
        if singles_out and stats.tasks_out and stats.rows_in > stats.tasks_in and explained < gap:
            found[name] = Level(stats.rows_in - explained, explained, stored=True)
        else:
            found[name] = Level(stats.rows_out, gap)
    return found


def _handles_plans(stats: StageStats) -> bool:
    """A barrier, which has no workers, may trade batches for tasks that hold no rows, and back."""
    sides = stats.rows_in, stats.rows_out
    is_barrier = not stats.workers_per_node
    return bool(stats.tasks_out) and not (all(sides) if is_barrier else any(sides))


def emptied(result: RunRecord, writers: Collection[str], *, collected: bool) -> Iterator[str]:
    """A warning for each stage that was given rows and passed on none.

    Args:
        writers: The compiled stages that wrote files.
        collected: Whether the caller takes the outputs. If not, a last stage has no need to return any.
    """
    for group, stats in zip(groups(result), totals(result).values(), strict=True):
        if stats.rows_out or not stats.rows_in or stats.failed >= stats.tasks_in:
            continue
        warning = f"stage {group.name!r} dropped every row that it was given ({stats.rows_in:,})"
        if stats.drops:
            yield f"{warning}: {largest(stats.drops, 3)}"
        elif not any(name in writers for name in group.stages) and (
            collected or _feeds_another(result, group)
        ):
            yield warning if stats.tasks_out else f"{warning}. Is a `return` missing?"


def _feeds_another(result: RunRecord, group: StageGroup) -> bool:
    specs = result._spec.stages if result._spec else ()
    own = [position for position, spec in enumerate(specs) if spec.name == group.stages[-1]]
    return any(not routes.apart(specs[at].branch, later.branch) for at in own for later in specs[at + 1 :])
