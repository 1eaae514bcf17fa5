"""One Arrow schema for files whose fields differ."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import types

from curator_exec_stages._documents.arrow import map_type

# Parquet cannot hold an object without fields, so such an object gets this one, always null.
PLACEHOLDER = pa.field("_empty", pa.null())


class Clash(ValueError):
    """Two types that hold different kinds of value. `args` are the field's path and the two types."""


def storable(table: Any) -> Any:
    """`table` with the placeholder in each object that has no field."""

    def filled(kind: Any) -> Any:
        return pa.struct([PLACEHOLDER]) if types.is_struct(kind) and not kind.num_fields else kind

    schema = pa.schema([field.with_type(map_type(field.type, filled)) for field in table.schema])
    return table if schema == table.schema else conform(table, schema)


def in_microseconds(table: Any, keep: Collection[str]) -> Any:
    """`table` with timestamps in microseconds wherever no value changes, since Spark cannot read nanoseconds."""

    def coarser(kind: Any) -> Any:
        if types.is_dictionary(kind):
            return pa.dictionary(kind.index_type, coarser(kind.value_type), kind.ordered)
        return pa.timestamp("us", kind.tz) if types.is_timestamp(kind) and kind.unit == "ns" else kind

    for at, field in enumerate(table.schema):
        if field.name not in keep and (kind := map_type(field.type, coarser)) != field.type:
            with contextlib.suppress(pa.ArrowException):
                table = table.set_column(at, field.with_type(kind), table.column(at).cast(kind))
    return table


def merge_fields(first: Iterable[Any], second: Iterable[Any], path: tuple[str, ...] = ()) -> list[Any]:
    """The union of two lists of fields, in order of appearance."""
    left, right = ({f.name: f for f in fields if f != PLACEHOLDER} for fields in (first, second))
    merged = []
    for name, field in (left | right).items():
        if name in left and name in right and left[name] == right[name]:
            merged.append(field)
        else:
            kinds = (side[name].type if name in side else pa.null() for side in (left, right))
            merged.append(pa.field(name, _merge(next(kinds), next(kinds), (*path, name))))
    return merged or [PLACEHOLDER]


def retyped(kind: Any, location: Sequence[str | int], leaf: Any) -> Any:
    """`kind` with the type `leaf` at `location`."""
    if not location:
        return leaf
    step, *rest = location
    if types.is_struct(kind):
        return pa.struct([f.with_type(retyped(f.type, rest, leaf)) if f.name == step else f for f in kind])
    if types.is_map(kind):
        return pa.map_(kind.key_type, retyped(kind.item_type, rest, leaf))
    return pa.list_(retyped(kind.value_type, rest, leaf))


def clashes(first: Any, second: Any) -> bool:
    """Whether two schemas cannot be merged."""
    try:
        merge_fields(first, second)
    except Clash:
        return True
    return False


def _is_list(kind: Any) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _family(kind: Any) -> str:
    if types.is_integer(kind) or types.is_floating(kind):
        return "number"
    if types.is_decimal(kind):
        return "decimal"
    return (
        str(kind).partition("[")[0].removeprefix("large_").removeprefix("fixed_size_").removesuffix("_view")
    )


def _merge(a: Any, b: Any, path: tuple[str, ...]) -> Any:
    if a == b or types.is_null(b):
        return a
    if types.is_null(a):
        return b
    if types.is_dictionary(a) or types.is_dictionary(b):
        a, b = (kind.value_type if types.is_dictionary(kind) else kind for kind in (a, b))
        return _merge(a, b, path)
    if types.is_struct(a) and types.is_struct(b):
        return pa.struct(merge_fields(a, b, path))
    if _is_list(a) and _is_list(b):
        return pa.list_(_merge(a.value_type, b.value_type, path))
    if types.is_map(a) and types.is_map(b):
        return pa.map_(_merge(a.key_type, b.key_type, path), _merge(a.item_type, b.item_type, path))
    if _family(a) != _family(b):
        raise Clash(path, a, b)
    if types.is_timestamp(a) and a.tz != b.tz and a.tz and b.tz:  # The instants stay as they are.
        return _merge(pa.timestamp(a.unit, "UTC"), pa.timestamp(b.unit, "UTC"), path)
    if _family(a) in ("string", "binary"):
        return pa.type_for_alias(f"large_{_family(a)}")
    if pa.uint64() in (a, b) and types.is_integer(a) and types.is_integer(b):
        return pa.uint64()  # The cast refuses a negative value.
    try:
        both = [pa.schema([("value", kind)]) for kind in (a, b)]
        return pa.unify_schemas(both, promote_options="permissive").field(0).type
    except pa.ArrowException:
        raise Clash(path, a, b) from None


def conform(table: Any, schema: Any) -> Any:
    """`table` under a wider `schema`, or back under its own. If a value would change, a Clash says where."""
    columns, names = [], set(table.schema.names)
    nulls = functools.cache(pa.nulls)  # Absent fields of one type share their memory.
    for field in schema:
        if field.name not in names:
            columns.append(nulls(table.num_rows, field.type))
            continue
        column = table.column(field.name)
        try:
            columns.append(
                pa.chunked_array([_convert(c, field.type, nulls) for c in column.chunks], field.type)
            )
        except pa.ArrowException as error:
            raise Clash((field.name,), column.type, f"{field.type} ({error})") from None
    return pa.Table.from_arrays(columns, schema=schema)


def _convert(array: Any, kind: Any, nulls: Callable[[int, Any], Any]) -> Any:
    if array.type == kind:
        return array
    if types.is_null(array.type) or types.is_null(kind):
        return nulls(len(array), kind)
    if types.is_struct(kind):
        own = {field.name: array.field(at) for at, field in enumerate(array.type)}
        absent = pa.nulls(len(array))
        children = [_convert(own.get(field.name, absent), field.type, nulls) for field in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=array.is_null())
    if types.is_list(kind) and types.is_list(array.type):
        array = pa.concat_arrays([array]) if array.offset else array
        values = _convert(array.values, kind.value_type, nulls)
        return pa.ListArray.from_arrays(array.offsets, values, type=kind, mask=array.is_null())
    return array.cast(kind)
