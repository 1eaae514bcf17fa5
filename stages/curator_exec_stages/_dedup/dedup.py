"""ExactDedup and FuzzyDedup."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import attrs

from curator_exec import PreviewInfo
from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.parts import Part, require_fields
from curator_exec_stages._base.exchange.rounds import Program, joined_if_small
from curator_exec_stages._base.exchange.stage import GlobalStage, Step, absolute_if_path
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._base.keys import FIELDS, field_list
from curator_exec_stages._dedup import steps
from curator_exec_stages._dedup.reference import REFERENCE, Reference
from curator_exec_stages._documents.batch import DocumentBatch

if TYPE_CHECKING:
    from curator_exec_stages._dedup.index import Matching

NGRAM = checks.whole(1, 64)
_LOCAL_FILE = checks.Rule(
    lambda v: isinstance(v, str) and os.path.isabs(v), "a path on a local or mounted file system"
)
_THRESHOLD = checks.Rule(
    lambda v: checks.is_number(v) and 0 < v <= 1, "a number above 0 and up to 1, such as 0.8"
)


@attrs.define(kw_only=True, slots=False)
class Dedup(GlobalStage):
    """What `ExactDedup` and `FuzzyDedup` share."""

    _is_base = True
    _kind = "dedup"
    _reason: ClassVar[str]

    text_field: str | Sequence[str] = "text"
    id_field: str = "id"
    reference: Any = None
    removed_path: str | os.PathLike[str] | None = attrs.field(default=None, converter=absolute_if_path)
    _reference: Reference | None = attrs.field(default=None, init=False, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.reference is not None:
            self._reference = Reference.of(self.reference, self.storage_options)

    def for_preview(self, preview: PreviewInfo) -> Self:
        changed = super().for_preview(preview)
        changed.removed_path = None
        changed._reference = self._reference and self._reference.for_preview(preview)
        return changed

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(
            self,
            text_field=FIELDS,
            id_field=checks.TEXT,
            reference=checks.optional(REFERENCE),
            removed_path=checks.optional(_LOCAL_FILE),
        )
        yield from super()._problems()

    def _similarity(self) -> tuple[float, int | None]:
        """The threshold, and the words in an n-gram if texts are compared by those."""
        return 1.0, None

    def _steps(self) -> Sequence[type[Step]]:
        with_reference = [steps.ListReference, steps.IndexReference] if self._reference else []
        return [steps.Index, *with_reference, steps.SplitKeys, steps.Pair, steps.JoinPairs, steps.Remove]

    def _fields(self) -> Sequence[str]:
        return field_list(self.text_field)

    def _params(self) -> Mapping[str, Any]:
        threshold, ngram = self._similarity()
        return {
            "threshold": threshold,
            "ngram": ngram,
            "text_field": self.text_field,
            "id_field": self.id_field,
            "reference": self._reference and self._reference.params(),
            "removed_path": self.removed_path is not None,
        }

    def _matching(self) -> Matching:
        from curator_exec_stages._dedup.index import Matching

        threshold, ngram = self._similarity()
        id_field = self.id_field if self.removed_path or self._preview else None
        return Matching(fields=tuple(self._fields()), threshold=threshold, ngram=ngram, id_field=id_field)

    def _index(self, store: Store, batch: DocumentBatch) -> Part:
        from curator_exec_stages._dedup.index import index_batch

        return index_batch(store, batch, self._matching(), store.save("rows", batch))

    def _program(self, parts: Sequence[Any]) -> Program[list[Any]]:
        from curator_exec_stages._dedup.matching import find_duplicates
        from curator_exec_stages._dedup.upgrade import indexed_again

        matching = self._matching()
        if not all(isinstance(part, Part) for part in parts):
            parts = yield from indexed_again(parts, matching, self._reference)
        require_fields((part for part in parts if part.rows), " of the input")
        require_fields((part for part in parts if not part.rows), " of the reference set")
        size = sum(part.weight for part in parts)
        return (yield from joined_if_small(size, len(parts), find_duplicates, parts, matching))


@attrs.define(kw_only=True, slots=False)
class ExactDedup(Dedup):
    """Removes each row whose text equals that of an earlier row. Rows without text are kept.

    Args:
        text_field: The field to compare, or a list of fields. Their values may be of any JSON type.
        id_field: The field that names a row in the record, beside its file and line.
        reference: Rows that count as earlier than all the input, and are not passed on: a path to JSONL,
            Parquet, CSV or WARC files, or a reader.
        removed_path: A JSONL file, written by the driver, that says which row each removed row matched.
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `work_dir` or `reference` is a URL.
    """

    _reason = "exact_duplicate"


@attrs.define(kw_only=True, slots=False)
class FuzzyDedup(Dedup):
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
