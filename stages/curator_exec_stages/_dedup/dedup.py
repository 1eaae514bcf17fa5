"""ExactDedup and FuzzyDedup."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

import attrs

from curator_exec import storage
from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.rounds import Program
from curator_exec_stages._base.exchange.stage import Step, absolute_if_path
from curator_exec_stages._base.keys import FIELDS, field_list
from curator_exec_stages._dedup.base import THRESHOLD, Dedup
from curator_exec_stages._dedup.lasting import steps as lasting
from curator_exec_stages._dedup.lasting.catalog import Earlier, OnChangedFile
from curator_exec_stages._dedup.lasting.folder import IndexFolder
from curator_exec_stages._dedup.steps import steps_of

if TYPE_CHECKING:
    from curator_exec_stages._dedup.index import Matching

NGRAM = checks.whole(1, 64)


@attrs.define(kw_only=True, slots=False)
class TextDedup(Dedup):
    """A dedup stage whose keys depend on a row's text alone, so that they can be kept in an index."""

    _is_base = True

    text_field: str | Sequence[str] = "text"
    index: str | os.PathLike[str] | None = attrs.field(default=None, converter=absolute_if_path)
    on_changed_file: OnChangedFile = "error"
    _lasting: IndexFolder | None = attrs.field(default=None, init=False, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.index is not None:
            threshold, ngram = self._similarity()
            made_by = "ExactDedup()" if ngram is None else f"FuzzyDedup({threshold=}, {ngram=})"
            self._lasting = IndexFolder(
                storage.locate(self.index, self.storage_options, private=True), made_by
            )

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(
            self,
            text_field=FIELDS,
            index=checks.optional(checks.Rule(checks.TEXT.test, "a folder or an object-store URL")),
            on_changed_file=checks.one_of(*get_args(OnChangedFile)),
        )
        yield from super()._problems()

    def _steps(self) -> Sequence[type[Step]]:
        return steps_of(self, *((lasting.SplitKeys, lasting.Pair, lasting.Remove) if self._lasting else ()))

    def _similarity(self) -> tuple[float, int | None]:
        """The threshold, and the words in an n-gram if texts are compared by those."""
        return 1.0, None

    def _fields(self) -> Sequence[str]:
        return field_list(self.text_field)

    def _params(self) -> Mapping[str, Any]:
        threshold, ngram = self._similarity()
        own = {"threshold": threshold, "ngram": ngram, "text_field": self.text_field, **super()._params()}
        return {**own, "index": str(self._lasting.location)} if self._lasting else own

    @property
    def _known_reason(self) -> str:
        return super()._known_reason if self._reference else "in_index"

    def _matching(self) -> Matching:
        from curator_exec_stages._dedup.index import Matching
        from curator_exec_stages._dedup.lasting.entries import LastingMatching

        (threshold, ngram), fields = self._similarity(), tuple(self._fields())
        if self._lasting:  # A later run may have to name these rows.
            return LastingMatching(fields=fields, threshold=threshold, ngram=ngram, id_field=self.id_field)
        return Matching(fields=fields, threshold=threshold, ngram=ngram, id_field=self._label_field)

    def _program(self, parts: Sequence[Any]) -> Program[list[Any]]:
        if not self._lasting:
            return (yield from super()._program(parts))
        from curator_exec_stages._dedup.lasting import entries

        earlier = [part for part in parts if isinstance(part, Earlier)]
        matching, new = parts[0], parts[1 + len(earlier) :]
        self._require_fields(new)
        selected = yield from entries.select(earlier, new)
        return entries.with_parts((yield from self._match([*selected, *new], matching)), new)


@attrs.define(kw_only=True, slots=False)
class ExactDedup(TextDedup):
    """Removes each row whose text equals that of an earlier row. Rows without text are kept.

    Rows are dropped with the reason `exact_duplicate`, or `in_index` or `in_reference` after the row that they
    matched. With both an index and a reference set, either gives `in_reference`.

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
class FuzzyDedup(TextDedup):
    """Removes each row whose text is similar to that of an earlier row. Rows without text are kept.

    MinHash finds the candidates, and each is verified exactly. Rows are dropped with the reason `near_duplicate`.
    Other arguments are as for `ExactDedup`, but the fields must hold text; several are joined. An `index` takes about
    1.3 times the size of the text and 900 bytes a row, and serves one `threshold` and `ngram`.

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
