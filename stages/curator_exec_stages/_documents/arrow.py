"""Python values to Arrow without retyping any, and Arrow to values that JSON can hold."""

from __future__ import annotations

import datetime
import decimal
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

_KINDS: tuple[tuple[Any, str], ...] = (
    (bool, "a boolean"),
    (str, "text"),
    ((bytes, bytearray, memoryview), "bytes"),
    (decimal.Decimal, "a decimal"),
    (numbers.Real, "a number"),
    (dict, "an object"),
    ((list, tuple), "a list"),
    (datetime.datetime, "a timestamp"),
)
# Parquet readers refuse a schema of more than 100 levels, and each list takes two.
MAX_DEPTH = 48
_REFUSALS = (pa.ArrowException, OverflowError, TypeError, ValueError)
CAST_HINT = (
    'ParquetWriter(types={{{!r}: "json"}}) stores any value, as JSON text; "string" leaves text as it is'
)


class _Unfit(ValueError):
    pass


def _kind(cls: type) -> str:
    if cls.__module__ == "numpy":
        cls = {"bool": bool, "bool_": bool, "ndarray": list}.get(cls.__name__, cls)
    return next((word for base, word in _KINDS if issubclass(cls, base)), f"a {cls.__name__}")


def _check_one_kind(values: Sequence[Any], path: str, depth: int = 0) -> None:
    """Arrow would turn True beside 1.5 into 1.0, and text beside bytes into bytes."""
    kinds = {_kind(cls) for cls in set(map(type, values)) if cls is not type(None)}
    if len(kinds) > 1:
        raise _Unfit(f"{path!r} is {' in one place and '.join(sorted(kinds)[:2])} in another")
    if depth == MAX_DEPTH and kinds & {"a list", "an object"}:
        raise _Unfit(f"it nests more than {MAX_DEPTH} deep")
    if kinds == {"a list"}:
        _check_one_kind(
            [item for v in values if isinstance(v, list | tuple) for item in v], f"{path}[]", depth + 1
        )
    elif kinds == {"an object"}:
        members: dict[str, list[Any]] = {}
        for value in values:
            for key, member in (value or {}).items():
                members.setdefault(key, []).append(member)
        for key, column in members.items():
            _check_one_kind(column, f"{path}.{key}", depth + 1)


def _array(values: Sequence[Any], field: str) -> Any:
    _check_one_kind(values, field)
    try:
        return pa.array(values)
    except OverflowError:
        if not all(value is None or type(value) is int for value in values):
            raise
        return pa.array(values, pa.uint64())  # Hashes, often.


def to_array(values: Sequence[Any], field: str, locate: Callable[[int], str]) -> Any:
    """`values` as one Arrow array, or a ValueError that names the first row which does not fit."""
    try:
        return _array(values, field)
    except _REFUSALS as whole:
        error: Exception = whole
    good, bad = 0, len(values)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            _array(values[:middle], field)
            good = middle
        except _REFUSALS as part:
            bad, error = middle, part
    cause = "it holds a lone surrogate, which UTF-8 cannot" if isinstance(error, UnicodeError) else error
    raise ValueError(
        f"{locate(good)}: field {field!r} does not fit one Arrow type: {cause}. {CAST_HINT.format(field)}"
    )


def map_type(kind: Any, change: Callable[[Any], Any]) -> Any:
    """`kind` with `change` applied to every type inside it, innermost first."""

    def inner(field: Any) -> Any:
        return field.with_type(map_type(field.type, change))

    if pa.types.is_struct(kind):
        kind = pa.struct([inner(field) for field in kind])
    elif pa.types.is_map(kind):
        kind = pa.map_(inner(kind.key_field), inner(kind.item_field))
    elif pa.types.is_list(kind):
        kind = pa.list_(inner(kind.value_field))
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(inner(kind.value_field))
    elif pa.types.is_fixed_size_list(kind):
        kind = pa.list_(inner(kind.value_field), kind.list_size)
    return change(kind)


def _retyped(table: Any, change: Callable[[Any], Any]) -> Any:
    schema = pa.schema([field.with_type(map_type(field.type, change)) for field in table.schema])
    return table if schema == table.schema else table.cast(schema)


def take_rows(table: Any, indices: Sequence[int]) -> Any:
    """`table.take`, also for the view types that Polars writes and Arrow cannot take from."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    positions = pa.array(indices, pa.int64())
    try:
        return table.take(positions)
    except pa.ArrowNotImplementedError:
        return _retyped(table, lambda kind: plain.get(kind, kind)).take(positions).cast(table.schema)


def _time_as_text(kind: Any) -> Any:
    timed = pa.types.is_timestamp(kind) or pa.types.is_time(kind) or pa.types.is_date(kind)
    return pa.string() if timed else kind


def to_values(column: Any) -> list[Any]:
    """A column as Python values. If it has a year that `datetime` cannot hold, its times come as text."""
    try:
        return list(column.to_pylist())
    except (OverflowError, ValueError):
        return list(column.cast(map_type(column.type, _time_as_text)).to_pylist())


def json_ready(table: Any) -> list[dict[str, Any]]:
    """The rows, with times as text: Python's own types would lose nanoseconds and distant years."""
    return list(_retyped(table, _time_as_text).to_pylist())
