"""The quality rules of Gopher (Rae et al., 2021)."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator

from curator_exec.toolkit import checks
from curator_exec_stages._base.filtering import DocumentFilter
from curator_exec_stages._base.words import (
    beyond_latin,
    has_unspaced,
    length_in_letters,
    split_words,
    word_pattern,
)
from curator_exec_stages._filters.measures import COUNT, RATIO, SHARE, above, below, filled, order_problems

_BULLETS = (*"-•‣⁃◦▪●·", "* ")
_ELLIPSES = ("...", "…")
_LETTER_IN_TOKEN = re.compile(r"[^\W\d_]\S*")


@dataclasses.dataclass(kw_only=True, eq=False)
class GopherQualityFilter(DocumentFilter):
    """Drops texts that do not look like prose, by the rules of Gopher (Rae et al., 2021) with datatrove's limits.

    A word is a token with a letter or a digit, less the punctuation around it. None turns a rule off. The reason that
    each rule gives is in brackets. It also takes the arguments of `DocumentFilter`.

    Attributes:
        min_words: The fewest words (`too_few_words`).
        max_words: The most words (`too_many_words`).
        min_mean_word_length: The fewest letters in the average word (`short_words`).
        max_mean_word_length: The most letters in the average word (`long_words`).
        max_symbol_ratio: The most `#` signs for each token (`hashes`), and the most ellipses (`ellipses`).
        max_bullet_lines: The largest share of lines that start with a bullet (`bullet_lines`).
        max_ellipsis_lines: The largest share of lines that end in an ellipsis (`ellipsis_lines`).
        min_alphabetic_words: The smallest share of tokens that hold a letter (`few_alphabetic_words`).
        min_stop_words: How many different `stop_words` a text must have (`few_stop_words`).
        stop_words: Common words of the language, matched in the case given.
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
        yield from checks.attribute_problems(
            self,
            min_words=COUNT,
            max_words=COUNT,
            min_mean_word_length=RATIO,
            max_mean_word_length=RATIO,
            max_symbol_ratio=RATIO,
            max_bullet_lines=SHARE,
            max_ellipsis_lines=SHARE,
            min_alphabetic_words=SHARE,
            min_stop_words=COUNT,
        )
        yield from order_problems(self, "min_words", "max_words")
        yield from order_problems(self, "min_mean_word_length", "max_mean_word_length")
        if problems := checks.attribute_problems(self, stop_words=checks.TEXTS):
            yield from problems
        elif checks.is_number(self.min_stop_words) and (self.min_stop_words or 0) > len(set(self.stop_words)):
            yield f"min_stop_words={self.min_stop_words} is more than the number of stop_words"

    def drop_reason(self, text: str) -> str | None:
        return next(filter(None, self._verdicts(text)), None)

    def _verdicts(self, text: str) -> Iterator[str | None]:
        latin = not beyond_latin(text)
        tokens = text.split() if latin else split_words(text)
        # Most tokens are letters only and need no closer look.
        plain = list(filter(str.isalpha, tokens))
        mixed = " ".join(itertools.filterfalse(str.isalpha, tokens))
        words = plain + word_pattern(mixed).findall(mixed)
        yield below("too_few_words", len(words), 1, "min_words", self.min_words)
        yield above("too_many_words", len(words), 1, "max_words", self.max_words)
        letters = (len if latin else length_in_letters)("".join(words))
        yield below("short_words", letters, len(words), "min_mean_word_length", self.min_mean_word_length)
        yield above("long_words", letters, len(words), "max_mean_word_length", self.max_mean_word_length)
        hashes, ellipses = mixed.count("#"), sum(map(mixed.count, _ELLIPSES))
        most = self.max_symbol_ratio
        yield above("hashes", hashes, len(tokens), "max_symbol_ratio", most, rule="max_hash_ratio")
        yield above("ellipses", ellipses, len(tokens), "max_symbol_ratio", most, rule="max_ellipsis_ratio")
        lines = filled(text.splitlines())
        bullets = sum(line.startswith(_BULLETS) for line in lines)
        yield above("bullet_lines", bullets, len(lines), "max_bullet_lines", self.max_bullet_lines)
        unfinished = sum(line.endswith(_ELLIPSES) for line in lines)
        yield above("ellipsis_lines", unfinished, len(lines), "max_ellipsis_lines", self.max_ellipsis_lines)
        lettered = len(plain) + len(_LETTER_IN_TOKEN.findall(mixed))
        yield below(
            "few_alphabetic_words", lettered, len(tokens), "min_alphabetic_words", self.min_alphabetic_words
        )
        stop_words = set(self.stop_words).intersection(words)
        if not latin:  # Where no spaces mark its ends, a stop word may span several tokens or be part of one.
            stop_words.update(word for word in self.stop_words if has_unspaced(word) and word in text)
        yield below("few_stop_words", len(stop_words), 1, "min_stop_words", self.min_stop_words)
