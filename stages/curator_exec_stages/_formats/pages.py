"""Extracts the main text of a web page."""

from __future__ import annotations

import itertools
import re

MAX_DEPTH = 2000

# The elements that stay open until their end tag. For each of these the parser looks through all open ones.
_CONTAINER = re.compile(
    rb"<(/?)(?:div|section|article|main|aside|nav|header|footer|blockquote|[uod]l|center|figure|details)\b",
    re.IGNORECASE,
)


def too_deep(html: bytes) -> bool:
    """Whether elements nest so deep that extraction, which is quadratic in the depth, would take minutes."""
    steps = (-1 if closes else 1 for closes in _CONTAINER.findall(html))
    depths = itertools.accumulate(steps, lambda depth, step: max(depth + step, 0))
    return any(depth > MAX_DEPTH for depth in depths)


def page_text(content: bytes, charset: str | None, is_html: bool) -> str:
    """The main text of an HTML page, or all of a plain one. It is decoded as a browser would."""
    from resiliparse.extract.html2text import extract_plain_text
    from w3lib.encoding import html_to_unicode

    _, text = html_to_unicode(charset and f"text/html; charset={charset}", content)
    return str(extract_plain_text(text, main_content=True)) if is_html else text
