"""What the stages that drop duplicate rows share: their arguments, and the work that their steps ask of them."""

from __future__ import annotations

import abc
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
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._formats.reference import REFERENCE, Reference
from curator_exec_stages._formats.reference_steps import StageWithReference

if TYPE_CHECKING:
    from curator_exec_stages._dedup.index import Matching
    from curator_exec_stages._dedup.matching import Search

THRESHOLD = checks.Rule(
    lambda v: checks.is_number(v) and 0 < v <= 1, "a number above 0 and up to 1, such as 0.8"
)


@attrs.define(kw_only=True, slots=False)
class Dedup(StageWithReference):
    """A stage that removes each row which matches an earlier one."""

    _is_base = True
    _kind = "dedup"
    _reason: ClassVar[str]
    _job_modules = ("curator_exec_stages._dedup.pairs", "curator_exec_stages._dedup.json_digests")

    id_field: str = "id"
    reference: Any = None
    removed_path: str | os.PathLike[str] | None = attrs.field(default=None, converter=absolute_if_path)
    _keeps_dropped: bool = attrs.field(default=False, init=False, repr=False, eq=False)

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
            id_field=checks.TEXT,
            reference=checks.optional(REFERENCE),
            removed_path=checks.optional(checks.Rule(checks.TEXT.test, "a path or a URL")),
        )
        yield from super()._problems()

    def _params(self) -> Mapping[str, Any]:
        return {
            "id_field": self.id_field,
            "reference": self._reference and self._reference.params(),
            "removed_path": self.removed_path is not None,
        }

    @property
    def _label_field(self) -> str | None:
        """`id_field`, if anything will name the row that a duplicate matched."""
        return self.id_field if self.removed_path or self._keeps_dropped else None

    @property
    def _known_reason(self) -> str:
        """Why a row goes that matches one which is not of this run's input."""
        return "in_reference"

    @abc.abstractmethod
    def _matching(self) -> Matching:
        """What the workers need to know."""

    def _search(self) -> Search:
        from curator_exec_stages._dedup.matching import pairs_by_key

        return pairs_by_key

    def _index(self, store: Store, batch: DocumentBatch) -> Part:
        return self._matching().index(store, batch, store.save_rows(batch))

    def _index_reference(self, store: Store, batch: DocumentBatch) -> Part:
        return self._matching().index(store, batch, "")

    def _program(self, parts: Sequence[Any]) -> Program[list[Any]]:
        """The `Matching` comes before the parts, so that a resumed program goes on as it began."""
        from curator_exec_stages._dedup import reindexing
        from curator_exec_stages._dedup.index import Matching

        if isinstance(parts[0], Matching):
            matching, *parts = parts
            is_indexed = all(reindexing.is_current(part, matching) for part in parts)
        else:
            from curator_exec_stages._dedup.migration import was_indexed

            matching, is_indexed = self._matching(), was_indexed(parts)
        if not is_indexed:
            parts = yield from reindexing.indexed_again(parts, matching, self._reference)
        self._require_fields(parts)
        return (yield from self._match(parts, matching))

    def _require_fields(self, parts: Sequence[Part]) -> None:
        require_fields((part for part in parts if part.rows), self._fields())
        require_fields((part for part in parts if not part.rows), self._fields())

    def _match(self, parts: Sequence[Any], matching: Matching) -> Program[list[Any]]:
        from curator_exec_stages._dedup.matching import find_duplicates

        size = sum(part.weight for part in parts)
        return joined_if_small(size, len(parts), find_duplicates, parts, matching, self._search())
