"""How many rows each stage passed on and removed."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from curator_exec._reporting.result import StageStats
from curator_exec._reporting.wording import finite


@attrs.frozen
class Level:
    """One stage's rows. `stored` says that it answered batches with single tasks, as a writer does."""

    kept: float
    lost: float
    stored: bool = False


def levels(stages: Mapping[str, StageStats]) -> dict[str, Level]:
    """By stage. Beside batches of rows, stages that only handle file names or the like are left out."""
    batches = any(s.rows_in > s.tasks_in or s.rows_out > s.tasks_out for s in stages.values())
    found = {}
    for name, stats in stages.items():
        gap, singles_out = max(0, stats.rows_in - stats.rows_out), stats.rows_out == stats.tasks_out
        explained = sum(finite(rows) or 0 for rows in stats.drops.values())
        singles = singles_out and stats.rows_in <= stats.tasks_in
        if batches and (singles or _handles_plans(stats)) and not (stats.drops or stats.failed):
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
