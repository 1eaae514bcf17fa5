"""Setting, selecting and removing a store's fields by path. What is not touched keeps its bytes or its type."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from curator_exec_stages._documents.changed import base_and_changes, with_changes
from curator_exec_stages._documents.edits import REMOVE, Edit, keeping_only
from curator_exec_stages._documents.paths import Location, parse_path
from curator_exec_stages._documents.stores import ArrowRows, Store


def find(store: Store, field: str) -> list[list[tuple[Location, Any]]]:
    """For each row, the values that the path `field` reaches, nulls included, with their locations."""
    path = parse_path(field)
    return list(map(path.find, store.view(path.roots)))


def with_column(store: Store, field: str, new: list[Any], column: Callable[[str], list[Any]]) -> Store:
    """As `DocumentBatch.with_column`. `column` gives a field's present values."""
    path, is_text = parse_path(field), set(map(type, new)) <= {str, type(None)}
    if path.has_wildcard:
        return _with_literal(store, field, new)
    base, changes = base_and_changes(store)
    in_place = is_text and field not in changes and not isinstance(base, ArrowRows)
    rows: Iterable[int] = range(len(store))
    if in_place and _any_value(old := column(field)):
        rows = [at for at in rows if not _same_text(new[at], old[at])]
    elif path.is_name or all(field in row for row in store.view((field,))):
        return with_changes(store, {field: new})
    if path.is_name:
        return with_values(store, {at: [((field,), new[at])] for at in rows})
    view = store.view(path.roots)
    return with_values(store, {at: [(path.place(view[at]), new[at])] for at in rows})


def select(store: Store, fields: list[str]) -> Store:
    """As `DocumentBatch.select`."""
    paths = list(map(parse_path, fields))
    roots = tuple(dict.fromkeys(root for path in paths for root in path.roots))
    store = store.select(roots, ())
    if all(path.is_name for path in paths):
        return store
    edits = {}
    for at, row in enumerate(store.view(roots)):
        wanted = Edit.of((location, True) for path in paths for location, _ in path.find(row))
        edits[at] = keeping_only(row, wanted)
    return _edited(store, edits)


def drop(store: Store, fields: list[str]) -> Store:
    """As `DocumentBatch.drop`."""
    removals: dict[int, list[tuple[Location, Any]]] = {}
    for field in (field for field in fields if not parse_path(field).is_name):
        for at, found in enumerate(find(store, field)):
            removals.setdefault(at, []).extend((where, REMOVE) for where, _ in found if where != (field,))
    return with_values(store, removals).drop(fields)


def with_values(store: Store, values: Mapping[int, Iterable[tuple[Location, Any]]]) -> Store:
    """`store` with new values at some locations of some rows."""
    return _edited(store, {row: Edit.of(located) for row, located in values.items()})


def _edited(store: Store, edits: Mapping[int, Edit]) -> Store:
    filled = {row: edit for row, edit in edits.items() if edit}
    return store.edited(filled) if filled else store


def _with_literal(store: Store, field: str, values: list[Any]) -> Store:
    if any(location != (field,) for found in find(store, field) for location, _ in found):
        raise ValueError(
            f"{field!r} names several values in a row, so one value cannot replace them: "
            f"use FunctionModifier(function, text_field={field!r}), or set the whole list"
        )
    return with_changes(store, {field: values})


def _any_value(values: list[Any]) -> bool:
    return any(value is not None for value in values)


def _same_text(new: str | None, old: Any) -> bool:
    return new is old or (type(old) is str and new == old)
