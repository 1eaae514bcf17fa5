"""The quality rules of Gopher (Rae et al., 2021)."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator

from curator_exec_stages._filters import options
from curator_exec_stages._filters.base import RuleFilter
from curator_exec_stages._filters.measures import above, below, filled

_BULLETS = (*"-•‣⁃◦▪●·", "* ")
_ELLIPSES = ("...", "…")
_WORD_IN_TOKEN = re.compile(r"[^\W_](?:\S*[^\W_])?")
_LETTER_IN_TOKEN = re.compile(r"[^\W\d_]\S*")


@dataclasses.dataclass(kw_only=True, eq=False)
class GopherQualityFilter(RuleFilter):
    """Drops texts that do not look like prose. None turns a rule off.

    White space separates tokens. A word is a token with a letter or a digit, less the punctuation around it.
    """

    min_words: int | None = 50
    max_words: int | None = 100_000
    min_mean_word_length: float | None = 3
    max_mean_word_length: float | None = 10
    max_symbol_ratio: float | None = 0.1
    max_bullet_lines: float | None = 0.9
    max_ellipsis_lines: float | None = 0.3
    min_alphabetic_words: float | None = 0.8
    min_stop_words: int | None = 2
    stop_words: Collection[str] = ("the", "be", "to", "of", "and", "that", "have", "with")

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from options.counts(self, "min_words", "max_words", "min_stop_words")
        yield from options.limits(self, "min_mean_word_length", "max_mean_word_length", "max_symbol_ratio")
        yield from options.limits(
            self, "max_bullet_lines", "max_ellipsis_lines", "min_alphabetic_words", most=1
        )
        yield from options.ordered(self, "min_words", "max_words")
        yield from options.ordered(self, "min_mean_word_length", "max_mean_word_length")
        if problems := list(options.string_lists(self, "stop_words")):
            yield from problems
        elif isinstance(self.min_stop_words, int) and self.min_stop_words > len(set(self.stop_words)):
            yield f"min_stop_words={self.min_stop_words} is more than the number of stop_words"

    def _reason(self, text: str) -> str | None:
        tokens = text.split()
        # Most tokens are letters only and need no closer look.
        plain = list(filter(str.isalpha, tokens))
        mixed = " ".join(itertools.filterfalse(str.isalpha, tokens))
        words = plain + _WORD_IN_TOKEN.findall(mixed)
        if len(words) < (self.min_words or 0):
            return "too_few_words"
        if above(len(words), 1, self.max_words):
            return "too_many_words"
        characters = len("".join(words))
        if below(characters, len(words), self.min_mean_word_length):
            return "short_words"
        if above(characters, len(words), self.max_mean_word_length):
            return "long_words"
        if above(mixed.count("#"), len(tokens), self.max_symbol_ratio):
            return "hashes"
        if above(sum(map(mixed.count, _ELLIPSES)), len(tokens), self.max_symbol_ratio):
            return "ellipses"
        lines = filled(text.splitlines())
        if above(sum(line.startswith(_BULLETS) for line in lines), len(lines), self.max_bullet_lines):
            return "bullet_lines"
        if above(sum(line.endswith(_ELLIPSES) for line in lines), len(lines), self.max_ellipsis_lines):
            return "ellipsis_lines"
        if below(len(plain) + len(_LETTER_IN_TOKEN.findall(mixed)), len(tokens), self.min_alphabetic_words):
            return "few_alphabetic_words"
        if len(set(self.stop_words).intersection(words)) < (self.min_stop_words or 0):
            return "few_stop_words"
        return None
