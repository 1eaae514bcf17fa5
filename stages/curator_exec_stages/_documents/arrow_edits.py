"""Changes to an Arrow table. What they do not touch keeps its exact value, its type and its feature."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from curator_exec_stages._documents.arrow import (
    REFUSALS,
    check_width,
    from_values,
    holds_json,
    inferred_array,
    take_items,
    to_array,
    to_values,
    unchunked,
)
from curator_exec_stages._documents.edits import REMOVE, Edit, edited_json, edited_value
from curator_exec_stages._documents.features import features_of, with_features
from curator_exec_stages._documents.values import same


def with_columns(table: Any, columns: Mapping[str, Any], locate: Callable[[int], str]) -> Any:
    """`table` with these columns added or replaced. Lists of text and JSON keep the type that their column had."""
    arrays = dict(zip(table.schema.names, table.columns, strict=True))
    for name, values in columns.items():
        array, kind = None, arrays[name].type if name in arrays else pa.null()
        if not isinstance(values, list):
            array = values
        elif holds_json(kind) or (kind == pa.large_string() and set(map(type, values)) <= {str, type(None)}):
            array = _as_type(values, kind)
        arrays[name] = to_array(values, name, locate) if array is None else array
    return _table(arrays, table, {name: name for name in table.schema.names if name not in columns})


def edited_table(table: Any, edits: Mapping[int, Edit]) -> Any:
    """`table` with edits to some rows."""
    arrays = _edited_members(dict(zip(table.schema.names, table.columns, strict=True)), edits, len(table))
    return _table(arrays, table, {name: name for name in table.schema.names})


def remade_table(table: Any, columns: Mapping[str, list[Any]]) -> tuple[Any, dict[str, list[Any]]]:
    """A table of the `columns` that a function made of `table`'s, and those of them that it cannot hold.

    The table has nulls in the place of these: new columns, and those whose values no longer fit their type.
    """
    values_of = functools.cache(lambda name: to_values(table[name]))
    removed = [name for name in table.schema.names if name not in columns]
    arrays, sources, others = {}, {}, {}
    for name, values in columns.items():
        renamed = (
            old for old in removed if same(values, values_of(old)) and table[old].null_count < len(table)
        )
        source, array = name if name in table.schema.names else next(renamed, None), None
        if source is not None:
            array, sources[name] = _remade(table[source], values_of(source), values), source
        if array is None:
            array, others[name] = pa.nulls(len(table)), values
        arrays[name] = array
    return _table(arrays, table, sources), others


def _table(arrays: Mapping[str, Any], old: Any, sources: Mapping[str, str]) -> Any:
    """A table in which a column has the metadata and the feature of its source in `old`, if it has its type too."""
    fields, features, known = [], {}, features_of(old)
    for name, array in arrays.items():
        if name in sources and (field := old.schema.field(sources[name])).type == array.type:
            fields.append(field.with_name(name).with_nullable(field.nullable or array.null_count > 0))
            if field.name in known:
                features[name] = known[field.name]
        else:
            fields.append(pa.field(name, array.type))
    return with_features(pa.table(list(arrays.values()), schema=pa.schema(fields)), features)


def _remade(array: Any, old: list[Any], new: list[Any]) -> Any:
    """`array`, whose values are `old`, with the values `new`. None if Arrow would change one of them."""
    changed = [row for row, kept in enumerate(map(same, old, new)) if not kept]
    if not changed:
        return array
    array = unchunked(array)
    nulls, kinds = pa.array([value is None for value in new], pa.bool_()), set(map(type, new)) - {type(None)}
    if pa.types.is_struct(array.type) and kinds == {dict}:
        return _remade_struct(array, old, new, nulls)
    if _is_list(array.type) and kinds == {list}:
        was, now = ([item for items in values for item in items or ()] for values in (old, new))
        if _starts(old) == (starts := _starts(new)):
            items = _remade(array.flatten(), was, now)
        else:
            items = _remade(pa.nulls(len(now), array.type.value_type), [None] * len(now), now)
        return None if items is None else type(array).from_arrays(starts, items, mask=nulls)
    replacements = _as_type([new[row] for row in changed], array.type)
    return None if replacements is None else _replaced(array, changed, replacements)


def _remade_struct(array: Any, old: list[Any], new: list[Any], nulls: Any) -> Any:
    children = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
    members = {}
    names = dict.fromkeys(key for value in new for key in value or ())
    with contextlib.suppress(*REFUSALS):
        check_width(new, "the field")
        for name in names:
            was, now = ([(value or {}).get(name) for value in values] for values in (old, new))
            member = _remade(children[name], was, now) if name in children else None
            members[name] = inferred_array(now, name) if member is None else member
        if members:
            return pa.StructArray.from_arrays(list(members.values()), list(members), mask=nulls)
    return None


def _edited_members(arrays: dict[str, Any], edits: Mapping[int, Edit], size: int) -> dict[str, Any]:
    """The columns of a table or a struct after `edits`. One that is removed from only some rows is null in those."""
    by_name: dict[str, dict[int, Any]] = {}
    for row, edit in edits.items():
        for name, change in edit.items():
            by_name.setdefault(name, {})[row] = change
    for name, changes in by_name.items():
        kept = {row: None if change is REMOVE else change for row, change in changes.items()}
        arrays[name] = _edited_array(unchunked(arrays.get(name, pa.nulls(size))), kept, name)
        if arrays[name].null_count == size and any(change is REMOVE for change in changes.values()):
            del arrays[name]
    return arrays


def _edited_array(array: Any, changes: Mapping[int, Any], name: str) -> Any:
    kind, inner = array.type, all(change is None or isinstance(change, Edit) for change in changes.values())
    if isinstance(kind, pa.JsonType):
        texts = array.storage.to_pylist()
        for row, change in changes.items():
            texts[row] = (
                None if change is None else edited_json((texts[row] or "null").encode().strip(), change)
            )
        return pa.ExtensionArray.from_storage(kind, pa.array(texts, kind.storage_type))
    was_null = enumerate(array.is_null().to_pylist())
    nulls = pa.array([changes[row] is None if row in changes else null for row, null in was_null], pa.bool_())
    edits = {row: change for row, change in changes.items() if change is not None}
    if inner and pa.types.is_struct(kind):
        children = zip((field.name for field in kind), array.flatten(), strict=True)
        members = _edited_members(dict(children), edits, len(array))
        if not members:
            return pa.array([None if null else {} for null in nulls.to_pylist()], pa.struct([]))
        return pa.StructArray.from_arrays(list(members.values()), list(members), mask=nulls)
    if inner and _is_list(kind):
        starts = [0, *itertools.accumulate(array.value_lengths().fill_null(0).to_pylist())]
        by_item = {starts[row] + at: change for row, edit in edits.items() for at, change in edit.items()}
        if len(edits) == len(changes) and not any(change is REMOVE for change in by_item.values()):
            return type(array).from_arrays(starts, _edited_array(array.flatten(), by_item, name), mask=nulls)
    values = to_values(array, maps_as_dicts=True)
    for row, change in changes.items():
        values[row] = edited_value(values[row], change)
    if (replacements := _as_type([values[row] for row in changes], kind, maps_as_dicts=True)) is not None:
        return _replaced(array, list(changes), replacements)
    if pa.types.is_map(kind):
        items = [item for value in values for item in (value or {}).values()]
        return pa.array(values, pa.map_(kind.key_type, inferred_array(items, name).type))
    return inferred_array(values, name)


def _as_type(values: list[Any], kind: Any, *, maps_as_dicts: bool = False) -> Any:
    """`values` as an array of the type `kind`, or None if that would change one, as int32 would change 0.5."""
    with contextlib.suppress(*REFUSALS):
        array = from_values(values, kind)
        if same(to_values(array, maps_as_dicts=maps_as_dicts), values):
            return array
    return None


def _replaced(array: Any, rows: list[int], replacements: Any) -> Any:
    """`array` with other values in some rows. The rest never become Python values."""
    positions = list(range(len(array)))
    for at, row in enumerate(rows, len(array)):
        positions[row] = at
    return take_items(pa.chunked_array([array, replacements]), positions)


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def _starts(lists: list[Any]) -> list[int]:
    return [0, *itertools.accumulate(len(items or ()) for items in lists)]
