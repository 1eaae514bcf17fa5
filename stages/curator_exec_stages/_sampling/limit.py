"""The stage that keeps only so many rows of each value."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import attrs

from curator_exec import count
from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.reducing_stage import ReducingStage
from curator_exec_stages._base.exchange.reduction import Reduction
from curator_exec_stages._base.fields import FIELD, require_values
from curator_exec_stages._base.keys import FIELDS, field_list, key_digests
from curator_exec_stages._base.numbers import numbers_in
from curator_exec_stages._documents.batch import DocumentBatch


@attrs.define(slots=False)
class LimitPerKey(ReducingStage):
    """Keeps at most `n` rows of each value of `field`: the first ones, or the best ones.

    The rows that stay keep their order. The others are dropped with the reason `over_limit`, and their rank among
    the rows of their value. Rows without a value are kept, and counted as `rows_without_key`.

    Args:
        field: A field or a list of fields. Their values may be of any JSON type.
        n: How many rows of each value stay.
        best: A field in which every row has a number. The rows with the highest stay, and of equals the earlier.
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `work_dir` is a URL.
    """

    _answer: ClassVar[list[tuple[str, str]]] = [("row", "<i8"), ("rank", "<i8")]

    field: str | Sequence[str]
    n: int
    best: str | None = None

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(
            self, field=FIELDS, n=checks.whole(1), best=checks.optional(FIELD)
        )
        yield from super()._problems()

    def _fields(self) -> Sequence[str]:
        return (*field_list(self.field), *filter(None, [self.best]))

    def _params(self) -> Mapping[str, Any]:
        return {"field": field_list(self.field), "n": int(self.n)} | (
            {"best": self.best} if self.best else {}
        )

    def _records(self, batch: DocumentBatch) -> Any:
        from curator_exec_stages._base.exchange.removal import hashed_entries
        from curator_exec_stages._base.exchange.runs import Table
        from curator_exec_stages._sampling.ranking import highest_first

        entries = hashed_entries(key_digests(batch, self.field, blank=(None,)))
        if len(entries) < len(batch):
            count("rows_without_key", len(batch) - len(entries))
        if self.best is None:
            return entries
        keyed = batch if len(entries) == len(batch) else batch.take(entries["row"])
        require_values(keyed, self.best, scores := numbers_in(keyed, self.best))
        score, rest = highest_first(scores)
        return Table.of(
            key=entries["key"], row=entries["row"], low=entries["low"], score=score, rest=rest
        ).fields

    def _reduction(self) -> Reduction:
        from curator_exec_stages._sampling.counting import beyond_first

        return Reduction(beyond_first, (int(self.n),), ("low", "score", "rest") if self.best else ("low",))

    def _apply(self, batch: DocumentBatch, answers: Any) -> DocumentBatch:
        from curator_exec_stages._base.exchange.removal import dropping

        return dropping(batch, answers["row"], "over_limit", answers["rank"].tolist())
