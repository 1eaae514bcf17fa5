"""LineDedup and SubstringDedup, which take repeated parts out of texts."""

from __future__ import annotations

import abc
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import attrs

from curator_exec import count
from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.reducing_stage import ReducingStage
from curator_exec_stages._base.exchange.reduction import Reduction
from curator_exec_stages._base.fields import FIELD
from curator_exec_stages._dedup.texts import texts_of
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._documents.paths import parse_path

_ONE_TEXT = checks.Rule(
    lambda v: FIELD.test(v) and not parse_path(v).has_wildcard, "the name of a field, or a path without [*]"
)


@attrs.define(kw_only=True, slots=False)
class _Trimming(ReducingStage):
    """Each part of a text gets a record, and the reducer answers with the positions of those that go."""

    _is_base = True
    _answer: ClassVar[list[tuple[str, str]]] = [("row", "<i8"), ("position", "<u4")]
    _reason: ClassVar[str]

    min_words: int
    text_field: str = "text"

    @abc.abstractmethod
    def _parts(self, texts: Sequence[str]) -> Any:
        """The records of these texts."""

    @abc.abstractmethod
    def _without(self, text: str, positions: Any) -> str:
        """`text` less the parts at these positions, which are in no order."""

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(self, min_words=checks.whole(1), text_field=_ONE_TEXT)
        yield from super()._problems()

    def _fields(self) -> Sequence[str]:
        return (self.text_field,)

    def _params(self) -> Mapping[str, Any]:
        return {"text_field": self.text_field, "min_words": int(self.min_words)}

    def _records(self, batch: DocumentBatch) -> Any:
        texts = [text or "" for text in texts_of(batch, self._fields())]
        if blank := operator.countOf(texts, ""):
            count("rows_without_text", blank)
        return self._parts(texts)

    def _apply(self, batch: DocumentBatch, answers: Any) -> DocumentBatch:
        import numpy as np

        from curator_exec_stages._base.exchange.removal import dropping

        if not len(answers):
            return batch
        texts, emptied = batch.column(self.text_field), []
        starts = np.flatnonzero(np.diff(answers["row"], prepend=-1)).tolist()
        for start, stop in itertools.pairwise([*starts, len(answers)]):
            row = int(answers["row"][start])
            left = self._without(texts[row], answers["position"][start:stop])
            if left.strip():
                texts[row] = left
            else:  # It is dropped with the text that it had.
                emptied.append(row)
        count("rows_changed", len(starts) - len(emptied))
        return dropping(batch.with_column(self.text_field, texts), np.array(emptied, int), self._reason)


@attrs.define(kw_only=True, slots=False)
class LineDedup(_Trimming):
    """Removes the lines that earlier texts have too, such as menus, footers and notices about cookies.

    Lines are equal if they differ only in the white space at their ends. A text that keeps a line keeps all its
    copies of it. A text left with nothing but white space is dropped, with the reason `only_repeated_lines`. The
    metrics are `lines_removed`, `rows_changed` and `rows_without_text`.

    Args:
        keep: A line stays in this many texts: the first ones that have it, in input order.
        min_words: A line with fewer words always stays, so that short headings and closing braces survive.
        text_field: The field with the text, or a path without `[*]`.
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `work_dir` is a URL.
    """

    _reason = "only_repeated_lines"

    keep: int = attrs.field(default=1, kw_only=False)
    min_words: int = attrs.field(default=3, kw_only=False)

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(self, keep=checks.whole(1))
        yield from super()._problems()

    def _params(self) -> Mapping[str, Any]:
        return {**super()._params(), "keep": int(self.keep)}

    def _parts(self, texts: Sequence[str]) -> Any:
        from curator_exec_stages._dedup.lines import line_records

        return line_records(texts, int(self.min_words))

    def _reduction(self) -> Reduction:
        from curator_exec_stages._dedup.lines import in_later_texts

        return Reduction(in_later_texts, (int(self.keep),), ("rest",))

    def _without(self, text: str, positions: Any) -> str:
        from curator_exec_stages._dedup.lines import without_lines

        return without_lines(text, positions.tolist())


@attrs.define(kw_only=True, slots=False)
class SubstringDedup(_Trimming):
    """Removes from a text each long run of words that an earlier text has. The first text keeps it.

    Words are separated by white space, of any kind and length, and must be equal in case and punctuation too.
    Scripts without spaces are cut into words as the filters cut them. What a text repeats of itself stays. Texts are
    compared as they came, before any was shortened. Every run is found, by 96-bit hashes of each `min_words` words.

    A text that loses all its words is dropped, with the reason `only_repeated_words`. The metrics are
    `words_removed`, `rows_changed` and `rows_without_text`. Work files take up to ten times the size of the text.

    Args:
        min_words: The shortest run that is removed.
        text_field: The field with the text, or a path without `[*]`.
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `work_dir` is a URL.
    """

    _reason = "only_repeated_words"

    min_words: int = attrs.field(default=50, kw_only=False)

    def _parts(self, texts: Sequence[str]) -> Any:
        from curator_exec_stages._dedup.substrings import window_records

        return window_records(texts, int(self.min_words))

    def _reduction(self) -> Reduction:
        from curator_exec_stages._dedup.substrings import after_first_text

        return Reduction(after_first_text, (), ("rest",))

    def _without(self, text: str, positions: Any) -> str:
        from curator_exec_stages._dedup.substrings import without_windows

        return without_windows(text, positions, int(self.min_words))
