"""The symbols that count as words when texts are compared, because they change what a text says.

"7 + 3" is not "7 - 3". But a hyphen, a bullet or a bracket in prose is punctuation, so those count only in a sum.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable

NEVER_BEFORE_A_WORD = "-*/("  # These do not count when two letters follow.
_ALWAYS = (
    "+<=>^±×÷\u2200-\u22ff"  # Mathematical operators.
    "$¢£¥\u20a0-\u20bf"  # Currencies.
    "\u2600-\u27bf\U0001f300-\U0001faff"  # Emoji.
)
_CANDIDATE = re.compile(rf"[-*/%(){_ALWAYS}]")
_MINUS = "\u2212"
_OPERAND = r"(?:\d|\(|[^\W\d]\b)"  # It starts with a digit, a bracket or a lone letter.
_AFTER_OPERAND = r"(?:(?<=[\d)].)|(?<=[\d)] .)|(?<=\b\w.)|(?<=\b\w .))"
# The pattern takes the symbol first and then looks around it, which lets the search skip all other characters.
_CONTEXTS = (
    rf"(?<=[{_ALWAYS}])",
    rf"(?<=[-*/]){_AFTER_OPERAND}(?= ?-?{_OPERAND})",
    r"(?<=\S [*/])(?= \S)",
    r"(?<=-)(?<!\w.)(?=\d)",  # The sign of a number.
    r"(?<=%)(?:(?<=\d.)|(?<= .))",
    rf"(?<=\()(?:(?<=[-+*/^×÷].)|(?<=[-+*/^×÷] .))(?=-?{_OPERAND})",
    r"(?<=\))(?= ?[+*/^×÷])",
)


def may_be_symbol(char: str) -> bool:
    """Whether `char` counts in some places."""
    return bool(_CANDIDATE.match(char))


def has_symbols(text: str) -> bool:
    """Whether `text` has a symbol that counts."""
    return bool(_pattern().search(text))


def find_symbols(text: str, candidates: Iterable[int]) -> list[int]:
    """For each of these positions in `text`: the code point of the symbol there, or 0 if it does not count."""
    found = map(_pattern().match, itertools.repeat(text), candidates)
    return [ord(symbol[0].replace(_MINUS, "-")) if symbol else 0 for symbol in found]


@functools.cache
def _pattern() -> re.Pattern[str]:
    return re.compile(rf"{_CANDIDATE.pattern}(?:{'|'.join(_CONTEXTS)})")
