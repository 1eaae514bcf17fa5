"""Language identification. CLD2 reads every text; Lingua, which is far slower, decides where CLD2 is unsure.

Both models are part of their packages, so nothing is downloaded.
"""

from __future__ import annotations

import dataclasses
import difflib
import functools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from curator_exec import SpecError
from curator_exec.toolkit import checks
from curator_exec_stages._base.filtering import DocumentFilter, Reason
from curator_exec_stages._base.text_stage import each_text
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._extras import require
from curator_exec_stages._filters.measures import SHARE, below

_UNKNOWN = "und"
_SAMPLE_CHARS = 100_000  # CLD2's percentages overflow on very long texts.
_ISO_CODES = {"iw": "he", "jw": "jv", "zh-Hant": "zh", "nb": "no", "un": _UNKNOWN}
_SURE_PERCENT = 85  # CLD2 is unsure of a text if it gives less of it than this to any languages.
_PIECES, _PIECE_CHARS = 5, 200  # What Lingua reads of a text, at most.
_LEAST_CONFIDENCE = 0.1
# Lingua must find another language so many times as likely as the one that CLD2 guessed.
_WEIGHT_OF_GUESS = 2
# CLD2 rejects a text that holds a control character, a surrogate or a noncharacter.
_PLANE_ENDS = "".join(f"{chr(plane << 16 | 0xFFFE)}{chr(plane << 16 | 0xFFFF)}" for plane in range(17))
_REJECTED = re.compile(rf"[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_PLANE_ENDS}]")


@dataclasses.dataclass(eq=False)
class LanguageFilter(DocumentFilter):
    """Keeps texts whose main language is one of `languages`.

    It needs the `text` extra, and knows about 160 languages. CLD2 reads the first 100,000 characters, and Lingua
    decides where CLD2 is unsure. The score is a share of the text, and not a probability as in fastText. A very short
    text gets a best guess. The reasons are `other_language`, `low_score` and `unknown_language`. It also takes the
    arguments of `DocumentFilter`.

    Attributes:
        languages: ISO 639 codes, or one such code. None keeps every row, to label them only.
        min_score: The least share of a text that must be in its main language.
        language_field: If given, the field that gets the main language's code; "und" when there is none.
        score_field: If given, the field that gets its share.
    """

    languages: Collection[str] | None = ("en",)
    _: dataclasses.KW_ONLY
    min_score: float | None = 0.65
    language_field: str | None = None
    score_field: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.languages, str):
            self.languages = (self.languages,)
        super().__post_init__()

    def outputs(self) -> Sequence[str]:
        return [field for field in (self.language_field, self.score_field) if field]

    def preflight(self) -> None:
        require(self, "text", "pycld2", "lingua")
        import pycld2

        codes = {name.lower(): _ISO_CODES.get(code, code) for name, code in pycld2.LANGUAGES}
        by_name = {name.lower(): codes[name.lower()] for name in pycld2.DETECTED_LANGUAGES}
        known = {*by_name.values(), _UNKNOWN}
        for code in sorted(set(self.languages or ()) - known):
            close = difflib.get_close_matches(code.lower(), by_name, n=1, cutoff=0.8)
            fix = f"use {by_name[close[0]]!r}" if close else f"choose from {', '.join(sorted(known))}"
            raise SpecError(f"LanguageFilter: languages has the unknown code {code!r}: {fix}")
        super().preflight()

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from checks.attribute_problems(self, min_score=SHARE)
        yield from self._output_problems("language_field", "score_field", optional=True)
        if self.languages is None:
            return
        if not self.languages:
            yield f"languages={self.languages!r}: name at least one, or use None to keep them all"
        else:
            yield from checks.attribute_problems(self, languages=checks.TEXTS)

    def _judge(
        self, batch: DocumentBatch, texts: list[str | None], missing: str | None
    ) -> tuple[DocumentBatch, list[str | None]]:
        found = each_text(_identify, texts, batch, None)
        for position, field in enumerate((self.language_field, self.score_field)):
            if field:
                batch = batch.with_column(field, [pair and pair[position] for pair in found])
        if self.languages is None:
            return batch, [None] * len(found)
        return batch, [self._reason(*pair) if pair else missing for pair in found]

    def _reason(self, language: str, score: float) -> str | None:
        if language == _UNKNOWN:
            return None if language in (self.languages or ()) else "unknown_language"
        if language not in (self.languages or ()):
            return Reason("other_language", language, f"language={language}, score={score:g}")
        return below("low_score", score, 1, "min_score", self.min_score)


def _identify(text: str) -> tuple[str, float]:
    """The main language of `text`, and the share of the text that is in it."""
    sample = text[:_SAMPLE_CHARS]
    language, percent, sure = _cld2(sample, best_effort=False)
    if not sure:
        language, percent, sure = _cld2(sample, best_effort=True)
        # In a long text a second try is enough. And Lingua would mistake a language that it does not know.
        settled = (sure and len(sample) > _PIECES * _PIECE_CHARS) or (
            percent >= 50 and language not in _lingua_codes()
        )
        if not settled and (second := _second_opinion(sample, language)):
            return second
    return language, percent / 100


def _cld2(text: str, *, best_effort: bool) -> tuple[str, int, bool]:
    """CLD2's main language, its percentage of `text`, and whether CLD2 is sure."""
    import pycld2

    try:
        reliable, _, guesses = pycld2.detect(text, isPlainText=True, bestEffort=best_effort)
    except (pycld2.error, ValueError, TypeError):
        # Rare, and cleaning every text first would halve the speed.
        reliable, _, guesses = pycld2.detect(
            _REJECTED.sub(" ", text), isPlainText=True, bestEffort=best_effort
        )
    shares: dict[str, int] = {}
    for _name, code, percent, _score in guesses:
        code = _ISO_CODES.get(code, code)
        shares[code] = shares.get(code, 0) + percent
    language = max(shares, key=shares.__getitem__)
    known = sum(shares.values()) - shares.get(_UNKNOWN, 0)
    # CLD2 also calls a text unreliable for being in two languages, though it has no doubt of either.
    return (
        language,
        shares[language],
        known >= _SURE_PERCENT and (reliable or shares[language] < _SURE_PERCENT),
    )


def _second_opinion(text: str, guess: str) -> tuple[str, float] | None:
    """The language of most of a few pieces from across `text`, and their share, if Lingua can tell any."""
    pieces = min(max(len(text) // _PIECE_CHARS, 1), _PIECES)
    votes: Counter[str] = Counter()
    for start in (len(text) * piece // pieces for piece in range(pieces)):
        piece = text[start : start + _PIECE_CHARS] if pieces > 1 else text
        found = _lingua().compute_language_confidence_values(_REJECTED.sub(" ", piece))[:3]
        weights = {_code(each.language): each.value for each in found}
        weights[guess] = weights.get(guess, 0) * _WEIGHT_OF_GUESS
        if weights[best := max(weights, key=weights.__getitem__)] >= _LEAST_CONFIDENCE:
            votes[best] += 1
    return next(((language, count / pieces) for language, count in votes.most_common(1)), None)


@functools.cache
def _lingua() -> Any:
    import lingua

    return lingua.LanguageDetectorBuilder.from_all_languages().build()


@functools.cache
def _lingua_codes() -> set[str]:
    import lingua

    return {_UNKNOWN, *map(_code, lingua.Language.all())}


def _code(language: Any) -> str:
    code = str(language.iso_code_639_1.name).lower()
    return _ISO_CODES.get(code, code)
