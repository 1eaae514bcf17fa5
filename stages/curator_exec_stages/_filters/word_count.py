"""Filtering by length."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from curator_exec import observe
from curator_exec.toolkit import checks
from curator_exec_stages._base.filtering import DocumentFilter, Reason
from curator_exec_stages._base.words import count_words
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._filters.measures import COUNT, order_problems

_CHARS_COUNTED_IN_FULL = 16 << 20
_SPARSEST_SAMPLE = 200


@dataclasses.dataclass(eq=False)
class WordCountFilter(DocumentFilter):
    """Keeps texts of `min_words` to `max_words` words, both included. At least one bound must be given.

    Every token counts, even punctuation alone. The reasons are `too_few_words` and `too_many_words`. It also takes the
    arguments of `DocumentFilter`.
    """

    min_words: int | None = None
    max_words: int | None = None
    _chars_kept = 0

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from checks.attribute_problems(self, min_words=COUNT, max_words=COUNT)
        yield from order_problems(self, "min_words", "max_words")
        if self.min_words is None and self.max_words is None:
            yield "give min_words, max_words or both"

    def drop_reason(self, text: str) -> str | None:
        least, most = self.min_words or 0, self.max_words
        # Count no further than the verdict needs. A word takes at least one character.
        words = count_words(text, least if most is None or len(text) <= most else most + 1)
        if words < least:
            return Reason("too_few_words", words, f"{words} < min_words={least}")
        if most is not None and words > most:
            words = count_words(text, len(text))
            return Reason("too_many_words", words, f"{words} > max_words={most}")
        return None

    def _judge(
        self, batch: DocumentBatch, texts: list[str | None], missing: str | None
    ) -> tuple[DocumentBatch, list[str | None]]:
        _, reasons = super()._judge(batch, texts, missing)
        kept = [text for text, reason in zip(texts, reasons, strict=True) if text is not None and not reason]
        stride = min(1 + (self._chars_kept // _CHARS_COUNTED_IN_FULL) ** 2 * 9, _SPARSEST_SAMPLE)
        sample = kept[::stride]
        self._chars_kept += stride * sum(map(len, sample))
        words = ([count_words(text, len(text)) for text in sample] * stride)[: len(kept)]
        words += [
            reason.value for reason in reasons if isinstance(reason, Reason) and type(reason.value) is int
        ]
        observe("words", words, minimum=self.min_words, maximum=self.max_words)
        return batch, reasons
