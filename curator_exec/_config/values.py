"""Values from a file or a flag, which remember where and how they were written."""

from __future__ import annotations

import math
import re
from typing import Any

import attrs

from curator_exec._model.errors import SpecError
from curator_exec._util.secrets import hidden

_WORDS: dict[str, object] = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL", "None"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
    **dict.fromkeys([".inf", ".Inf", ".INF"], math.inf),
}
_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]{0,99}|[1-9][0-9]{0,2}(_[0-9]{3}){1,30})")
_DECIMAL = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


@attrs.frozen
class Value:
    """A scalar, a list of values, or a dict from text to values.

    Attributes:
        place: Where it was written, as "FILE:LINE". A value in a mapping has the line of its key.
        text: How a scalar was spelt: "1.10" where `data` is 1.1.
        number_key: Whether its key in a mapping was an unquoted whole number.
    """

    data: Any
    place: str
    text: str = ""
    number_key: bool = False

    def plain(self) -> Any:
        """The same as ordinary Python objects."""
        if isinstance(self.data, dict):
            return {int(key) if value.number_key else key: value.plain() for key, value in self.data.items()}
        return [item.plain() for item in self.data] if isinstance(self.data, list) else self.data

    def place_of(self, *path: object) -> str:
        """The place of what is under the keys and positions in `path`."""
        value = self
        for step in path:
            value = value.data[step if isinstance(value.data, list) else str(step)]
        return value.place

    def refusal(self, problem: str) -> SpecError:
        """An error that names this value's place."""
        return SpecError(f"{self.place}: {hidden(problem)}")


def scalar(text: str, place: str) -> Value:
    """What unquoted `text` stands for. Unlike in YAML 1.1, 1e3 is a number, and no, 007 and dates are text."""
    if _WHOLE.fullmatch(text):
        return Value(int(text), place, text)
    if _DECIMAL.fullmatch(text):
        number = float(text)
        counts = "e" in text.lower() and number.is_integer() and abs(number) < 2**53
        return Value(int(number) if counts else number, place, text)
    return Value(_WORDS.get(text, text), place, text)
