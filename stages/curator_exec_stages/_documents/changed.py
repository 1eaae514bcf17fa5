"""The form of a batch in which stages have set whole fields."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from curator_exec_stages._documents.edits import REMOVE, Edit, edited_value
from curator_exec_stages._documents.stores import Store
from curator_exec_stages._documents.values import copied


@attrs.frozen
class ChangedRows:
    """Rows that stay as they were read, with new values for some top-level fields in every row."""

    base: Store
    changes: dict[str, list[Any]]

    def __len__(self) -> int:
        return len(self.base)

    def column(self, field: str) -> list[Any]:
        return copied(self.changes[field]) if field in self.changes else self.base.column(field)

    def dicts(self) -> list[dict[str, Any]]:
        return _set(self.base.dicts(), copied(self.changes))

    def exact_dicts(self) -> list[dict[str, Any]]:
        return _set(self.base.exact_dicts(), self.changes)

    def view(self, fields: tuple[str, ...]) -> list[dict[str, Any]]:
        return _set(self.base.view(fields), self._only(fields))

    def take(self, indices: Sequence[int]) -> Store:
        changes = {field: [values[i] for i in indices] for field, values in self.changes.items()}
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
            base = base.edited({at: Edit({f: self.changes[f][at] for f in lost}) for at in range(len(self))})
        changes = self._without(lost)
        for field in changes.keys() & itertools.chain.from_iterable(edits.values()):
            values = changes[field] = list(changes[field])
            for at, edit in edits.items():
                if field in edit:
                    values[at] = edited_value(values[at], edit[field])
        rest = ((at, Edit({f: e for f, e in edit.items() if f not in changes})) for at, edit in edits.items())
        stored = {at: edit for at, edit in rest if edit}
        return with_changes(base.edited(stored) if stored else base, changes)

    def joins(self, other: object) -> bool:
        return (
            isinstance(other, ChangedRows)
            and list(other.changes) == list(self.changes)
            and self.base.joins(other.base)
        )

    def join(self, others: Sequence[Any]) -> Store:
        changes = {f: [v for store in (self, *others) for v in store.changes[f]] for f in self.changes}
        return ChangedRows(self.base.join([other.base for other in others]), changes)

    def _only(self, fields: Sequence[str]) -> dict[str, list[Any]]:
        return {field: self.changes[field] for field in fields if field in self.changes}

    def _without(self, fields: Sequence[str]) -> dict[str, list[Any]]:
        return {field: values for field, values in self.changes.items() if field not in fields}


def with_changes(store: Store, changes: dict[str, list[Any]]) -> Store:
    """`store` with these fields set in every row."""
    base, earlier = base_and_changes(store)
    return ChangedRows(base, earlier | changes) if changes else store


def base_and_changes(store: Store) -> tuple[Store, dict[str, list[Any]]]:
    """The reverse of `with_changes`."""
    return (store.base, store.changes) if isinstance(store, ChangedRows) else (store, {})


def _set(rows: list[dict[str, Any]], changes: dict[str, list[Any]]) -> list[dict[str, Any]]:
    for field, values in changes.items():
        for row, value in zip(rows, values, strict=True):
            row[field] = value
    return rows
