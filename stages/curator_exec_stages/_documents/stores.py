"""The forms in which rows are read: JSON text, dictionaries or an Arrow table."""

from __future__ import annotations

import functools
import io
import itertools
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self

import attrs

from curator_exec_stages._documents import jsontext
from curator_exec_stages._documents.edits import Edit, edited_json, edited_value
from curator_exec_stages._documents.features import features_of, with_features
from curator_exec_stages._documents.values import copied


class Store(Protocol):
    """Rows in one form, which is the one that they were read in. A store never changes."""

    def __len__(self) -> int: ...

    def column(self, field: str) -> list[Any]:
        """One top-level field's values, which the caller may change."""

    def dicts(self) -> list[dict[str, Any]]:
        """Whole rows, which the caller may change."""

    def exact_dicts(self) -> list[dict[str, Any]]:
        """Whole rows, with an `ExactFloat` where a float would lose digits. The values must not be changed."""

    def view(self, fields: tuple[str, ...]) -> list[dict[str, Any]]:
        """Rows that hold at least `fields`, where they have them. The values must not be changed."""

    def take(self, indices: Sequence[int]) -> Store:
        """The rows at these positions."""

    def select(self, fields: Sequence[str], always: Sequence[str]) -> Store:
        """Only these top-level fields. Every row gets those in `always`, if only as null."""

    def drop(self, fields: Sequence[str]) -> Store:
        """All but these top-level fields."""

    def edited(self, edits: Mapping[int, Edit]) -> Store:
        """A copy with edits to some rows."""

    def joins(self, other: object) -> bool:
        """Whether `join` takes `other`."""

    def join(self, others: Sequence[Any]) -> Store:
        """These rows, followed by those of `others`."""


class JsonRows:
    """Valid JSON objects, each without outer spaces and followed by a line feed.

    Rows that were read are one buffer, so storing or writing them costs nothing for each row. Rows that were picked or
    edited are a list until their `text` is needed, so a chain of filters does not copy them again and again.

    Attributes:
        offset: Where `text` lies in the rows' local file, if a reader in this process found it there byte for byte.
    """

    offset: int | None = None
    _lines: list[bytes] | None = None

    def __init__(self, text: bytes, sizes: array[int]) -> None:
        self.text, self.sizes = text, sizes

    @classmethod
    def of(cls, rows: Iterable[bytes]) -> Self:
        """The store of `rows`, which have no line ends or outer spaces."""
        return cls._of_lines([row + b"\n" for row in rows])

    @classmethod
    def _of_lines(cls, lines: list[bytes]) -> Self:
        made = cls.__new__(cls)
        made._lines = lines
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.text, self.sizes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Releases before 0.3.0 stored a list of rows.
        self._lines = self.of(state["rows"])._lines

    def resume_key(self) -> object:
        return {"rows": list(self.rows())}

    def __len__(self) -> int:
        return len(self.sizes if self._lines is None else self._lines)

    @functools.cached_property
    def text(self) -> bytes:
        """The rows as a JSONL file holds them."""
        return b"".join(self._lines or ())

    @functools.cached_property
    def sizes(self) -> array[int]:
        """The length of each row with its line feed."""
        return array("q", list(map(len, self._lines or ())))

    @functools.cached_property
    def starts(self) -> array[int]:
        """Where each row starts in `text`, and where the last one ends."""
        return array("q", list(itertools.accumulate(self.sizes, initial=0)))

    @functools.cached_property
    def table(self) -> Any:
        """The rows as an Arrow table, or None if Arrow's own parser cannot give it."""
        from curator_exec_stages._documents.json_table import json_table

        return json_table(self.text)

    def lines(self) -> Iterable[bytes]:
        """Each row with its line feed."""
        return io.BytesIO(self.text) if self._lines is None else self._lines

    def rows(self) -> Iterator[bytes]:
        """Each row without its line feed."""
        return map(bytes.rstrip, self.lines())

    def take(self, indices: Sequence[int]) -> Self:
        if (lines := self._lines) is not None:
            return self._of_lines([lines[at] for at in indices])
        text, starts = self.text, self.starts
        return self._of_lines([text[starts[at] : starts[at + 1]] for at in indices])

    def column(self, field: str) -> list[Any]:
        return jsontext.decode_field(self.text, field)

    def dicts(self) -> list[dict[str, Any]]:
        return list(map(jsontext.decode, self.lines()))

    def exact_dicts(self) -> list[dict[str, Any]]:
        return list(map(jsontext.decode_exactly, self.lines()))

    def view(self, fields: tuple[str, ...]) -> list[dict[str, Any]]:
        return jsontext.decode_fields(self.text, fields)

    def select(self, fields: Sequence[str], always: Sequence[str]) -> Self:
        rows = map(jsontext.split, self.lines())
        return self.of(jsontext.join(_selected(row, fields, always, jsontext.NULL)) for row in rows)

    def drop(self, fields: Sequence[str]) -> Self:
        lines = []
        for line in self.lines():
            members = jsontext.split(line)
            lines.append(
                line
                if members.keys().isdisjoint(fields)
                else jsontext.join(_dropped(members, fields)) + b"\n"
            )
        return self._of_lines(lines)

    def edited(self, edits: Mapping[int, Edit]) -> Self | DictRows:
        lines = list(self.lines())
        try:
            for at, edit in edits.items():
                lines[at] = edited_json(lines[at], edit) + b"\n"
        except TypeError:  # A value with no JSON form, which a Parquet file may still take.
            return DictRows(self.exact_dicts()).edited(edits)
        return self._of_lines(lines)

    def joins(self, other: object) -> bool:
        return isinstance(other, JsonRows)

    def join(self, others: Sequence[Any]) -> JsonRows:
        kind = LooseJsonRows if any(isinstance(other, LooseJsonRows) for other in others) else type(self)
        sizes = array("q", b"".join(store.sizes for store in (self, *others)))
        return kind(b"".join(store.text for store in (self, *others)), sizes)


