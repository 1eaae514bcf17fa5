"""What `ExactDedup` and `FuzzyDedup` share: their arguments, and the work that their steps ask of them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import attrs

from curator_exec import PreviewInfo
from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.parts import Part, require_fields
from curator_exec_stages._base.exchange.rounds import Program, joined_if_small
from curator_exec_stages._base.exchange.stage import absolute_if_path
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._base.keys import FIELDS, field_list
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._formats.reference import REFERENCE, Reference
from curator_exec_stages._formats.reference_steps import StageWithReference

if TYPE_CHECKING:
    from curator_exec_stages._dedup.index import Matching


@attrs.define(kw_only=True, slots=False)
class Dedup(StageWithReference):
    """A stage that removes each row which matches an earlier one."""

    _is_base = True
    _kind = "dedup"
    _reason: ClassVar[str]

    text_field: str | Sequence[str] = "text"
    id_field: str = "id"
    reference: Any = None
    removed_path: str | os.PathLike[str] | None = attrs.field(default=None, converter=absolute_if_path)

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
            removed_path=checks.optional(checks.Rule(checks.TEXT.test, "a path or a URL")),
        )
        yield from super()._problems()

    def _similarity(self) -> tuple[float, int | None]:
        """The threshold, and the words in an n-gram if texts are compared by those."""
        return 1.0, None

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

    def _index_reference(self, store: Store, batch: DocumentBatch) -> Part:
        from curator_exec_stages._dedup.index import index_batch

        return index_batch(store, batch, self._matching(), "")

    def _program(self, parts: Sequence[Any]) -> Program[list[Any]]:
        """The `Matching` comes before the parts, so that a resumed program goes on as it began."""
        from curator_exec_stages._dedup import migration, reindexing
        from curator_exec_stages._dedup.index import Matching
        from curator_exec_stages._dedup.matching import find_duplicates

        if isinstance(parts[0], Matching):
            matching, *parts = parts
            is_indexed = all(reindexing.is_current(part, matching) for part in parts)
        else:
            matching, is_indexed = self._matching(), migration.was_indexed(parts)
        if not is_indexed:
            parts = yield from reindexing.indexed_again(parts, matching, self._reference)
        require_fields((part for part in parts if part.rows), matching.fields)
        require_fields((part for part in parts if not part.rows), matching.fields)
        size = sum(part.weight for part in parts)
        return (yield from joined_if_small(size, len(parts), find_duplicates, parts, matching))
