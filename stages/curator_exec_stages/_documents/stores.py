"""The three forms in which a batch holds its rows. Each is left as it was read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs

from curator_exec_stages._documents import jsontext


@attrs.frozen
class _Listed:
    rows: list[Any]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Sequence[int]) -> Self:
        rows = self.rows
        return type(self)([rows[i] for i in indices])

    def joins(self, other: object) -> bool:
        return type(other) is type(self)

    def join(self, others: Sequence[Any]) -> Self:
        return type(self)([row for store in (self, *others) for row in store.rows])


@attrs.frozen
class JsonRows(_Listed):
    """Valid JSON objects, as bytes without line ends or outer spaces."""

    def column(self, field: str) -> list[Any]:
        return jsontext.decode_field(self.rows, field)

    def dicts(self) -> list[dict[str, Any]]:
        return [jsontext.decode(line) for line in self.rows]

    def edited(self, field: str, edits: Mapping[int, Any]) -> Self:
        rows = list(self.rows)
        for at, value in edits.items():
            rows[at] = jsontext.with_members(rows[at], [(field, value)])
        return type(self)(rows)


@attrs.frozen
class DictRows(_Listed):
    """Dictionaries that nobody else holds."""

    def column(self, field: str) -> list[Any]:
        return [row.get(field) for row in self.rows]

    def dicts(self) -> list[dict[str, Any]]:
        return [dict(row) for row in self.rows]

    def edited(self, field: str, edits: Mapping[int, Any]) -> Self:
        return type(self)(
            [{**row, field: edits[at]} if at in edits else row for at, row in enumerate(self.rows)]
        )


@attrs.frozen
class ArrowRows:
    """An Arrow table."""

    table: Any

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def take(self, indices: Sequence[int]) -> Self:
        from curator_exec_stages._documents.arrow import take_rows

        return type(self)(take_rows(self.table, indices))

    def joins(self, other: object) -> bool:
        return isinstance(other, ArrowRows) and other.table.schema == self.table.schema

    def join(self, others: Sequence[Any]) -> Self:
        import pyarrow as pa

        return type(self)(pa.concat_tables([store.table for store in (self, *others)]))

    def column(self, field: str) -> list[Any]:
        if field not in self.table.schema.names:
            return [None] * len(self)
        from curator_exec_stages._documents.arrow import to_values

        return to_values(self.table.column(field))

    def dicts(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [{} for _ in range(len(self))]
        for field in self.table.schema.names:
            for row, value in zip(rows, self.column(field), strict=True):
                row[field] = value
        return rows


Store = JsonRows | DictRows | ArrowRows
