"""The stages that remove exact and near copies of texts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.stage import Step
from curator_exec_stages._dedup.base import THRESHOLD
from curator_exec_stages._dedup.lasting import steps as lasting
from curator_exec_stages._dedup.steps import steps_of
from curator_exec_stages._dedup.text_base import TextDedup

NGRAM = checks.whole(1, 64)


class _InSteps(TextDedup):
    _is_base = True

    def _steps(self) -> Sequence[type[Step]]:
        return steps_of(self, *((lasting.SplitKeys, lasting.Pair, lasting.Remove) if self._lasting else ()))


@attrs.define(kw_only=True, slots=False)
class ExactDedup(_InSteps):
    """Removes each row whose text equals that of an earlier row. Rows without text are kept.

    Rows are dropped with the reason `exact_duplicate`, or `in_index` or `in_reference` after the row that they
    matched. With both an index and a reference set, either gives `in_reference`.

    Values other than text are compared as JSON, so the order of an object's members does not matter.

    Each line of `removed_path` has the id and the place of three rows: `removed_id` and `removed_at`, `matched_id` and
    `matched_at` for the row that it was verified against, and `kept_id` and `kept_at` for the row that stayed at the
    end of a chain of matches. It also has `similarity` and `kept_in_reference`.

    Args:
        text_field: The field to compare, or a list of fields. Their values may be of any JSON type.
        id_field: The field that names a row in the record, beside its file and line.
        index: A folder or a URL that keeps the hashes of all rows, as this stage saw them, from run to run. Its rows
            count as earlier than the input. A run adds its own when it has succeeded, and one run uses it at a time.
            A file that is run again, with the same texts or the same size and time, is not compared with itself:
            its rows replace its earlier ones. The index holds no text, but it has each row's id, file and line.
        on_changed_file: For an input file of which the index has another version: stop with an "error", "add" its
            rows as new data, or "replace" the rows of that version.
        reference: Rows that count as earlier than all the input, and are not passed on: a path to JSONL,
            Parquet, CSV or WARC files, or a reader. They are hashed in each run, and not added to the index.
        removed_path: A JSONL file or URL, written by the driver, that says which row each removed row matched.
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share. So must `index`.
        storage_options: For fsspec, when `work_dir`, `index`, `reference` or `removed_path` is a URL.
    """

    _reason = "exact_duplicate"


@attrs.define(kw_only=True, slots=False)
class FuzzyDedup(_InSteps):
    """Removes each row whose text is similar to that of an earlier row. Rows without text are kept.

    MinHash finds the candidates, and each is verified exactly. Rows are dropped with the reason `near_duplicate`.
    Other arguments are as for `ExactDedup`, but the fields must hold text; several are joined. An `index` takes about
    1.3 times the size of the text and 900 bytes a row, and serves one `threshold` and `ngram`.

    A word is a lower-cased run of letters and digits, or a symbol that changes what a text says: an operator, a
    currency sign or an emoji. A text shorter than `ngram` words is one n-gram. The earlier row may itself have been
    removed.

    The bands of a 128-value signature are chosen so that a pair exactly at `threshold` shares one with a probability of
    99.5%. Among the rows that share a band, a row is compared with the first 16 and the latest 16, so the time stays
    linear however many copies there are.

    Args:
        threshold: The least Jaccard similarity, over lower-cased word n-grams, that makes a duplicate.
        ngram: The number of words in an n-gram.
    """

    _reason = "near_duplicate"

    threshold: float = attrs.field(default=0.8, kw_only=False)
    ngram: int = 5

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(self, threshold=THRESHOLD, ngram=NGRAM)
        yield from super()._problems()

    def _similarity(self) -> tuple[float, int | None]:
        return float(self.threshold), int(self.ngram)
