"""A web page's bytes to its text."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import re

MAX_DEPTH = 2000

_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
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
    """The main text of an HTML page, or all of a plain one."""
    from resiliparse.extract.html2text import extract_plain_text

    text = _decoded(content, charset, is_html)
    return str(extract_plain_text(text, main_content=True)) if is_html else text


def _decoded(content: bytes, charset: str | None, is_html: bool) -> str:
    """A byte-order mark decides, then the server's word. Without either, valid UTF-8 is taken as that."""
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding, map_encoding_to_html5

    for mark, codec in _MARKS.items():
        if content.startswith(mark):
            return content.decode(codec, "replace")
    declared = map_encoding_to_html5(charset, fallback_utf8=False) if charset else None
    if declared is None and b"\x1b$" not in content:  # ISO-2022-JP is valid UTF-8 too.
        with contextlib.suppress(UnicodeDecodeError):
            return content.decode()
    encoding = declared or detect_encoding(content, from_html_meta=is_html) or "utf-8"
    try:
        return str(bytes_to_str(content, encoding))
    except LookupError:  # The web has encodings that Python lacks.
        return content.decode(errors="replace")
