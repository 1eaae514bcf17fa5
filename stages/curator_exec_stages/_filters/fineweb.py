"""The rules that FineWeb (Penedo et al., 2024) adds to those of Gopher and C4."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

from curator_exec.toolkit import checks
from curator_exec_stages._base.filtering import DocumentFilter
from curator_exec_stages._base.words import beyond_latin, count_words, ends_other_sentence, length_in_letters
from curator_exec_stages._filters.measures import COUNT, RATIO, SHARE, above, below, filled, repeats

_STOPS = tuple(".?!‼‽⁇⁈⁉")
_CHARS_PER_WORD = 6


@dataclasses.dataclass(kw_only=True, eq=False)
class FineWebFilter(DocumentFilter):
    """Drops texts that look like lists, menus or boilerplate, by the rules of FineWeb (Penedo et al., 2024).

    The defaults are datatrove's. For the limits in the paper, pass `max_duplicate_line_chars=0.1` and
    `max_newlines_per_word=None`. None turns a rule off. The reason that each rule gives is in brackets. It also takes
    the arguments of `DocumentFilter`.

    It observes each rule's measure. For a text that clearly passes, "newlines_per_word" is an estimate.

    Attributes:
        min_punctuated_lines: The smallest share of lines that end as a sentence does (`few_punctuated_lines`).
        max_short_lines: The largest share of short lines (`short_lines`).
        short_line_length: A line of at most this many letters is short.
        max_duplicate_line_chars: The largest share of characters in duplicate lines (`duplicate_line_chars`).
        max_newlines_per_word: The most line ends for each word, counting those of blank lines (`newlines`).
    """

    min_punctuated_lines: float | None = 0.12
    max_short_lines: float | None = 0.67
    short_line_length: int = 30
    max_duplicate_line_chars: float | None = 0.01
    max_newlines_per_word: float | None = 0.3

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from checks.attribute_problems(
            self,
            min_punctuated_lines=SHARE,
            max_short_lines=SHARE,
            short_line_length=COUNT,
            max_duplicate_line_chars=SHARE,
            max_newlines_per_word=RATIO,
        )

    def drop_reason(self, text: str) -> str | None:
        every_line = text.splitlines()
        lines = filled(every_line)
        if not lines:
            return "empty"
        stopped = sum(line.endswith(_STOPS) for line in lines)
        length: Callable[[str], int] = len
        if beyond_latin(text):
            stopped, length = stopped + sum(map(ends_other_sentence, lines)), length_in_letters
        limit = self.short_line_length or 0
        short, breaks = sum(length(line) <= limit for line in lines), len(every_line) - 1
        return (
            below(
                "few_punctuated_lines", stopped, len(lines), "min_punctuated_lines", self.min_punctuated_lines
            )
            or above("short_lines", short, len(lines), "max_short_lines", self.max_short_lines)
            or above(
                "duplicate_line_chars",
                repeats(lines)[1],
                sum(map(len, lines)),
                "max_duplicate_line_chars",
                self.max_duplicate_line_chars,
            )
            or self._newline_reason(text, breaks)
        )

    def _newline_reason(self, text: str, breaks: int) -> str | None:
        """Enough words settle the rule. Past those, the distribution makes do with an estimate from the length."""
        most = self.max_newlines_per_word
        enough = int(breaks / most) + 1 if most and breaks < most * len(text) else len(text)
        if (words := count_words(text, enough)) >= enough:
            words = max(words, len(text) // _CHARS_PER_WORD)
        return above("newlines", breaks, words, "max_newlines_per_word", most)
