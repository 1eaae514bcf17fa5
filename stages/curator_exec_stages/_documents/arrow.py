"""Converts between Python values and Arrow, without changing any value's type."""

from __future__ import annotations

import datetime
import decimal
import itertools
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from curator_exec_stages._documents import jsontext
from curator_exec_stages._documents.arrays import from_numpy
from curator_exec_stages._documents.features import features_of, with_features

_SURROGATE = re.compile("[\ud800-\udfff]")
_KINDS: tuple[tuple[Any, str], ...] = (
    (bool, "a boolean"),
    (str, "text"),
    ((bytes, bytearray, memoryview), "bytes"),
    (decimal.Decimal, "a decimal"),
    (numbers.Real, "a number"),
    (dict, "an object"),
    ((list, tuple), "a list"),
    (datetime.datetime, "a timestamp"),
    (datetime.timedelta, "a duration"),
)
# Parquet readers refuse a schema of more than 100 levels, and each list takes two.
MAX_DEPTH = 48
# Arrow gives every key a slot in every row. So many empty slots take about 80 MB.
MOST_EMPTY_SLOTS = 10_000_000
_EMPTY_SLOTS_PER_VALUE = 20
REFUSALS = (pa.ArrowException, OverflowError, TypeError, ValueError)
CAST_HINT = (
    'ParquetWriter(types={{{!r}: "json"}}) stores any value, as JSON text; "string" leaves text as it is'
)


class _Unfit(ValueError):
    pass


class _TooWide(ValueError):
    pass


def check_width(objects: Sequence[Any], what: str, size: int | None = None) -> None:
    """Refuse objects whose keys differ so much that a column for each, of `size` slots, would exhaust memory."""
    present = list(filter(None, objects))
    keys, values = len(set().union(*present)), sum(map(len, present))
    if keys * (size or len(objects)) - values > max(MOST_EMPTY_SLOTS, _EMPTY_SLOTS_PER_VALUE * values):
        raise _TooWide(
            f"{what} has {keys:,} different keys in {len(present):,} objects, and Arrow needs a column for each"
        )


def width(kind: Any) -> int:
    """How many Parquet columns a value of this type takes."""
    return sum(width(kind.field(at).type) for at in range(kind.num_fields)) or 1


def _kind(cls: type) -> str:
    if cls.__module__ == "numpy":
        cls = {"bool": bool, "bool_": bool, "ndarray": list}.get(cls.__name__, cls)
    return next((word for base, word in _KINDS if issubclass(cls, base)), f"a {cls.__name__}")


def _check_one_kind(values: Sequence[Any], path: str, depth: int = 0, size: int | None = None) -> bool:
    """Arrow would turn True beside 1.5 into 1.0, and text beside bytes into bytes.

    Returns whether there are pandas times with nanoseconds, which Arrow would cut off.
    """
    kinds = {_kind(cls) for cls in set(map(type, values)) if cls is not type(None)}
    if len(kinds) > 1:
        raise _Unfit(f"{path!r} is {' in one place and '.join(sorted(kinds)[:2])} in another")
    if depth == MAX_DEPTH and kinds & {"a list", "an object"}:
        raise _Unfit(f"it nests more than {MAX_DEPTH} deep")
    if kinds == {"a list"}:
        return _check_one_kind(
            [item for v in values if isinstance(v, list | tuple) for item in v], f"{path}[]", depth + 1
        )
    if kinds == {"an object"}:
        check_width(values, repr(path), size)
        members: dict[str, list[Any]] = {}
        for value in values:
            for key, member in (value or {}).items():
                members.setdefault(key, []).append(member)
        inner = [
            _check_one_kind(column, f"{path}.{key}", depth + 1, size or len(values))
            for key, column in members.items()
        ]
        return any(inner)
    timed = bool(kinds & {"a timestamp", "a duration"})
    return timed and any(getattr(v, "nanosecond", 0) or getattr(v, "nanoseconds", 0) for v in values)


def _in_nanoseconds(kind: Any) -> Any:
    if pa.types.is_timestamp(kind):
        return pa.timestamp("ns", kind.tz)
    return pa.duration("ns") if pa.types.is_duration(kind) else kind


def inferred_array(values: Sequence[Any], field: str) -> Any:
    """`values` as an array of the type that they suggest. Raises one of `REFUSALS` if there is none."""
    if _check_one_kind(values, field):
        return pa.array(values, map_type(pa.array(values).type, _in_nanoseconds))
    try:
        return pa.array(values)
    except OverflowError:
        if not all(value is None or type(value) is int for value in values):
            raise
        return pa.array(values, pa.uint64())  # Hashes, often.


def to_array(values: Sequence[Any], field: str, locate: Callable[[int], str]) -> Any:
    """`values` as one Arrow array, or a ValueError that names the first row which does not fit."""
    try:
        return inferred_array(values, field)
    except _TooWide as wide:
        raise ValueError(f"from {locate(0)}: field {wide}. {CAST_HINT.format(field)}") from None
    except REFUSALS as whole:
        error: Exception = whole
    good, bad = 0, len(values)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            inferred_array(values[:middle], field)
            good = middle
        except REFUSALS as part:
            bad, error = middle, part
    cause = "it holds a lone surrogate, which UTF-8 cannot" if isinstance(error, UnicodeError) else error
    raise ValueError(
        f"{locate(good)}: field {field!r} does not fit one Arrow type: {cause}. {CAST_HINT.format(field)}"
    )


