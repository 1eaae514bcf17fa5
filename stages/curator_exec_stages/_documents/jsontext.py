"""JSON to values and back. msgspec does the work; the standard library takes what msgspec cannot.

That is lone surrogates, NaN, the infinities and numbers beyond a float, all of which real files hold.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

_decode = msgspec.json.Decoder().decode
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_BETWEEN_TOKENS = re.compile(r"[\s,:]*")


def _plain(value: Any) -> Any:
    if getattr(getattr(value, "dtype", None), "kind", None) == "M":  # In nanoseconds, tolist gives integers.
        return value.astype(str).tolist()
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars.
        return value.tolist()
    if hasattr(value, "isoformat"):  # pandas's times, which Arrow gives for nanoseconds.
        return value.isoformat() if value == value else None  # NaT is not equal to itself.
    if isinstance(value, Mapping):
        return dict(value)
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form")


_encode = msgspec.json.Encoder(enc_hook=_plain).encode
_encode_slowly = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), default=lambda v: msgspec.to_builtins(v, enc_hook=_plain)
).encode


def decode(line: bytes) -> Any:
    """The value of one JSON text."""
    try:
        return _decode(line)
    except msgspec.DecodeError:
        return json.loads(line.decode())


def encode(value: Any) -> bytes:
    """`value` as compact UTF-8 JSON. Lone surrogates are escaped, and NaN is spelt as Python does."""
    try:
        text = _encode(value)
        if value is None or type(value) is str or b"null" not in text:  # msgspec turns NaN into null.
            return text
    except UnicodeEncodeError:
        pass
    return _encode_slowly(value).encode("utf-8", "backslashreplace")


def decode_field(lines: Sequence[bytes], field: str) -> list[Any]:
    """One field of each JSON object, without building the others."""
    try:
        shape = msgspec.defstruct("Row", [("value", Any, None)], rename={"value": field}, gc=False)
    except ValueError:  # The name needs escapes.
        return [decode(line).get(field) for line in lines]
    pick: Any = msgspec.json.Decoder(shape).decode
    with contextlib.suppress(msgspec.DecodeError):
        return [row.value for row in map(pick, lines)]
    values = []
    for line in lines:
        try:
            values.append(pick(line).value)
        except msgspec.DecodeError:
            values.append(json.loads(line.decode()).get(field))
    return values


def _members(line: bytes) -> dict[str, Any]:
    """An object's values by key, each still in its own bytes."""
    try:
        return _decode_members(line)
    except msgspec.DecodeError:
        pass
    text, scan, members = line.decode(), json.JSONDecoder().raw_decode, {}
    at = _next_token(text, 1)
    while text[at] != "}":
        key, at = scan(text, at)
        start = _next_token(text, at)
        _, at = scan(text, start)
        members[key] = msgspec.Raw(text[start:at].encode())
        at = _next_token(text, at)
    return members


def _next_token(text: str, at: int) -> int:
    gap = _BETWEEN_TOKENS.match(text, at)
    return gap.end() if gap else at


def with_members(line: bytes, changes: Iterable[tuple[str, Any]]) -> bytes:
    """The object `line` with some fields set. The other values keep their bytes."""
    members = _members(line)
    for key, value in changes:
        members[key] = msgspec.Raw(encode(value))
    try:
        return _encode(members)
    except UnicodeEncodeError:
        return b"{%b}" % b",".join([b"%b:%b" % (encode(key), value) for key, value in members.items()])
