"""Filtering by length."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from curator_exec.toolkit import checks
from curator_exec_stages._base.filtering import DocumentFilter
from curator_exec_stages._base.words import count_words
from curator_exec_stages._filters.measures import COUNT, above, below, order_problems


@dataclasses.dataclass(eq=False)
class WordCountFilter(DocumentFilter):
    """Keeps texts of `min_words` to `max_words` words, both included."""

    min_words: int | None = None
    max_words: int | None = None

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from checks.attribute_problems(self, min_words=COUNT, max_words=COUNT)
        yield from order_problems(self, "min_words", "max_words")
        if self.min_words is None and self.max_words is None:
            yield "give min_words, max_words or both"

    def drop_reason(self, text: str) -> str | None:
        least, most = self.min_words or 0, self.max_words
        if self._preview:
            words = count_words(text, len(text))
            few = below("too_few_words", words, 1, "min_words", least)
            return few or above("too_many_words", words, 1, "max_words", most)
        # Count no further than the verdict needs. A word takes at least one character.
        words = count_words(text, least if most is None or len(text) <= most else most + 1)
        if words < least:
            return "too_few_words"
        return "too_many_words" if most is not None and words > most else None
