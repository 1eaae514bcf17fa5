"""ExactDedup and FuzzyDedup."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.stage import Step
from curator_exec_stages._dedup import steps
from curator_exec_stages._dedup.base import Dedup
from curator_exec_stages._formats.reference_steps import IndexReference, ListReference

NGRAM = checks.whole(1, 64)
_THRESHOLD = checks.Rule(
    lambda v: checks.is_number(v) and 0 < v <= 1, "a number above 0 and up to 1, such as 0.8"
)


class _InSteps(Dedup):
    _is_base = True

    def _steps(self) -> Sequence[type[Step]]:
        with_reference = [ListReference, IndexReference] if self._reference else []
        return [steps.Index, *with_reference, steps.SplitKeys, steps.Pair, steps.JoinPairs, steps.Remove]


@attrs.define(kw_only=True, slots=False)
class ExactDedup(_InSteps):
    """Removes each row whose text equals that of an earlier row. Rows without text are kept.

    Args:
        text_field: The field to compare, or a list of fields. Their values may be of any JSON type.
        id_field: The field that names a row in the record, beside its file and line.
        reference: Rows that count as earlier than all the input, and are not passed on: a path to JSONL,
            Parquet, CSV or WARC files, or a reader.
        removed_path: A JSONL file or URL, written by the driver, that says which row each removed row matched.
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `work_dir`, `reference` or `removed_path` is a URL.
    """

    _reason = "exact_duplicate"


@attrs.define(kw_only=True, slots=False)
class FuzzyDedup(_InSteps):
    """Removes each row whose text is similar to that of an earlier row. Rows without text are kept.

    MinHash finds the candidates, and each is verified exactly. Other arguments are as for `ExactDedup`, but
    the fields must hold text; several are joined.

    Args:
        threshold: The least Jaccard similarity, over lower-cased word n-grams, that makes a duplicate.
        ngram: The number of words in an n-gram.
    """

    _reason = "near_duplicate"

    threshold: float = attrs.field(default=0.8, kw_only=False)
    ngram: int = 5

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(self, threshold=_THRESHOLD, ngram=NGRAM)
        yield from super()._problems()

    def _similarity(self) -> tuple[float, int | None]:
        return float(self.threshold), int(self.ngram)
