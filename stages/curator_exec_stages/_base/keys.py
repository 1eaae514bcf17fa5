"""A row's key, for exact dedup, limits and splits: a digest of one or several fields, of any JSON type."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from curator_exec.toolkit import checks
from curator_exec_stages._documents import jsontext
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._documents.paths import is_list

FIELDS = checks.Rule(
    lambda v: checks.TEXT.test(v) or (isinstance(v, list | tuple) and v and checks.TEXTS.test(v)),
    "the name or path of a field, or a list of them",
)

_encode = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


def field_list(fields: str | Sequence[str]) -> tuple[str, ...]:
    """An argument that passed `FIELDS`, as a tuple."""
    return (fields,) if isinstance(fields, str) else tuple(fields)


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def key_digests(
    batch: DocumentBatch,
    fields: str | Sequence[str],
    *,
    blank: tuple[Any, ...] = (),
    spell: Callable[[str], bytes] = _utf8,
) -> list[bytes | None]:
    """The SHA-256 of each row's key; None where each field has one of the `blank` values.

    Values are equal as JSON: the order of an object's members and the spelling of a number do not matter, and
    an absent field is null. Splits are made from these digests, so they must never change. `spell` gives the
    bytes that are hashed for a key that is one text.
    """
    columns = list(map(batch.column, field_list(fields)))
    if len(columns) == 1 and set(map(type, columns[0])) == {str}:
        return [None if text in blank else hashlib.sha256(spell(text)).digest() for text in columns[0]]
    digests: list[bytes | None] = []
    try:
        for values in zip(*columns, strict=True):
            if all(isinstance(value, str | None) and value in blank for value in values):
                digests.append(None)
            elif len(values) == 1 and isinstance(values[0], str):
                digests.append(hashlib.sha256(spell(values[0])).digest())
            else:  # No text starts with this byte.
                digests.append(hashlib.sha256(b"\xff" + _encode(_canonical(values)).encode()).digest())
    except TypeError as error:
        raise TypeError(f"{batch.locate(len(digests))}: {error}") from None
    return digests


def _canonical(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, Mapping):
        return {str(name): _canonical(member) for name, member in value.items()}
    if is_list(value):
        return [_canonical(item) for item in value]
    if getattr(getattr(value, "dtype", None), "kind", None) == "f":  # JSON would turn NumPy's NaN into null.
        return _canonical(float(value))
    return _canonical(jsontext.decode(jsontext.encode(value)))  # Times, bytes, decimals and NumPy's scalars.
