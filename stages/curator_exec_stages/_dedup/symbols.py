"""The symbols that count as words when texts are compared, because they change what a text says.

"7 + 3" is not "7 - 3". But a hyphen, a bullet or a bracket in prose is punctuation, so those count only in a sum.
"""

from __future__ import annotations

import functools
import re

_ALWAYS = (
    "+<=>^±×÷\u2200-\u22ff"  # Mathematical operators.
    "$¢£¥\u20a0-\u20bf"  # Currencies.
    "\u2600-\u27bf\U0001f300-\U0001faff"  # Emoji.
)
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


def has_symbols(text: str) -> bool:
    """Whether `spelled_out` would change `text`."""
    return bool(_pattern().search(text))


def spelled_out(text: str) -> str:
    """`text` with a word of its own in the place of each symbol that counts."""
    return _pattern().sub(_word, text)


@functools.cache
def _pattern() -> re.Pattern[str]:
    return re.compile(rf"[-*/%(){_ALWAYS}](?:{'|'.join(_CONTEXTS)})")


def _word(symbol: re.Match[str]) -> str:
    return f" _{ord(symbol[0].replace(_MINUS, '-')):x}_ "
