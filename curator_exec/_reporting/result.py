"""What a run returns: its records, and the ways to present them."""

from __future__ import annotations

import os
from typing import Any, Self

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
        stages: This run's counts by stage name, in pipeline order. A composite's children each have their own.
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

    def whole_job(self) -> Self:
        """A copy whose `stages` also count the work that the checkpoint held as finished, as the reports do."""
        from curator_exec._reporting.funnel import whole_job

        return whole_job(self)

    def to_pandas(self) -> Any:
        """The rows of `outputs` as one `pandas.DataFrame`.

        The outputs may be batches, dictionaries or data frames. Any others make up the one column "output". After
        a writer they are paths, and this raises `CuratorError`.
        """
        from curator_exec._reporting.notebook import as_frame

        return as_frame(self.outputs)

    def _repr_html_(self) -> str:
        from curator_exec._reporting.notebook import framed_page

        return framed_page(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON or as one self-contained HTML page, according to the suffix."""
        from curator_exec._reporting.saving import checked_path, save

        save(self, checked_path(path))