def table_of(rows: Sequence[Mapping[Any, Any]], locate: Callable[[int], str]) -> Any:
    """`rows` as a table, or a ValueError that names the first row which does not fit."""
    fields = column_names(rows, locate)
    return pa.table({field: to_array([row.get(field) for row in rows], field, locate) for field in fields})


def column_names(rows: Sequence[Mapping[Any, Any]], locate: Callable[[int], str]) -> list[str]:
    """The fields of `rows`, or a ValueError if they cannot be the columns of a table."""
    fields = dict.fromkeys(itertools.chain.from_iterable(rows))
    for field in fields:
        if not isinstance(field, str) or _SURROGATE.search(field):
            where = locate(next(at for at, row in enumerate(rows) if field in row))
            raise ValueError(f"{where}: {field!r} cannot name an Arrow column: use valid text")
    try:
        check_width(rows, "the batch")
    except _TooWide as wide:
        raise ValueError(
            f"from {locate(0)}: {wide}. Keep the fields that you need with select, or use JSONL"
        ) from None
    return list(fields)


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
    positions = from_numpy(np.asarray(indices, np.int64))
    try:
        return table.take(positions)
    except pa.ArrowNotImplementedError:
        return _retyped(table, lambda kind: plain.get(kind, kind)).take(positions).cast(table.schema)


def take_items(array: Any, indices: Sequence[int]) -> Any:
    """`take_rows` for one column, which may have chunks. The result has none."""
    return unchunked(take_rows(pa.table([array], ["items"]), indices)["items"])


def unchunked(array: Any) -> Any:
    """`array` as one `pyarrow.Array`."""
    if not isinstance(array, pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def interleaved(tables: Sequence[Any], order: Sequence[tuple[int, int]]) -> Any:
    """One table of rows from several, each given by table and position. None if a column's types differ."""
    starts = [0, *itertools.accumulate(map(len, tables))]
    try:
        whole = pa.concat_tables(tables, promote_options="default")
    except REFUSALS:
        return None
    described = list(map(features_of, tables))
    features = {name: feature for some in described for name, feature in some.items()}
    agreed = {name: f for name, f in features.items() if all(some.get(name, f) == f for some in described)}
    return take_rows(with_features(whole, agreed), [starts[table] + row for table, row in order])


def _time_as_text(kind: Any) -> Any:
    timed = pa.types.is_timestamp(kind) or pa.types.is_time(kind) or pa.types.is_date(kind)
    return pa.string() if timed else kind


def with_times_as_text(table: Any) -> Any:
    """`table` for JSON. Python's own types would lose nanoseconds and distant years."""
    return _retyped(table, _time_as_text)


def to_values(column: Any, *, maps_as_dicts: bool = False, exact: bool = False) -> list[Any]:
    """A column as Python values. If it has a year that `datetime` cannot hold, its times come as text.

    Arrow's JSON type is parsed. With `exact`, its floats keep their digits.
    """
    options = {"maps_as_pydicts": "lossy"} if maps_as_dicts else {}
    try:
        values = list(column.to_pylist(**options))
    except (OverflowError, ValueError):
        values = list(column.cast(map_type(column.type, _time_as_text)).to_pylist(**options))
    decode = jsontext.decode_exactly if exact else jsontext.decode
    parse = _at_json(column.type, lambda text: decode(text.encode()))
    return values if parse is None else list(map(parse, values))


def from_values(values: list[Any], kind: Any) -> Any:
    """The reverse of `to_values`, for a known type. Arrow may round or cut a value to make it fit."""
    if (dump := _at_json(kind, jsontext.encode)) is None:
        return pa.array(values, kind)
    stored = map_type(kind, lambda inner: inner.storage_type if isinstance(inner, pa.JsonType) else inner)
    return pa.array(list(map(dump, values)), stored).cast(kind)


def holds_json(kind: Any) -> bool:
    """Whether Arrow's JSON type is anywhere in `kind`."""
    return isinstance(kind, pa.JsonType) or any(
        holds_json(kind.field(n).type) for n in range(kind.num_fields)
    )


def _at_json(kind: Any, change: Callable[[Any], Any]) -> Callable[[Any], Any] | None:
    """A function that applies `change` wherever a value of the type `kind` has JSON. None if it never has."""
    if not holds_json(kind):
        return None
    fields = map(kind.field, range(kind.num_fields))
    inner = {field.name: found for field in fields if (found := _at_json(field.type, change))}
    if pa.types.is_map(kind):
        inner = {"": _at_json(kind.item_type, change) or (lambda item: item)}

    def apply(value: Any) -> Any:
        if value is None:
            return None
        if isinstance(kind, pa.JsonType):
            return change(value)
        if pa.types.is_struct(kind):
            return {key: inner[key](item) if key in inner else item for key, item in dict.items(value)}
        (each,) = inner.values()
        if not pa.types.is_map(kind):
            return list(map(each, value))
        return type(value)((key, each(item)) for key, item in dict(value).items())

    return apply
