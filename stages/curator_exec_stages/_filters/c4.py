"""The line and page rules of C4 (Raffel et al., 2020)."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Collection, Iterator

from curator_exec import count
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._filters import options
from curator_exec_stages._filters.base import TextFilter, each_text, with_texts
from curator_exec_stages._filters.measures import filled

_CITATION = re.compile(r"\[(?:\d*|edit|citation needed)\]")
_POLICY = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")
_WORD = re.compile(r"\w+|[^\w\s]")
_ABBREVIATIONS = "Co Dr Jr Mr Ms Mt St vs Gen Gov Inc Ltd Mrs Rep Rev Sen Corp Prof Reps Sens"
# A stop between two sentences of one line. Initials, as in "U.S.", and common titles end none.
_SENTENCE_BREAK = re.compile(
    r"[.?!](?<!\.\.)(?<!\b[^\W\d]\.)"
    + "".join(rf"(?<!\b{word}\.)" for word in _ABBREVIATIONS.split())
    + r"""["'”’)\]]*(?:\s+(?=["'“‘(\[]*\w)|(?=[A-Z][a-z ]))"""
)


@dataclasses.dataclass(kw_only=True, eq=False)
class C4Filter(TextFilter):
    """Removes the lines that are not prose from each text, then drops the pages that C4 rejects.

    Attributes:
        line_endings: The characters that a kept line may end in. None turns the rule off, as FineWeb does.
        bad_words: Words and phrases that drop a page, matched whole and in any case. No list is built in.
    """

    line_endings: str | None = ".?!\"'"
    min_words_per_line: int | None = 3
    max_word_length: int | None = 1000
    min_sentences: int | None = 5
    remove_citations: bool = True
    drop_curly_brackets: bool = True
    bad_words: Collection[str] = ()

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from options.counts(self, "min_words_per_line", "max_word_length", "min_sentences")
        yield from options.choice(self, "remove_citations", True, False)
        yield from options.choice(self, "drop_curly_brackets", True, False)
        yield from options.string_lists(self, "bad_words")
        if self.line_endings is not None and not (isinstance(self.line_endings, str) and self.line_endings):
            yield f'line_endings={self.line_endings!r}: use characters, as in ".?!", or None for any ending'

    def _judge(
        self, batch: DocumentBatch, texts: list[str | None], missing: str | None
    ) -> tuple[DocumentBatch, list[str | None]]:
        removed: Counter[str] = Counter()
        unjudged: tuple[str | None, str | None] = (missing, None)
        pages = each_text(functools.partial(self._page, removed), texts, batch, unjudged)
        for rule, lines in removed.items():
            count(f"lines_removed_{rule}", lines)
        cleaned = with_texts(batch, self.text_field, texts, [text for _, text in pages])
        return cleaned, [reason for reason, _ in pages]

    def _page(self, removed: Counter[str], text: str) -> tuple[str | None, str | None]:
        """The reason to drop the page, or else its kept lines. Adds the removed lines to `removed`."""
        kept = []
        for line in filled(text.splitlines()):
            if self.remove_citations and "[" in line:
                line = _CITATION.sub("", line).strip()
            if not (rule := self._shape_fault(line)):
                lower = line.lower()
                if "lorem ipsum" in lower:
                    return "lorem_ipsum", None
                if "javascript" in lower:
                    rule = "javascript"
                elif self.drop_curly_brackets and "{" in line:
                    return "curly_bracket", None
                elif any(map(lower.__contains__, _POLICY)):
                    rule = "policy"
            if rule:
                removed[rule] += 1
            else:
                kept.append(line)
        if not _has_sentences(kept, self.min_sentences or 0):
            return "too_few_sentences", None
        page = "\n".join(kept)
        return ("bad_words", None) if self.bad_words and self._has_bad_word(page) else (None, page)

    def _shape_fault(self, line: str) -> str | None:
        longest, fewest = self.max_word_length, self.min_words_per_line or 0
        if longest is not None and len(line) > longest and max(map(len, line.split())) > longest:
            return "long_word"
        if self.line_endings and (line[-1:] not in self.line_endings or line.endswith("...")):
            return "ending"
        return "few_words" if not line or len(line.split(None, fewest)) < fewest else None

    @functools.cached_property
    def _bad_phrases(self) -> dict[str, list[str]]:
        """The bad phrases by their first word, each with a space around every word."""
        phrases: dict[str, list[str]] = {}
        for phrase in self.bad_words:
            words = _WORD.findall(phrase.casefold())
            phrases.setdefault(words[0], []).append(f" {' '.join(words)} ")
        return phrases

    def _has_bad_word(self, page: str) -> bool:
        words = _WORD.findall(page.casefold())
        spaced = f" {' '.join(words)} "
        phrases = self._bad_phrases
        return any(phrase in spaced for first in phrases.keys() & words for phrase in phrases[first])


def _has_sentences(lines: list[str], least: int) -> bool:
    """Whether `lines` hold `least` sentences. Every line holds at least one."""
    return len(lines) >= least or sum(1 + len(_SENTENCE_BREAK.findall(line)) for line in lines) >= least
