"""Filtering by length."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from curator_exec_stages._filters import options
from curator_exec_stages._filters.base import RuleFilter


@dataclasses.dataclass(eq=False)
class WordCountFilter(RuleFilter):
    """Keeps texts of `min_words` to `max_words` words, both included. White space separates words."""

    min_words: int | None = None
    max_words: int | None = None

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from options.counts(self, "min_words", "max_words")
        yield from options.ordered(self, "min_words", "max_words")
        if self.min_words is None and self.max_words is None:
            yield "give min_words, max_words or both"

    def _reason(self, text: str) -> str | None:
        # Split no further than the verdict needs: n + 1 words take at least 2n + 1 characters.
        least, most = self.min_words or 0, self.max_words
        enough = most if most is not None and len(text) > 2 * most else least
        words = len(text.split(None, enough))
        if words < least:
            return "too_few_words"
        return "too_many_words" if most is not None and words > most else None
