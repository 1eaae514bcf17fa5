"""The stage that removes rows with similar embeddings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.stage import Step
from curator_exec_stages._base.fields import FIELD
from curator_exec_stages._dedup import steps
from curator_exec_stages._dedup.base import THRESHOLD, Dedup
from curator_exec_stages._extras import require

if TYPE_CHECKING:
    from curator_exec_stages._dedup.index import Matching
    from curator_exec_stages._dedup.matching import Search


class Pair(steps.Pair):
    """Its jobs need faiss."""

    def preflight(self) -> None:
        super().preflight()
        require(self._stage, "semantic", "faiss")


@attrs.define(kw_only=True, slots=False)
class SemanticDedup(Dedup):
    """Removes each row whose embedding is close to that of an earlier row. It needs the `semantic` extra.

    Rows are compared within clusters, so the search may miss a pair, but every removal is verified on the whole
    vectors, as float32. The earlier row may itself have been removed. Rows are dropped with the reason
    `semantic_duplicate`. Those whose embedding is null, empty or all zeros are kept, and counted as
    `rows_without_embedding`.

    Each vector goes to as many clusters as a trial on a sample shows are needed to find 98% of the pairs at
    `threshold`, and to at most 32. So a low threshold takes longer, and so do vectors that all lie close together.
    Up to four million rows, the time for each stays nearly the same. Then it grows with their number, and more than
    100 million are refused.

    Args:
        field: The field with each row's list of numbers. All have one length, of up to 16,384.
        threshold: The least cosine that makes a duplicate. The vectors need not be normalized.
        id_field: The field that names a row in the record, beside its file and line.
        reference: Rows with embeddings that count as earlier than all the input, and are not passed on: a path to
            JSONL or Parquet files, or a reader.
        removed_path: A JSONL file or URL, written by the driver, that says which row each removed row matched.
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `work_dir`, `reference` or `removed_path` is a URL.
    """

    _reason = "semantic_duplicate"

    field: str = attrs.field(default="embedding", kw_only=False)
    threshold: float = attrs.field(default=0.95, kw_only=False)

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(self, field=FIELD, threshold=THRESHOLD)
        yield from super()._problems()

    def _steps(self) -> Sequence[type[Step]]:
        return steps.steps_of(self, Pair)

    def _fields(self) -> Sequence[str]:
        return (self.field,)

    def _params(self) -> Mapping[str, Any]:
        return {"field": self.field, "threshold": float(self.threshold), **super()._params()}

    def _matching(self) -> Matching:
        from curator_exec_stages._dedup.vectors import VectorMatching

        return VectorMatching(
            fields=(self.field,), threshold=float(self.threshold), ngram=None, id_field=self._label_field
        )

    def _search(self) -> Search:
        from curator_exec_stages._dedup.clusters import pairs_in_clusters

        return pairs_in_clusters
