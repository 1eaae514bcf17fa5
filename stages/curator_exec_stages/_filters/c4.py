"""The line and page rules of C4 (Raffel et al., 2020)."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator

from curator_exec import count
from curator_exec.toolkit import checks
from curator_exec_stages._base.filtering import DocumentFilter, Reason
from curator_exec_stages._base.text_stage import each_text
from curator_exec_stages._base.words import (
    beyond_latin,
    count_sentences,
    ends_other_sentence,
    has_unspaced,
    marks,
    separate_words,
    split_words,
)
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._documents.paths import parse_path
from curator_exec_stages._filters.measures import COUNT, below, filled
from curator_exec_stages._filters.modifying import rewritten, with_texts

_CITATION = re.compile(r"\[(?:\d*|edit|citation needed)\]")
_POLICY = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")
# German closes a quotation with the mark that opens one in English.
_WITH_CURLY_QUOTES = str.maketrans({'"': '"”“＂', "'": "'’‘"})
_ENDS_IN_GUILLEMET = re.compile(
    r"[.?!]\s?[»«]\Z"
)  # Without a stop, it is a link's arrow, as in "Read more »".
_ENDINGS = checks.optional(checks.Rule(lambda v: isinstance(v, str) and v, 'characters, as in ".?!"'))


@dataclasses.dataclass(kw_only=True, eq=False)
class C4Filter(DocumentFilter):
    """Removes the lines that are not prose from each text, and then drops the pages that C4 (Raffel et al., 2020) rejects.

    Besides the lines that break the limits below, it removes those that mention JavaScript, cookies, terms of use or a
    privacy policy. The metrics `lines_removed_RULE` count each kind. A page is dropped for `lorem_ipsum`, a
    `curly_bracket`, `too_few_sentences` or `bad_words`.

    The defaults are datatrove's. For those of TensorFlow Datasets, pass `min_words_per_line=5, min_sentences=3`. It
    also takes the arguments of `DocumentFilter`.

    It observes "sentences". For a page with enough lines to pass, that is an estimate from its full stops.

    Attributes:
        line_endings: The characters that a kept line may end in, though never in "...". A "." stands for the stops of
            other scripts too, and a straight quote for the typographic ones. None turns the rule off, as FineWeb does.
        min_words_per_line: A line with fewer words is removed.
        max_word_length: A line with a longer word is removed.
        min_sentences: A page with fewer sentences left is dropped.
        remove_citations: Whether to strip markers such as `[3]` and `[edit]`.
        drop_curly_brackets: Whether a `{` in a line of prose drops the page.
        bad_words: Words and phrases that drop a page, matched whole and in any case. No list is built in.
    """

    line_endings: str | None = ".?!\"'"
    min_words_per_line: int | None = 3
    max_word_length: int | None = 1000
    min_sentences: int | None = 5
    remove_citations: bool = True
    drop_curly_brackets: bool = True
    bad_words: Collection[str] = ()
    _results_version = 2

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from checks.attribute_problems(
            self,
            line_endings=_ENDINGS,
            min_words_per_line=COUNT,
            max_word_length=COUNT,
            min_sentences=COUNT,
            remove_citations=checks.FLAG,
            drop_curly_brackets=checks.FLAG,
            bad_words=checks.TEXTS,
        )

    def _judge(
        self, batch: DocumentBatch, texts: list[str | None], missing: str | None
    ) -> tuple[DocumentBatch, list[str | None]]:
        removed: Counter[str] = Counter()
        unjudged: tuple[str | None, str | None] = (missing, None)
        pages = each_text(functools.partial(self._page, removed), texts, batch, unjudged)
        for rule, lines in removed.items():
            count(f"lines_removed_{rule}", lines)
        reasons, kept = [reason for reason, _ in pages], [text for _, text in pages]
        if not parse_path(self.text_field).has_wildcard:
            return with_texts(batch, self.text_field, texts, kept), reasons
        return rewritten(
            batch, self.text_field, kept, lambda part: "\n".join(self._lines(Counter(), part)[1])
        ), reasons

    def _page(self, removed: Counter[str], text: str) -> tuple[str | None, str | None]:
        """The reason to drop the page, or else its kept lines. Adds the removed lines to `removed`."""
        reason, lines = self._lines(removed, text)
        if not reason:
            if len(lines) < (self.min_sentences or 0):
                sentences = sum(map(count_sentences, lines))
            else:  # Every line holds a sentence, so the rule is settled, and the distribution takes an estimate.
                sentences = len(lines) + sum([line.count(". ") for line in lines])
            reason = below("too_few_sentences", sentences, 1, "min_sentences", self.min_sentences)
        if reason:
            return reason, None
        page = "\n".join(lines)
        if self.bad_words and (word := self._bad_word(page)):
            return Reason("bad_words", f"holds {word!r}"), None
        return None, page

    def _lines(self, removed: Counter[str], text: str) -> tuple[str | None, list[str]]:
        """The reason to drop the page that a line gives, if any, and the lines kept."""
        kept = []
        for line in filled(text.splitlines()):
            if self.remove_citations and "[" in line:
                line = _CITATION.sub("", line).strip()
            if not (rule := self._shape_fault(line)):
                lower = line.lower()
                if "lorem ipsum" in lower:
                    return Reason("lorem_ipsum", f"in the line {line[:80]!r}"), []
                if "javascript" in lower:
                    rule = "javascript"
                elif self.drop_curly_brackets and "{" in line:
                    return Reason("curly_bracket", f"in the line {line[:80]!r}"), []
                elif any(map(lower.__contains__, _POLICY)):
                    rule = "policy"
            if rule:
                removed[rule] += 1
            else:
                kept.append(line)
        return None, kept

    def _shape_fault(self, line: str) -> str | None:
        longest, fewest, endings = self.max_word_length, self.min_words_per_line or 0, self.line_endings
        if (
            longest is not None
            and len(line) > longest
            and max(map(len, line.split())) > longest
            and max(map(len, split_words(line)), default=0) > longest
        ):
            return "long_word"
        if (
            endings
            and (line[-1:] not in self._endings or line.endswith("..."))
            and not ('"' in endings and _ENDS_IN_GUILLEMET.search(line[-4:]))
            and not ("." in endings and ends_other_sentence(line))
        ):
            return "ending"
        few = len(line.split(None, fewest)) < fewest and len(split_words(line)) < fewest
        return "few_words" if few or not line else None

    @functools.cached_property
    def _endings(self) -> str:
        return (self.line_endings or "").translate(_WITH_CURLY_QUOTES)

    @functools.cached_property
    def _bad_phrases(self) -> tuple[dict[str, list[str]], list[str]]:
        """The bad phrases by their first word, with a space around every word; then those that have no spaces."""
        phrases: dict[str, list[str]] = {}
        for phrase in itertools.filterfalse(has_unspaced, self.bad_words):
            words = _words(phrase.casefold())
            phrases.setdefault(words[0], []).append(f" {' '.join(words)} ")
        return phrases, [phrase.casefold() for phrase in filter(has_unspaced, self.bad_words)]

    def _bad_word(self, page: str) -> str | None:
        page, (phrases, unspaced) = page.casefold(), self._bad_phrases
        words = _words(page)
        spaced = f" {' '.join(words)} "
        found = [
            phrase.strip()
            for first in phrases.keys() & words
            for phrase in phrases[first]
            if phrase in spaced
        ]
        if unspaced and has_unspaced(page):
            found += filter(page.__contains__, unspaced)
        return min(found, default=None)


def _words(text: str) -> list[str]:
    """Words and single punctuation marks."""
    if beyond_latin(text):
        return re.findall(rf"\w[\w{marks()}]*|[^\w\s]", separate_words(text))
    return re.findall(r"\w+|[^\w\s]", text)
