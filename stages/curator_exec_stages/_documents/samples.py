"""The form of rows whose values were decoded from the files of WebDataset samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs

from curator_exec_stages._documents.changed import base_and_changes
from curator_exec_stages._documents.edits import Edit
from curator_exec_stages._documents.mixed import MixedRows
from curator_exec_stages._documents.stores import DictRows, Store

Originals = Mapping[str, bytes]


@attrs.frozen
class SampleRows:
    """Dictionaries that remember how their values were spelt, so that a file which no stage changed keeps its bytes.

    Attributes:
        originals: For each row, the files that would have other bytes if their values were encoded again.
    """

    values: DictRows
    originals: list[Originals]

    def __len__(self) -> int:
        return len(self.values)

    def column(self, field: str) -> list[Any]:
        return self.values.column(field)

    def dicts(self) -> list[dict[str, Any]]:
        return self.values.dicts()

    def exact_dicts(self) -> list[dict[str, Any]]:
        return self.values.exact_dicts()

    def view(self, fields: tuple[str, ...]) -> list[dict[str, Any]]:
        return self.values.view(fields)

    def take(self, indices: Sequence[int]) -> Self:
        return type(self)(self.values.take(indices), [self.originals[at] for at in indices])

    def select(self, fields: Sequence[str], always: Sequence[str]) -> Self:
        return type(self)(self.values.select(fields, always), self.originals)

    def drop(self, fields: Sequence[str]) -> Self:
        return type(self)(self.values.drop(fields), self.originals)

    def edited(self, edits: Mapping[int, Edit]) -> Self:
        return type(self)(self.values.edited(edits), self.originals)

    def joins(self, other: object) -> bool:
        return isinstance(other, SampleRows)

    def join(self, others: Sequence[Any]) -> Self:
        originals = [files for store in (self, *others) for files in store.originals]
        return type(self)(self.values.join([other.values for other in others]), originals)


def originals_of(store: Store) -> list[Originals]:
    """`SampleRows.originals` for the rows of any store. A stage may since have changed or removed the values."""
    base, _ = base_and_changes(store)
    if isinstance(base, MixedRows):
        return base.gather(list(map(originals_of, base.parts)))
    return base.originals if isinstance(base, SampleRows) else [{}] * len(base)
