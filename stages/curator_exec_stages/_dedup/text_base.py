"""What `ExactDedup` and `FuzzyDedup` share."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

import attrs

from curator_exec import storage
from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.rounds import Program
from curator_exec_stages._base.exchange.stage import absolute_if_path
from curator_exec_stages._base.keys import FIELDS, field_list
from curator_exec_stages._dedup.base import Dedup
from curator_exec_stages._dedup.lasting.catalog import Earlier, OnChangedFile
from curator_exec_stages._dedup.lasting.folder import IndexFolder

if TYPE_CHECKING:
    from curator_exec_stages._dedup.index import Matching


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
        from curator_exec_stages._dedup.index import ExactMatching, Matching

        (threshold, ngram), fields = self._similarity(), tuple(self._fields())
        if self._lasting:  # A later run may have to name these rows.
            from curator_exec_stages._dedup.lasting.entries import LastingMatching

            return LastingMatching(fields=fields, threshold=threshold, ngram=ngram, id_field=self.id_field)
        kind = Matching if ngram else ExactMatching
        return kind(fields=fields, threshold=threshold, ngram=ngram, id_field=self._label_field)

    def _program(self, parts: Sequence[Any]) -> Program[list[Any]]:
        if not self._lasting:
            return (yield from super()._program(parts))
        from curator_exec_stages._dedup.lasting import entries

        earlier = [part for part in parts if isinstance(part, Earlier)]
        matching, new = parts[0], parts[1 + len(earlier) :]
        self._require_fields(new)
        selected = yield from entries.select(earlier, new)
        return entries.with_parts((yield from self._match([*selected, *new], matching)), new)
