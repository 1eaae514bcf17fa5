"""The repetition rules of Gopher (Rae et al., 2021, table A1)."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from curator_exec_stages._filters import options
from curator_exec_stages._filters.base import RuleFilter
from curator_exec_stages._filters.measures import above, filled, repeats

Gram = tuple[str, ...]
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_MARKS = ',.;:!?()[]"“”-–—/…'


@dataclasses.dataclass(kw_only=True, eq=False)
class GopherRepetitionFilter(RuleFilter):
    """Drops texts that repeat themselves. Each limit is a fraction, and None turns it off.

    Attributes:
        max_top_ngram_chars: For each n, the share of characters in the most frequent n-gram that recurs.
        max_duplicate_ngram_chars: For each n, the share of characters in n-grams that repeat earlier ones.
    """

    max_duplicate_paragraphs: float | None = 0.3
    max_duplicate_paragraph_chars: float | None = 0.2
    max_duplicate_lines: float | None = 0.3
    max_duplicate_line_chars: float | None = 0.2
    max_top_ngram_chars: Mapping[int, float] | None = dataclasses.field(
        default_factory=lambda: {2: 0.2, 3: 0.18, 4: 0.16}
    )
    max_duplicate_ngram_chars: Mapping[int, float] | None = dataclasses.field(
        default_factory=lambda: {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.1}
    )

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from options.limits(self, "max_duplicate_paragraphs", "max_duplicate_paragraph_chars", most=1)
        yield from options.limits(self, "max_duplicate_lines", "max_duplicate_line_chars", most=1)
        for field in ("max_top_ngram_chars", "max_duplicate_ngram_chars"):
            value = getattr(self, field)
            if value is not None and not (
                isinstance(value, Mapping)
                and all(type(n) is int and n >= 2 for n in value)
                and all(options.is_number(limit) and 0 <= limit <= 1 for limit in value.values())
            ):
                yield f"{field}={value!r}: map each n (2 or more) to a fraction, as in {{2: 0.2}}, or None"

    def _reason(self, text: str) -> str | None:
        lines = text.splitlines()
        text = "\n".join(lines).strip()
        if not text:
            return "empty"
        for unit, pieces, most, most_chars in (
            (
                "paragraph",
                filled(_PARAGRAPH_BREAK.split(text)),
                self.max_duplicate_paragraphs,
                self.max_duplicate_paragraph_chars,
            ),
            ("line", filled(lines), self.max_duplicate_lines, self.max_duplicate_line_chars),
        ):
            repeated, characters = repeats(pieces)
            if above(repeated, len(pieces), most):
                return f"duplicate_{unit}s"
            if above(characters, len(text), most_chars):
                return f"duplicate_{unit}_chars"
        return self._ngram_reason(text)

    def _ngram_reason(self, text: str) -> str | None:
        top, duplicate = self.max_top_ngram_chars or {}, self.max_duplicate_ngram_chars or {}
        for n, starts, grams in _recurring(_tokens(text), max([0, *top, *duplicate])):
            if n in top and above(_top_chars(grams), len(text), top[n]):
                return f"top_{n}_gram"
            if n in duplicate and above(_duplicate_chars(starts, grams), len(text), duplicate[n]):
                return f"duplicate_{n}_grams"
        return None


def _tokens(text: str) -> Gram:
    """Words and punctuation marks."""
    for mark in _MARKS:
        text = text.replace(mark, f" {mark} ")
    return tuple(text.split())


def _recurring(tokens: Gram, longest: int) -> Iterator[tuple[int, list[int], list[Gram]]]:
    """For n from 2 to `longest`: n, and the start and value of every n-gram that occurs more than once.

    An n-gram can recur only where the two (n-1)-grams inside it do, so in prose little is left after n=3.
    """
    starts = list(range(len(tokens) - 1))
    grams: list[Gram] = list(itertools.pairwise(tokens))
    for n in range(2, longest + 1):
        occurrences = Counter(grams)
        if len(occurrences) == len(grams):
            return
        recurs = [occurrences[gram] > 1 for gram in grams]
        starts = list(itertools.compress(starts, recurs))
        yield n, starts, list(itertools.compress(grams, recurs))
        starts = [start for start, following in itertools.pairwise(starts) if following == start + 1]
        grams = [tokens[start : start + n + 1] for start in starts]


def _top_chars(grams: list[Gram]) -> int:
    """The characters in all occurrences of the most frequent n-gram; of several, the longest."""
    occurrences = Counter(grams)
    most = max(occurrences.values())
    return most * max(len(" ".join(gram)) for gram, times in occurrences.items() if times == most)


def _duplicate_chars(starts: list[int], grams: list[Gram]) -> int:
    """The characters in n-grams that repeat an earlier one, from left to right and without overlap."""
    seen: set[Gram] = set()
    characters = free_from = 0
    for start, gram in zip(starts, grams, strict=True):
        if start < free_from:
            continue
        if gram in seen:
            characters += len("".join(gram))
            free_from = start + len(gram)
        seen.add(gram)
    return characters
