"""What a run returns: its records, and the ways to present them."""

from __future__ import annotations

import os

import attrs

from curator_exec._reporting.records import (
    Bottleneck,
    Failure,
    RunRecord,
    StageStats,
    StepStatus,
    WorkerRecord,
)
from curator_exec._util.secrets import hidden

__all__ = ["Bottleneck", "Failure", "RunResult", "StageStats", "StepStatus", "WorkerRecord"]


@attrs.define(kw_only=True)
class RunResult(RunRecord):
    """The outcome of a run.

    Attributes:
        outputs: The last stage's outputs in input order. After a resume: only those of this run.
        failures: The tasks that were skipped.
        stages: Counts by stage name, in pipeline order. A composite's children each have their own.
        sources_skipped: Source tasks that the checkpoint already held as finished.
        notes: The run's warnings, such as fewer workers fitting than were asked for.
    """

    # Every worker imports this module, so the views are imported on use.

    @property
    def bottleneck(self) -> Bottleneck | None:
        """The stage to tune first. None if no stage took any time to speak of."""
        from curator_exec._reporting.bottleneck import find_bottleneck

        return find_bottleneck(self)

    def summary(self) -> str:
        """The closing table, with drops, the stages' own metrics and the bottleneck."""
        from curator_exec._reporting.table import summary

        return hidden(summary(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON or as one self-contained HTML page, according to the suffix."""
        from curator_exec._reporting.saving import checked_path, save

        save(self, checked_path(path))
