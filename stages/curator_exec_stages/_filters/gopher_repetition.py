"""The repetition rules of Gopher (Rae et al., 2021, table A1)."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

from curator_exec_stages._filters import options
from curator_exec_stages._filters.base import RuleFilter
from curator_exec_stages._filters.measures import above, filled, repeats

_PER_N = ("max_top_ngram_chars", "max_duplicate_ngram_chars")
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

    def __post_init__(self) -> None:
        for field in _PER_N:
            if isinstance(limits := getattr(self, field), Mapping):  # A pipeline file's keys are text.
                setattr(self, field, {int(n) if str(n).isdecimal() else n: v for n, v in limits.items()})
        super().__post_init__()

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from options.limits(self, "max_duplicate_paragraphs", "max_duplicate_paragraph_chars", most=1)
        yield from options.limits(self, "max_duplicate_lines", "max_duplicate_line_chars", most=1)
        for field in _PER_N:
            value = getattr(self, field)
            if value is not None and not (
                isinstance(value, Mapping)
                and all(type(n) is int and n >= 2 for n in value)
                and all(options.is_number(limit) and 0 <= limit <= 1 for limit in value.values())
            ):
                yield f"{field}={value!r}: map each n (2 or more) to a fraction, as in {{2: 0.2}}, or None"

    def _reason(self, text: str) -> str | None:
        lines = list(map(str.strip, text.splitlines()))  # Or padding would dilute every share.
        text = "\n".join(lines).strip()
        if not text:
            return "empty"
        for unit, pieces, most, most_chars in (
            (
                "paragraph",
                filled(text.split("\n\n")),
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
        from curator_exec_stages._filters.ngrams import recurring  # Only this filter pays for loading NumPy.

        top, duplicate = self.max_top_ngram_chars or {}, self.max_duplicate_ngram_chars or {}
        last_top, strictest = max(top, default=0), min(duplicate.values(), default=None)
        for grams in recurring(_tokens(text), max([last_top, *duplicate])):
            n = grams.n
            if n in top and above(grams.top_chars(), len(text), top[n]):
                return f"top_{n}_gram"
            if n >= last_top and not above(grams.covered_chars(), len(text), strictest):
                break
            if n in duplicate and above(grams.duplicate_chars(), len(text), duplicate[n]):
                return f"duplicate_{n}_grams"
        return None


def _tokens(text: str) -> list[str]:
    """Words and punctuation marks."""
    for mark in _MARKS:
        if mark in text:
            text = text.replace(mark, f" {mark} ")
    return text.split()
