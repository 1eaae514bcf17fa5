"""Repair of mis-decoded text, with ftfy."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from curator_exec.toolkit import checks
from curator_exec_stages._extras import require
from curator_exec_stages._filters.modifying import TextModifier

if TYPE_CHECKING:
    import ftfy

# Printable ASCII, and the typographic punctuation that needs a neighbour from outside this set to be a fault.
_SUSPECT = re.compile(r"[^\t\n -~–—‘’“”•]")
_FORMS = ("NFC", "NFKC", "NFD", "NFKD", None)
_FORM = checks.Rule(_FORMS.__contains__, " or ".join(map(repr, _FORMS)))
_LONGEST_PIECE = 10_000
_TO_LAST_WORD = re.compile(r".*[!-~] (?=\w)")  # A space after any other character may be part of mojibake.


@dataclasses.dataclass(kw_only=True, eq=False)
class UnicodeRepair(TextModifier):
    """Undoes mojibake, removes control characters, mends surrogates and ligatures, and unifies line ends.

    It uses ftfy, from the `text` extra. Full-width characters stay. A line of over 10,000 characters is repaired in
    pieces. The metric `rows_changed` counts the repaired texts. `text_field`, `on_non_text`, `optional_field` and
    `overwrite` are as for `DocumentFilter`.

    Attributes:
        normalization: The Unicode normal form of the result, or None to leave that alone.
        unescape_html: Turn `&amp;` and the like into characters, two levels deep, unless the text has a `<`.
        uncurl_quotes: Turn typographic quotes into straight ones.
    """

    normalization: Literal["NFC", "NFKC", "NFD", "NFKD"] | None = "NFC"
    unescape_html: bool = True
    uncurl_quotes: bool = False

    def preflight(self) -> None:
        require(self, "text", "ftfy")

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from checks.attribute_problems(
            self, normalization=_FORM, unescape_html=checks.FLAG, uncurl_quotes=checks.FLAG
        )

    def _modify(self, text: str) -> str:
        import ftfy

        if self.unescape_html and "&" in text and "<" not in text:
            # ftfy would repeat this until nothing changes, which takes quadratic time on "&amp;amp;amp;...".
            text = ftfy.fixes.unescape_html(ftfy.fixes.unescape_html(text))
        config = _config(self.normalization, self.uncurl_quotes)
        # ftfy works line by line, slowly, so it is shown only the lines that it could change.
        return "".join(
            ftfy.fix_text(piece, config) if self.uncurl_quotes or _SUSPECT.search(piece) else piece
            for piece in _pieces(text.replace("\r\n", "\n").replace("\r", "\n"))
        )


def _pieces(text: str) -> Iterator[str]:
    """The lines with their ends. A long one is cut, after a word if it can be.

    Unicode normalization takes quadratic time on a run of combining marks.
    """
    start = 0
    while start < len(text):
        limit = start + _LONGEST_PIECE
        end = text.find("\n", start, limit) + 1
        if not end:
            word = _TO_LAST_WORD.match(text, start, limit) if limit < len(text) else None
            end = word.end() if word else limit
        yield text[start:end]
        start = end


@functools.cache
def _config(
    normalization: Literal["NFC", "NFKC", "NFD", "NFKD"] | None, uncurl_quotes: bool
) -> ftfy.TextFixerConfig:
    import ftfy

    return ftfy.TextFixerConfig(
        normalization=normalization,
        unescape_html=False,
        uncurl_quotes=uncurl_quotes,
        fix_character_width=False,  # Full-width punctuation is correct in Chinese and Japanese.
        explain=False,
    )
