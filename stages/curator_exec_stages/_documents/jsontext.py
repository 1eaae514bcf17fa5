"""Parses and writes JSON. msgspec does the work, and the standard library takes what msgspec cannot.

That is lone surrogates, NaN, the infinities and numbers beyond a float, all of which real files hold. What is
written is strict JSON, in which NaN and the infinities are null.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypedDict

import msgspec

Raw = msgspec.Raw
NULL = Raw(b"null")
REFUSALS = (TypeError, ValueError)  # Of a row that msgspec does not take, or a name that it cannot look for.
_decode = msgspec.json.Decoder().decode
_decode_parts = msgspec.json.Decoder(dict[str, Raw] | list[Raw]).decode
_BETWEEN_TOKENS = re.compile(r"[\s,:]*")
_TEXT_OR_CONSTANT = re.compile(rb'("(?:[^"\\]++|\\.)*+")|NaN|-?Infinity')


class ExactFloat(float):
    """A JSON number that is written again as it was read, since its float would be written with other digits."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        made = super().__new__(cls, text)
        made.text = text
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return ExactFloat, (self.text,)


def _exact_float(text: str) -> float:
    return value if repr(value := float(text)) == text else ExactFloat(text)


_decode_exactly = msgspec.json.Decoder(float_hook=_exact_float).decode


def _plain(value: Any) -> Any:
    if type(value) is ExactFloat:
        return Raw(value.text)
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


def decode(line: bytes) -> Any:
    """The value of one JSON text."""
    try:
        return _decode(line)
    except msgspec.DecodeError:
        return json.loads(line.decode())


def decode_exactly(line: bytes) -> Any:
    """As `decode`, but a float that would be written with other digits is an `ExactFloat`."""
    try:
        return _decode_exactly(line)
    except msgspec.DecodeError:
        return json.loads(line.decode(), parse_float=_exact_float)


def encode(value: Any) -> bytes:
    """`value` as compact UTF-8 JSON. Lone surrogates are escaped."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        pass
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False).encode("utf-8", "backslashreplace")
    if isinstance(value, Mapping):
        return join({str(key): Raw(encode(item)) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return _encode([Raw(encode(item)) for item in value])
    return encode(msgspec.to_builtins(value, enc_hook=_plain))


def strict(line: bytes) -> bytes:
    """The JSON `line` with null for each of Python's words `NaN` and `Infinity`."""
    if b"NaN" not in line and b"Infinity" not in line:
        return line
    return _TEXT_OR_CONSTANT.sub(lambda found: found[1] or b"null", line)


def stretches(text: bytes, size: int) -> Iterator[memoryview]:
    """The lines of `text`, about `size` bytes at a time."""
    start = 0
    while start < len(text):
        end = text.find(b"\n", start + size) + 1 or len(text)
        yield memoryview(text)[start:end]
        start = end


def decode_field(text: bytes, field: str) -> list[Any]:
    """One field of each line's JSON object, without building the others."""
    with contextlib.suppress(*REFUSALS):
        return _field_picker(field, Any)(text)
    return [row.get(field) for row in decode_fields(text, (field,))]


def raw_field(text: memoryview, field: str) -> list[Raw]:
    """As `decode_field`, but each value stays JSON text. It may raise one of `REFUSALS`."""
    return _field_picker(field, Raw)(text)


@functools.lru_cache(maxsize=256)
def _field_picker(field: str, kind: Any) -> Callable[[bytes | memoryview], list[Any]]:
    """A struct is quicker to make than a dictionary."""
    value = ("value", kind, NULL if kind is Raw else None)
    decoder = msgspec.json.Decoder(msgspec.defstruct("shape", [value], rename={"value": field}, gc=False))
    return lambda text: list(map(operator.attrgetter("value"), decoder.decode_lines(text)))


def decode_fields(text: bytes, fields: tuple[str, ...]) -> list[dict[str, Any]]:
    """Each line's JSON object as a dictionary with those of `fields` that it has, and perhaps others."""
    picker = _picker(fields)
    with contextlib.suppress(msgspec.DecodeError):
        return picker.decode_lines(text)
    rows = []
    for line in io.BytesIO(text):
        try:
            rows.append(picker.decode(line))
        except msgspec.DecodeError:
            rows.append(json.loads(line.decode()))
    return rows


@functools.lru_cache(maxsize=256)
def _picker(fields: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    if not all(isinstance(field, str) and field.isprintable() for field in fields):
        return msgspec.json.Decoder()
    shape = TypedDict("shape", dict.fromkeys(fields, Any), total=False)  # type: ignore[misc]
    return msgspec.json.Decoder(shape)


def split(text: bytes) -> dict[Any, Raw]:
    """An object's values by key, or a list's by position, each still in its own bytes."""
    try:
        parts = _decode_parts(text)
        return parts if isinstance(parts, dict) else dict(enumerate(parts))
    except msgspec.DecodeError:
        pass
    source, scan = text.decode(), json.JSONDecoder().raw_decode
    members: dict[Any, Raw] = {}
    at = _next_token(source, 1)
    while source[at] not in "}]":
        key, at = scan(source, at) if source[0] == "{" else (len(members), at)
        start = _next_token(source, at)
        _, at = scan(source, start)
        members[key] = Raw(source[start:at].encode())
        at = _next_token(source, at)
    return members


def _next_token(text: str, at: int) -> int:
    gap = _BETWEEN_TOKENS.match(text, at)
    return gap.end() if gap else at


def join(members: Mapping[Any, Raw], *, as_list: bool = False) -> bytes:
    """The reverse of `split`."""
    try:
        return _encode(list(members.values()) if as_list else members)
    except UnicodeEncodeError:
        return b"{%b}" % b",".join([b"%b:%b" % (encode(key), value) for key, value in members.items()])


def with_members(line: bytes, changes: Iterable[tuple[str, Any]]) -> bytes:
    """The object `line` with some fields set. The other values keep their bytes."""
    return join(split(line) | {key: Raw(encode(value)) for key, value in changes})
