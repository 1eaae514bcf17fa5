"""Keeps keys and passwords out of messages, logs, reports and explanations."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Mapping

from curator_exec._util.urls import masked

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|authoriz|cookie|apikey|(?<![a-z])(keys?|token|pass|pwd|pin|salt|auth)(?![a-z])",
    re.IGNORECASE,
)
_HARMLESS_TEXT = re.compile(r"-?\d{1,4}([.,-]\d{1,4})*|true|false|yes|no|on|off|", re.IGNORECASE)
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.:~-]{20,}")
_URL = re.compile(r"\b[a-z][a-z0-9+.-]{0,30}://[^\s'\"<>]*[^\s'\"<>.,:;)]", re.IGNORECASE)
_SHORTEST = 8  # A shorter value would be found inside ordinary words and numbers.

_placeholders: dict[str, str] = {}


def is_secret_name(name: str) -> bool:
    """Whether a variable or an argument of this name is likely to hold a secret."""
    return bool(_SECRET_NAME.search(name))


def is_harmless(name: str, value: object) -> bool:
    """Whether a value is known to be no secret: a switch, or a number under a name that does not suggest one."""
    if value is None or isinstance(value, bool | enum.Enum):
        return True
    is_plain = isinstance(value, int | float) or (isinstance(value, str) and _HARMLESS_TEXT.fullmatch(value))
    return bool(is_plain) and not is_secret_name(name)


def remember(value: str, placeholder: str) -> None:
    """From now on, `hidden` puts `placeholder` wherever it finds `value`, which may be a secret."""
    if len(value) >= _SHORTEST:
        _placeholders.setdefault(value, placeholder)


def remember_arguments(values: Mapping[object, object], depth: int = 3) -> None:
    """Remember the strings in `values`, and in the mappings in it, that have the name or the looks of a secret."""
    for name, value in values.items():
        if isinstance(value, Mapping) and depth and len(value) <= 100:
            remember_arguments(value, depth - 1)
        elif isinstance(value, str) and not str(name).startswith("__"):
            is_random = _LOOKS_RANDOM.fullmatch(value) and "/" not in value and not os.path.exists(value)
            if is_random or is_secret_name(str(name)):
                remember(value.removeprefix("Bearer "), f"<{name}>")


def hidden(text: str) -> str:
    """`text` without the values that were remembered, and without the passwords and queries of its URLs."""
    for value in sorted(_placeholders, key=len, reverse=True):
        text = text.replace(value, _placeholders[value])
    return _URL.sub(lambda url: masked(url[0]), text) if "://" in text else text
