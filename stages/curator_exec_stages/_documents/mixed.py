"""The form of a batch that was joined from batches of unlike forms."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import attrs

from curator_exec_stages._documents.edits import Edit
from curator_exec_stages._documents.stores import Store


@attrs.frozen(getstate_setstate=False)
class MixedRows:
    """Rows that stay in the stores they came from, so that each keeps its bytes, its types and its own fields.

    Attributes:
        order: For each row, the number of its part and its position there. It names every row of every part once.
    """

    parts: list[Store]
    order: list[tuple[int, int]]

    def __len__(self) -> int:
        return len(self.order)

    def __getstate__(self) -> dict[str, Any]:
        return {"parts": self.parts, "order": self.order}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In the checkpoints of release 0.2.0, the parts are whole batches.
        object.__setattr__(self, "parts", [getattr(part, "_store", part) for part in state["parts"]])
        object.__setattr__(self, "order", state["order"])

    def gather(self, results: Sequence[Sequence[Any]]) -> list[Any]:
        """One result for each row of each part, in this store's order."""
        return [results[part][row] for part, row in self.order]

    def locators(self, locate: Callable[[int], str]) -> list[tuple[Store, Callable[[int], str]]]:
        """Each part, with `locate` adjusted to its own positions."""

        def within(part: int) -> Callable[[int], str]:
            return lambda row: locate(self.order.index((part, row)))

        return [(store, within(part)) for part, store in enumerate(self.parts)]

    def take(self, indices: Sequence[int]) -> Self:
        chosen: dict[int, tuple[int, list[int]]] = {}
        order = []
        for part, row in map(self.order.__getitem__, indices):
            number, rows = chosen.setdefault(part, (len(chosen), []))
            order.append((number, len(rows)))
            rows.append(row)
        return type(self)([self.parts[part].take(rows) for part, (_, rows) in chosen.items()], order)

    def joins(self, other: object) -> bool:
        return isinstance(other, MixedRows)

    def join(self, others: Sequence[Any]) -> Self:
        parts, order = list(self.parts), list(self.order)
        for other in others:
            order += [(len(parts) + part, row) for part, row in other.order]
            parts += other.parts
        return type(self)(parts, order)

    def column(self, field: str) -> list[Any]:
        return self.gather([part.column(field) for part in self.parts])

    def dicts(self) -> list[dict[str, Any]]:
        return self.gather([part.dicts() for part in self.parts])

    def exact_dicts(self) -> list[dict[str, Any]]:
        return self.gather([part.exact_dicts() for part in self.parts])

    def view(self, fields: tuple[str, ...]) -> list[dict[str, Any]]:
        return self.gather([part.view(fields) for part in self.parts])

    def select(self, fields: Sequence[str], always: Sequence[str]) -> Self:
        return type(self)([part.select(fields, always) for part in self.parts], self.order)

    def drop(self, fields: Sequence[str]) -> Self:
        return type(self)([part.drop(fields) for part in self.parts], self.order)

    def edited(self, edits: Mapping[int, Edit]) -> Self:
        by_part: list[dict[int, Edit]] = [{} for _ in self.parts]
        for at, edit in edits.items():
            part, row = self.order[at]
            by_part[part][row] = edit
        parts = [part.edited(own) if own else part for part, own in zip(self.parts, by_part, strict=True)]
        return type(self)(parts, self.order)


def concatenated(stores: Sequence[Store]) -> Store:
    """All their rows, in the stores' own form if they have the same one."""
    if not all(stores[0].joins(store) for store in stores):
        stores = [MixedRows([store], [(0, row) for row in range(len(store))]) for store in stores]
    return stores[0].join(stores[1:])
