"""Keeps keys and passwords out of messages, logs, reports and explanations.

Where curator-exec itself shows a value, it shows only one that `is_harmless`. Other text, such as an exception's
message, may quote anything, so the values that may be secret are remembered, and `hidden` takes them out of it.
"""

from __future__ import annotations

import enum
import functools
import os
import re
from collections.abc import Mapping

import attrs

from curator_exec._util.installation import OUR_PACKAGES
from curator_exec._util.urls import masked

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|authoriz|cookie|apikey|(?<![a-z])(keys?|token|pass|pwd|pin|salt|auth)(?![a-z])",
    re.IGNORECASE,
)
_HARMLESS_TEXT = re.compile(r"-?\d{1,4}([.,-]\d{1,4})*|true|false|yes|no|on|off|", re.IGNORECASE)
_HARMLESS_VARIABLE = re.compile(
    r"TZ|LANG|LC_[A-Z]+|TOKENIZERS_PARALLELISM|PYTORCH_CUDA_ALLOC_CONF|[A-Z_]*LOG_?LEVEL"
)
_ORDINARY_WORD = re.compile(r"[A-Za-z][a-z]{1,11}")
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=_-]{20,500}")
_URL = re.compile(r"://[^\s'\"<>]*[^\s'\"<>.,:;)]")
_URL_PASSWORD = re.compile(r"(?<=://)[^\s/?#:@]*:([^\s/?#]*)@")
_SHORTEST = 8  # A shorter value would be found inside ordinary words and numbers.
_LARGEST_SEARCHED = 100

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


def shown_variables(variables: Mapping[object, object]) -> dict[object, object]:
    """Environment variables, with *** for each value that is not known to be harmless."""
    return {
        name: value if is_harmless(str(name), value) or _HARMLESS_VARIABLE.fullmatch(str(name)) else "***"
        for name, value in variables.items()
    }


def remember_variable(name: str, value: str) -> None:
    """Treat a variable's value as a secret, unless it is one ordinary word."""
    if is_secret_name(name) or not (_ORDINARY_WORD.fullmatch(value) or _HARMLESS_VARIABLE.fullmatch(name)):
        _remember(value, f"${{{name}}}")
    _remember_in_url(value)


def remember_stage(stage: object) -> None:
    """Remember a stage's `env`, and the values in the stage or the process that have a secret's name or looks."""
    for name, value in os.environ.items():
        if is_secret_name(name):
            remember_variable(name, value)
    for name, value in (getattr(stage, "env", None) or {}).items():
        remember_variable(name, value)
    _search("", stage, depth=4)


def hidden(text: str, *, queries: bool = True) -> str:
    """`text` without the secrets that were remembered, and without the passwords and queries of its URLs.

    A query may hold a signature. With `queries=False` it stays, as is right for what a stage prints on purpose.
    """
    for value in sorted(filter(text.__contains__, list(_placeholders)), key=len, reverse=True):
        text = text.replace(value, _placeholders[value])
    if "://" not in text:
        return text
    text = _URL_PASSWORD.sub("", text)
    return _URL.sub(lambda url: masked(url[0]) if "?" in url[0] else url[0], text) if queries else text


def _remember(value: str, placeholder: str) -> None:
    if len(value) >= _SHORTEST and not os.path.exists(value):
        _placeholders.setdefault(value, placeholder)


def _remember_in_url(value: str) -> None:
    if password := _URL_PASSWORD.search(value):
        _remember(password[1], "***")
    if _URL.search(value) and not any(map(str.isspace, value)):
        for name, _, given in (pair.partition("=") for pair in value.partition("?")[2].split("&")):
            if is_secret_name(name) or name.lower().endswith(("sig", "signature")):
                _remember(given, "***")


def _search(name: str, value: object, depth: int) -> None:
    if isinstance(value, str):
        if is_secret_name(name) or _LOOKS_RANDOM.fullmatch(value):
            _remember(value.removeprefix("Bearer "), f"<{name}>")
        _remember_in_url(value)
    elif depth:
        for inner_name, inner in _members(name, value)[:_LARGEST_SEARCHED]:
            _search(inner_name, inner, depth - 1)


def _members(name: str, value: object) -> list[tuple[str, object]]:
    if isinstance(value, list | tuple):
        return [(name, item) for item in value[:_LARGEST_SEARCHED]]
    if isinstance(value, dict):
        return [(str(key), item) for key, item in value.items()] if len(value) <= _LARGEST_SEARCHED else []
    if isinstance(value, functools.partial):
        return [*value.keywords.items(), (name, value.args)]
    fields = attrs.fields_dict(kind) if attrs.has(kind := type(value)) else {}
    members = {**getattr(value, "__dict__", {}), **{field: getattr(value, field, None) for field in fields}}
    # The library takes secrets only in mappings and URLs. An argument of its own called `key` names a field.
    is_ours = kind.__module__.partition(".")[0] in OUR_PACKAGES
    return [
        (key, item)
        for key, item in members.items()
        if not key.startswith("__") and not (is_ours and isinstance(item, str) and "://" not in item)
    ]
