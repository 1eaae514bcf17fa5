"""The repetition rules of Gopher (Rae et al., 2021, table A1)."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

from curator_exec.toolkit import checks
from curator_exec_stages._base.filtering import DocumentFilter
from curator_exec_stages._base.words import beyond_latin, has_unspaced, split_words
from curator_exec_stages._filters.measures import SHARE, above, filled, repeats

_PER_N = ("max_top_ngram_chars", "max_duplicate_ngram_chars")
_MARKS = ',.;:!?()[]"“”-–—/…'
_OTHER_MARKS = "，。、；：！？「」『』（）《》।॥،؛؟۔"
_SIZE, _FRACTION = checks.whole(2), checks.number(0, 1)
_LIMITS = checks.optional(
    checks.Rule(
        lambda v: isinstance(v, Mapping) and all(map(_SIZE.test, v)) and all(map(_FRACTION.test, v.values())),
        "a dictionary to map each n (2 or more) to a fraction, as in {2: 0.2}",
    )
)


@dataclasses.dataclass(kw_only=True, eq=False)
class GopherRepetitionFilter(DocumentFilter):
    """Drops texts that repeat themselves, by the rules of Gopher (Rae et al., 2021).

    A duplicate is every copy after the first, and blank lines separate paragraphs. N-grams are made of words and
    punctuation marks, and case matters. None turns a rule off. A rule's reason is its name without `max_`, or one such
    as `top_2_gram` or `duplicate_5_grams`. A text of only white space is dropped as `empty`. It also takes the
    arguments of `DocumentFilter`.

    It observes each rule's measure, but "duplicate_ngram_chars" only in the texts that may come near a limit.

    Attributes:
        max_duplicate_paragraphs: The largest share of paragraphs that are duplicates.
        max_duplicate_paragraph_chars: The largest share of the text's characters in such paragraphs.
        max_duplicate_lines: The largest share of lines that are duplicates.
        max_duplicate_line_chars: The largest share of characters in such lines.
        max_top_ngram_chars: For each n, the largest share of characters in the most frequent n-gram that recurs. By
            default 0.2, 0.18 and 0.16, for n from 2 to 4.
        max_duplicate_ngram_chars: For each n, the largest share of characters in n-grams that repeat earlier ones. By
            default from 0.15 for n = 5 down to 0.1 for n = 10.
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
        yield from checks.attribute_problems(
            self,
            max_duplicate_paragraphs=SHARE,
            max_duplicate_paragraph_chars=SHARE,
            max_duplicate_lines=SHARE,
            max_duplicate_line_chars=SHARE,
            max_top_ngram_chars=_LIMITS,
            max_duplicate_ngram_chars=_LIMITS,
        )

    def drop_reason(self, text: str) -> str | None:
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
            reason = above(
                f"duplicate_{unit}s", repeated, len(pieces), f"max_duplicate_{unit}s", most
            ) or above(
                f"duplicate_{unit}_chars", characters, len(text), f"max_duplicate_{unit}_chars", most_chars
            )
            if reason:
                return reason
        return self._ngram_reason(text)

    def _ngram_reason(self, text: str) -> str | None:
        from curator_exec_stages._filters.ngrams import recurring  # Only this filter pays for loading NumPy.

        top, duplicate = self.max_top_ngram_chars or {}, self.max_duplicate_ngram_chars or {}
        last_top, strictest = max(top, default=0), min(duplicate.values(), default=1)
        tokens, size = _tokens(text), len(text)
        # Without spaces a token is a character or a syllable, and about two of those make a word.
        per_word = 2 if has_unspaced(text) and len(tokens) > 3 * len(text.split()) else 1
        unmet = dict(top)
        for grams in recurring(tokens, per_word * max([last_top, *duplicate])):
            n, between = divmod(grams.n, per_word)
            if between:
                continue
            if unmet.pop(n, None) is not None:
                characters = grams.top_chars(spaced=per_word == 1)
                if reason := above(f"top_{n}_gram", characters, size, f"max_top_ngram_chars[{n}]", top[n]):
                    return reason
            if n >= last_top and grams.covered_chars() / size <= strictest:
                break
            if n in duplicate:
                option = f"max_duplicate_ngram_chars[{n}]"
                if reason := above(
                    f"duplicate_{n}_grams", grams.duplicate_chars(), size, option, duplicate[n]
                ):
                    return reason
        for n, limit in unmet.items():  # Nothing recurs, which the distribution must show too.
            above(f"top_{n}_gram", 0, size, f"max_top_ngram_chars[{n}]", limit)
        return None


def _tokens(text: str) -> list[str]:
    """Words and punctuation marks."""
    latin = not beyond_latin(text)
    for mark in _MARKS if latin else _MARKS + _OTHER_MARKS:
        if mark in text:
            text = text.replace(mark, f" {mark} ")
    return text.split() if latin else split_words(text)