class LooseJsonRows(JsonRows):
    """Rows that may hold the words `NaN` and `Infinity`, which Python writes and JSON does not allow.

    Only these rows are searched for such words when they are written.
    """


@attrs.frozen
class DictRows:
    """Dictionaries whose values nobody else changes."""

    rows: list[dict[str, Any]]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Sequence[int]) -> Self:
        rows = self.rows
        return type(self)([rows[i] for i in indices])

    def joins(self, other: object) -> bool:
        return isinstance(other, DictRows)

    def join(self, others: Sequence[Any]) -> Self:
        return type(self)([row for store in (self, *others) for row in store.rows])

    def column(self, field: str) -> list[Any]:
        return [copied(row.get(field)) for row in self.rows]

    def dicts(self) -> list[dict[str, Any]]:
        return list(map(copied, self.rows))

    def exact_dicts(self) -> list[dict[str, Any]]:
        return list(map(dict, self.rows))

    def view(self, fields: tuple[str, ...]) -> list[dict[str, Any]]:
        return self.select(fields, ()).rows

    def select(self, fields: Sequence[str], always: Sequence[str]) -> Self:
        return type(self)([_selected(row, fields, always, None) for row in self.rows])

    def drop(self, fields: Sequence[str]) -> Self:
        return type(self)([_dropped(row, fields) for row in self.rows])

    def edited(self, edits: Mapping[int, Edit]) -> Self:
        return type(self)(
            [edited_value(row, edits[at]) if at in edits else row for at, row in enumerate(self.rows)]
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
        return (
            isinstance(other, ArrowRows)
            and other.table.schema == self.table.schema
            and features_of(other.table) == features_of(self.table)
        )

    def join(self, others: Sequence[Any]) -> Self:
        import pyarrow as pa

        return type(self)(pa.concat_tables([store.table for store in (self, *others)]))

    def column(self, field: str) -> list[Any]:
        if field not in self.table.schema.names:
            return [None] * len(self)
        from curator_exec_stages._documents.arrow import to_values

        return to_values(self.table.column(field))

    def dicts(self) -> list[dict[str, Any]]:
        return self._rows(self.table.schema.names)

    def exact_dicts(self) -> list[dict[str, Any]]:
        return self._rows(self.table.schema.names, exact=True)

    def view(self, fields: tuple[str, ...]) -> list[dict[str, Any]]:
        return self._rows([field for field in fields if field in self.table.schema.names], maps_as_dicts=True)

    def _rows(self, fields: Sequence[str], **options: bool) -> list[dict[str, Any]]:
        from curator_exec_stages._documents.arrow import to_values

        rows: list[dict[str, Any]] = [{} for _ in range(len(self))]
        for field in fields:
            for row, value in zip(rows, to_values(self.table.column(field), **options), strict=True):
                row[field] = value
        return rows

    def select(self, fields: Sequence[str], always: Sequence[str]) -> Self | DictRows:
        import pyarrow as pa

        table = self.table
        for field in set(always).difference(table.schema.names):
            table = table.append_column(field, pa.nulls(len(self)))
        table = table.select([field for field in fields if field in table.schema.names])
        return self._holding(with_features(table, features_of(self.table)))

    def _holding(self, table: Any) -> Self | DictRows:
        """Arrow loses count of rows that have no column."""
        return type(self)(table) if table.num_columns else DictRows([{} for _ in range(len(self))])

    def drop(self, fields: Sequence[str]) -> Self | DictRows:
        return self.select([field for field in self.table.schema.names if field not in fields], ())

    def edited(self, edits: Mapping[int, Edit]) -> Self | DictRows:
        from curator_exec_stages._documents.arrow import REFUSALS
        from curator_exec_stages._documents.arrow_edits import edited_table

        try:
            return self._holding(edited_table(self.table, edits))
        except REFUSALS:  # As when a field now holds both text and numbers, which JSONL can still take.
            return DictRows(self.view(tuple(self.table.schema.names))).edited(edits)


def _selected(
    row: Mapping[str, Any], fields: Sequence[str], always: Sequence[str], null: Any
) -> dict[str, Any]:
    return {field: row.get(field, null) for field in fields if field in row or field in always}


def _dropped(row: Mapping[str, Any], fields: Sequence[str]) -> dict[str, Any]:
    return {field: value for field, value in row.items() if field not in fields}
