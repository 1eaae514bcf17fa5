"""The stage that keeps rows by a stored score."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs

from curator_exec import ProcessingStage, RunInfo, observe
from curator_exec.toolkit import checks
from curator_exec_stages._base import fields
from curator_exec_stages._base.exchange.parts import Part, first_rows, require_fields
from curator_exec_stages._base.exchange.rounds import Program, joined_if_small
from curator_exec_stages._base.exchange.stage import GlobalStage, Step
from curator_exec_stages._base.exchange.store import Store, size_of
from curator_exec_stages._base.numbers import as_fraction, numbers_in
from curator_exec_stages._base.text_stage import checked_batch
from curator_exec_stages._documents.batch import DocumentBatch

_BOUND = checks.optional(checks.number(infinite=True))
_TOP = checks.Rule(lambda v: checks.is_number(v) and 0 < v <= 1, "a share above 0 and up to 1, such as 0.2")


@attrs.define(slots=False)
class ScoreFilter(GlobalStage):
    """Keeps rows by a number that they hold, such as a classifier's score. They stay in order.

    A row must meet every condition that is given. It is dropped with the reason `below_min_score`,
    `above_max_score`, `not_in_top` or `no_score`. Only `top` makes the stage wait for all rows, and use work files.

    Args:
        field: The field that holds the number.
        min_score: The lowest score that stays.
        max_score: The highest score that stays.
        top: The share of the rows with a score that stays: 0.2 keeps exactly the best fifth, rounded up. Of rows
            with equal scores, the earlier ones stay.
        on_missing: What happens to a row whose score is absent, null or NaN: an "error" that names its file and
            line, "drop" or "keep".
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `work_dir` is a URL.
    """

    field: str
    min_score: float | None = None
    max_score: float | None = None
    top: float | None = None
    on_missing: Literal["error", "drop", "keep"] = attrs.field(default="error", kw_only=True)

    def _problems(self) -> Iterator[str]:
        problems = checks.attribute_problems(
            self,
            field=fields.FIELD,
            min_score=_BOUND,
            max_score=_BOUND,
            top=checks.optional(_TOP),
            on_missing=checks.one_of("error", "drop", "keep"),
        )
        yield from problems
        if self.min_score is self.max_score is self.top is None:
            yield "give min_score, max_score or top"
        elif not problems and self._bounds[0] > self._bounds[1]:
            yield f"min_score={self.min_score!r} is above max_score={self.max_score!r}, so no row would stay"
        yield from super()._problems()

    @property
    def _bounds(self) -> tuple[float, float]:
        least, most = self.min_score, self.max_score
        return -math.inf if least is None else least, math.inf if most is None else most

    def _steps(self) -> Sequence[type[Step]]:
        return [WithinBounds] if self.top is None else super()._steps()

    def _fields(self) -> Sequence[str]:
        return (self.field,)

    def _params(self) -> Mapping[str, Any]:
        return {
            name: getattr(self, name) for name in ("field", "min_score", "max_score", "top", "on_missing")
        }

    def _scores(self, batch: DocumentBatch) -> list[Any]:
        scores = numbers_in(batch, self.field)
        if self.on_missing == "error":
            fields.require_values(batch, self.field, scores, 'Pass on_missing="drop" or "keep" to go on')
        return scores

    def _index(self, store: Store, batch: DocumentBatch) -> Part:
        from curator_exec_stages._base.exchange.runs import write_run
        from curator_exec_stages._sampling.ranking import Scored, score_records

        findings, records = fields.survey_fields(batch, self._fields()), score_records(self._scores(batch))
        keys = tuple(run.name for run in write_run(store, records))
        rows, weight = store.save_rows(batch), sum(map(size_of, keys))
        return Scored(
            rows=rows, size=len(batch), weight=weight, keys=keys, findings=findings, scores=len(records)
        )

    def _program(self, parts: Sequence[Any]) -> Program[list[Any]]:
        from curator_exec_stages._base.exchange.shares import numbered_runs
        from curator_exec_stages._sampling.cutoffs import UNITS, Selection, find_cutoffs

        require_fields(parts, self._fields())
        kept = math.ceil(as_fraction(self.top) * sum(part.scores for part in parts))
        size, runs = sum(part.weight for part in parts), numbered_runs(parts)
        cutoffs = yield from joined_if_small(size, len(parts), find_cutoffs, runs, [kept * UNITS])
        return [Selection(part, first_row, cutoffs) for part, first_row in first_rows(parts)]

    def _emit(self, store: Store, task: Any) -> DocumentBatch:
        from curator_exec_stages._sampling.cutoffs import is_before
        from curator_exec_stages._sampling.ranking import score_records

        batch = store.load(task.part.rows)
        records = score_records(scores := self._scores(batch), task.first_row)
        beyond = records.fields["row"][~is_before(records, task.cutoffs[0])] - task.first_row
        return self._filtered(batch, scores, beyond.tolist())

    def _filtered(
        self, batch: DocumentBatch, scores: list[Any], beyond_top: Sequence[int] = ()
    ) -> DocumentBatch:
        observe(self.field, scores, minimum=self.min_score, maximum=self.max_score)
        reasons = list(map(self._reason, scores))
        for row in beyond_top:
            reasons[row] = reasons[row] or "not_in_top"
        return batch.drop_rows(reasons, scores)

    def _reason(self, score: Any) -> str | None:
        if score is None:
            return "no_score" if self.on_missing == "drop" else None
        least, most = self._bounds
        return "below_min_score" if score < least else "above_max_score" if score > most else None


class WithinBounds(Step, ProcessingStage[DocumentBatch, DocumentBatch]):
    """All that a `ScoreFilter` without `top` stands for."""

    suffix = ""
    _stage: ScoreFilter

    def inputs(self) -> Sequence[str]:
        return self._stage._fields()

    def before_run(self, run: RunInfo) -> None:
        """It has no work files."""

    def process(self, task: DocumentBatch) -> DocumentBatch:
        fields.note_fields(checked_batch(task), *self.inputs())
        return self._stage._filtered(task, self._stage._scores(task))

    def after_run(self, run: RunInfo) -> None:
        fields.require_fields(run)
