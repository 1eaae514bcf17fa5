"""The form of a batch in which stages have set whole fields."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from curator_exec_stages._documents.edits import REMOVE, Edit, edited_value
from curator_exec_stages._documents.stores import Store
from curator_exec_stages._documents.values import copied

# A field's value in every row: a list, or an Arrow array, which keeps its type and makes no Python objects.
Column = Any


@attrs.frozen
class ChangedRows:
    """Rows that stay as they were read, with new values for some top-level fields in every row."""

    base: Store
    changes: dict[str, Column]

    def __len__(self) -> int:
        return len(self.base)

    def column(self, field: str) -> list[Any]:
        return _copy_of(self.changes[field]) if field in self.changes else self.base.column(field)

    def dicts(self) -> list[dict[str, Any]]:
        return _set(self.base.dicts(), {field: _copy_of(column) for field, column in self.changes.items()})

    def exact_dicts(self) -> list[dict[str, Any]]:
        return _set(self.base.exact_dicts(), self.changes)

    def view(self, fields: tuple[str, ...]) -> list[dict[str, Any]]:
        return _set(self.base.view(fields), self._only(fields))

    def take(self, indices: Sequence[int]) -> Store:
        changes = {field: _taken(column, indices) for field, column in self.changes.items()}
        return ChangedRows(self.base.take(indices), changes)

    def select(self, fields: Sequence[str], always: Sequence[str]) -> Store:
        changes = self._only(fields)
        # A null holds the place of each changed field.
        return with_changes(self.base.select(fields, [*always, *changes]), changes)

    def drop(self, fields: Sequence[str]) -> Store:
        return with_changes(self.base.drop(fields), self._without(fields))

    def edited(self, edits: Mapping[int, Edit]) -> Store:
        base = self.base
        # A changed field is in every row, so one that only some rows lose moves into the base.
        if lost := [f for f in self.changes if any(edit.get(f) is REMOVE for edit in edits.values())]:
            moved = _set([{} for _ in range(len(self))], self._only(lost))
            base = base.edited(dict(enumerate(map(Edit, moved))))
        changes = self._without(lost)
        for field in changes.keys() & itertools.chain.from_iterable(edits.values()):
            values = changes[field] = list(as_list(changes[field]))
            for at, edit in edits.items():
                if field in edit:
                    values[at] = edited_value(values[at], edit[field])
        rest = ((at, Edit({f: e for f, e in edit.items() if f not in changes})) for at, edit in edits.items())
        stored = {at: edit for at, edit in rest if edit}
        return with_changes(base.edited(stored) if stored else base, changes)

    def joins(self, other: object) -> bool:
        return (
            isinstance(other, ChangedRows) and other._types() == self._types() and self.base.joins(other.base)
        )

    def join(self, others: Sequence[Any]) -> Store:
        changes = {f: _joined([store.changes[f] for store in (self, *others)]) for f in self.changes}
        return ChangedRows(self.base.join([other.base for other in others]), changes)

    def _types(self) -> list[tuple[str, Any]]:
        return [(field, getattr(column, "type", None)) for field, column in self.changes.items()]

    def _only(self, fields: Sequence[str]) -> dict[str, Column]:
        return {field: self.changes[field] for field in fields if field in self.changes}

    def _without(self, fields: Sequence[str]) -> dict[str, Column]:
        return {field: values for field, values in self.changes.items() if field not in fields}


def with_changes(store: Store, changes: dict[str, Column]) -> Store:
    """`store` with these fields set in every row."""
    base, earlier = base_and_changes(store)
    return ChangedRows(base, earlier | changes) if changes else store


def base_and_changes(store: Store) -> tuple[Store, dict[str, Column]]:
    """The reverse of `with_changes`."""
    return (store.base, store.changes) if isinstance(store, ChangedRows) else (store, {})


def arrays_in(store: Store) -> dict[str, Any]:
    """The fields of `store` that stages have set to Arrow arrays."""
    return {f: column for f, column in base_and_changes(store)[1].items() if not isinstance(column, list)}


def as_list(column: Column) -> list[Any]:
    """The column's Python values, which must not be changed."""
    if isinstance(column, list):
        return column
    from curator_exec_stages._documents.arrow import to_values

    return to_values(column)


def _copy_of(column: Column) -> Any:
    return copied(column) if isinstance(column, list) else as_list(column)


def _taken(column: Column, indices: Sequence[int]) -> Column:
    if isinstance(column, list):
        return [column[i] for i in indices]
    from curator_exec_stages._documents.arrow import take_items

    return take_items(column, indices)


def _joined(columns: list[Column]) -> Column:
    if isinstance(columns[0], list):
        return list(itertools.chain.from_iterable(columns))
    import pyarrow as pa

    return pa.concat_arrays(columns)


def _set(rows: list[dict[str, Any]], changes: dict[str, Column]) -> list[dict[str, Any]]:
    for field, column in changes.items():
        for row, value in zip(rows, as_list(column), strict=True):
            row[field] = value
    return rows
