"""Rewrites a text so that the JSON in it, such as a tool's result in a chat, stays valid."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator

from curator_exec_stages._documents import jsontext

_START = re.compile(r'\{\s*"|\[\s*["{\[]')
_STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]++|\\.)*+"|-?\d[\d.eE+-]*')
# Each false start costs a pass over the text, so a text that is full of them is taken for prose.
_MOST_FALSE_STARTS = 100
_scan = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode


def rewrite(text: str, change: Callable[[str], str]) -> str:
    """`text` with `change` applied to its prose, and to each decoded string and number of the JSON in it."""
    if '"' not in text and not text.startswith("["):
        return change(text)

    def rewrite_token(token: re.Match[str]) -> str:
        is_string = token[0].startswith('"')
        old = _scan(token[0])[0]
        new = rewrite(old, change) if is_string else change(old)
        if new == old:
            return token[0]
        return json.dumps(new) if token[0].isascii() else jsontext.encode(new).decode()

    pieces, position = [], 0
    for start, end in _json_spans(text):
        pieces += [change(text[position:start]), _STRING_OR_NUMBER.sub(rewrite_token, text[start:end])]
        position = end
    return "".join([*pieces, change(text[position:])])


def _json_spans(text: str) -> Iterator[tuple[int, int]]:
    """Where the JSON is: the whole text, or objects and lists that hold strings."""
    if text.startswith(('"', "[")) and _end_of_value(text, 0) == len(text.rstrip()):
        yield 0, len(text)
        return
    if "{" not in text and "[" not in text:
        return
    position = false_starts = 0
    while false_starts < _MOST_FALSE_STARTS and (found := _START.search(text, position)):
        if end := _end_of_value(text, found.start()):
            yield found.start(), end
        else:
            false_starts += 1
        position = end or found.start() + 1


def _end_of_value(text: str, start: int) -> int | None:
    try:
        return _scan(text, start)[1]
    except (ValueError, RecursionError):
        return None
