"""Parses JSON rows with Arrow's own parser, which is several times faster than going through Python.

Left to itself, that parser reads "2013-01-01" as a timestamp and 2**64 - 1 as a float. So it is given a schema, made
from some rows, and must refuse whatever does not fit. Rows that it cannot read exactly are left to `arrow.table_of`,
which gives the same table or says what is wrong.
"""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.json

from curator_exec_stages._documents import jsontext
from curator_exec_stages._documents.arrays import to_numpy
from curator_exec_stages._documents.arrow import MAX_DEPTH, MOST_EMPTY_SLOTS, REFUSALS, width

_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_SAMPLE_ROWS = 32
_STRETCH_BYTES = 1 << 20  # The parser is fastest on what fits in the processor's cache.
_NARROW = 100  # So few columns need no check that their empty slots fit in memory.


def json_table(text: bytes) -> Any:
    """The table of these JSON lines, or None if they need the slow way or are not valid."""
    with contextlib.suppress(*REFUSALS, RecursionError):
        table = pa.concat_tables(_tables(text))
        table.validate(full=True)  # The parser makes invalid UTF-8 of a lone surrogate.
        if table.num_columns and not any(
            _may_be_rounded(c) for column in table.columns for c in column.chunks
        ):
            return table
    return None


def _tables(text: bytes) -> list[Any]:
    """A table for each stretch of rows, all of one schema. Only a stretch that widens it is parsed in Python."""
    stretches = list(jsontext.stretches(text, _STRETCH_BYTES))
    kind = _widened(pa.null(), itertools.islice(io.BytesIO(text), _SAMPLE_ROWS))
    slots = MOST_EMPTY_SLOTS / (len(stretches) or 1)
    fitting = {}
    for at, stretch in enumerate(stretches):
        try:
            fitting[at] = _parsed(stretch, kind, slots)
        except pa.ArrowInvalid:
            kind, fitting = _widened(kind, io.BytesIO(stretch)), {}
    return [fitting[at] if at in fitting else _parsed(each, kind, slots) for at, each in enumerate(stretches)]


def _parsed(text: memoryview, kind: Any, most_slots: float) -> Any:
    if (columns := width(kind)) > _NARROW and columns * bytes(text).count(b"{") > most_slots:
        raise ValueError
    return pyarrow.json.read_json(
        pa.BufferReader(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pyarrow.json.ParseOptions(explicit_schema=pa.schema(kind), unexpected_field_behavior="error"),
    )


def _widened(kind: Any, lines: Iterable[bytes]) -> Any:
    return _holding(kind, list(map(jsontext.decode, lines)), 0)


def _holding(kind: Any, values: list[Any], depth: int) -> Any:
    """The narrowest type that holds `values`, and all that the type `kind` holds. Raises ValueError if none does."""
    classes, is_new = set(map(type, values)) - {type(None)}, pa.types.is_null(kind)
    if not classes:
        return kind
    if depth > MAX_DEPTH:
        raise ValueError
    if classes == {list} and (is_new or pa.types.is_list(kind)):
        items = [item for value in values for item in value or ()]
        return pa.list_(_holding(kind if is_new else kind.value_type, items, depth + 1))
    if classes == {dict} and (is_new or pa.types.is_struct(kind)):
        known = {} if is_new else {field.name: field.type for field in kind}
        members: dict[str, list[Any]] = {}
        for value in filter(None, values):
            for key, member in value.items():
                members.setdefault(key, []).append(member)
        return pa.struct(
            known | {k: _holding(known.get(k, pa.null()), v, depth + 1) for k, v in members.items()}
        )
    kinds = {kind, *map(_SCALARS.get, classes)} - {pa.null()}
    if kinds == {pa.int64(), pa.float64()}:
        return pa.float64()
    if None in kinds or len(kinds) > 1:
        raise ValueError
    return kinds.pop()


def _may_be_rounded(array: Any) -> bool:
    """Whether a float in `array` is so large that it may have been a whole number with more digits, or is not a number."""
    if pa.types.is_struct(array.type):
        return any(_may_be_rounded(array.field(at)) for at in range(array.type.num_fields))
    if pa.types.is_list(array.type):
        return _may_be_rounded(array.values)
    if not pa.types.is_floating(array.type):
        return False
    return not (abs(to_numpy(array.drop_null() if array.null_count else array)) < 2**53).all()
