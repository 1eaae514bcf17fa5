"""DocumentBatch."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from curator_exec_stages._documents import convert, updates
from curator_exec_stages._documents.edits import Edit
from curator_exec_stages._documents.iteration import watched
from curator_exec_stages._documents.mixed import MixedRows
from curator_exec_stages._documents.origin import NUMBER_BITS, InMemory, Origin, WholeFile
from curator_exec_stages._documents.paths import Location, parse_path
from curator_exec_stages._documents.stores import ArrowRows, DictRows, Store

_IMMUTABLE = {str, int, float, bool, type(None)}


@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class DocumentBatch:
    """Rows of named fields, from mappings or a `pyarrow.Table`. Its methods return new batches.

    Rows stay in the form they were read in, and a field is parsed only when a stage asks for it, so fields
    that no stage touched are written as they came. Two batches are equal when their rows are.

    Attributes:
        name: Where the batch came from. It is the same in every run, and writers name files after it.
    """

    name: str | None
    _store: Store
    _changes: dict[str, list[Any]]
    _origins: tuple[Origin, ...]
    _places: list[int]
    _parsed: dict[str, list[Any]] = attrs.field(init=False, factory=dict, eq=False)

    def __init__(self, rows: Iterable[Mapping[str, Any]], *, name: str | None = None) -> None:
        if isinstance(rows, Mapping | str | bytes):
            raise TypeError(f"DocumentBatch takes a list of rows, not a {type(rows).__name__}")
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError(f"name={name!r}: use text that is not empty, or None")
        store = _store_of(rows)
        origin = InMemory(f"batch {name!r}" if name else "the batch", "row")
        self.__attrs_init__(name, store, {}, (origin,), list(range(1, len(store) + 1)))

    @staticmethod
    def concat(batches: Iterable[DocumentBatch]) -> DocumentBatch:
        """One batch of all their rows, with the first's name. Each row keeps its fields, bytes and types."""
        listed = [batches] if isinstance(batches, DocumentBatch) else list(batches)
        for batch in listed:
            if not isinstance(batch, DocumentBatch):
                raise TypeError(
                    f"concat() takes DocumentBatch objects, not {type(batch).__name__}. "
                    "After a writer, a run's outputs are paths: leave the writer out, or read them back"
                )
        if not (filled := list(filter(len, listed))):
            return listed[0] if listed else DocumentBatch([])
        if not all(joinable(filled[0], batch) for batch in filled):
            filled = [with_store(b, MixedRows([b], [(0, row) for row in range(len(b))])) for b in filled]
        return renamed(join(filled), listed[0].name)

    @property
    def num_rows(self) -> int:
        """How many rows there are."""
        return len(self._places)

    @property
    def source_files(self) -> tuple[str, ...]:
        """The files that the rows were read from, each once and in order."""
        origins = (self._origins[at] for at in dict.fromkeys(place >> NUMBER_BITS for place in self._places))
        return tuple(dict.fromkeys(origin.path for origin in origins if not isinstance(origin, InMemory)))

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return watched(self.to_pylist())

    def column(self, field: str) -> list[Any]:
        """One field's value in each row; None where it is absent. `field` may be a path.

        A path with `[*]` gives the row's texts joined by newlines, or a list if its values are not all text.
        """
        values = self._changes.get(field, self._parsed.get(field))
        if values is None:
            if parse_path(field).is_name:
                values = self._store.column(field)
            else:
                values = [_as_one(found, field) for found in find(self, field)]
            if set(map(type, values)) <= _IMMUTABLE:  # A chain of filters then parses the text once.
                self._parsed[field] = values
        return list(values)

    def take(self, indices: Iterable[int]) -> DocumentBatch:
        """The rows at these positions, in this order."""
        positions = range(len(self))
        try:
            chosen = [positions[_position(i)] for i in indices]
        except IndexError:
            raise IndexError(f"take() got a position outside this batch of {len(self)} rows") from None
        return self._picked(chosen)

    def _picked(self, chosen: list[int]) -> DocumentBatch:
        def pick(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
            return {field: [values[i] for i in chosen] for field, values in columns.items()}

        places = [self._places[i] for i in chosen]
        taken = _assemble(self.name, self._store.take(chosen), pick(self._changes), self._origins, places)
        taken._parsed.update(pick(self._parsed))
        return taken

    def filter(self, mask: Iterable[object]) -> DocumentBatch:
        """The rows whose entry in `mask` is true."""
        keep = list(itertools.compress(itertools.count(), self._one_per_row(mask, "the mask")))
        return self if len(keep) == len(self) else self._picked(keep)

    def with_column(self, field: str, values: Iterable[Any]) -> DocumentBatch:
        """A batch with this field added or replaced, one value per row.

        In a field of text, rows whose value stays the same are not touched: an absent key stays absent.
        `field` may be a path without `[*]`; the objects on its way are made where they are absent.
        """
        return updates.with_column(self, field, self._one_per_row(values, f"column {field!r}"))

    def select(self, fields: str | Iterable[str]) -> DocumentBatch:
        """A batch with only these fields, in this order. What a path reaches stays nested."""
        return updates.select(self, _field_list(fields))

    def drop(self, fields: str | Iterable[str]) -> DocumentBatch:
        """A batch without these fields, which may be paths."""
        return updates.drop(self, _field_list(fields))

    def _selected(self, fields: Sequence[str], always: Sequence[str]) -> DocumentBatch:
        changes = {field: self._changes[field] for field in fields if field in self._changes}
        # A null holds the place of each changed field.
        store = self._store.select(fields, [*always, *changes])
        return _assemble(self.name, store, changes, self._origins, self._places)

    def _dropped(self, fields: Sequence[str]) -> DocumentBatch:
        changes = {field: values for field, values in self._changes.items() if field not in fields}
        return self._with_changes(changes, *fields, store=self._store.drop(fields))

    def _edited(self, edits: Mapping[int, Edit]) -> DocumentBatch:
        return updates.edited(self, edits)

    def _find(self, field: str) -> list[list[tuple[Location, Any]]]:
        path = parse_path(field)
        return list(map(path.find, self._view(path.roots)))

    def _with_changes(
        self, changes: dict[str, list[Any]], *touched: str, store: Store | None = None
    ) -> DocumentBatch:
        changed = _assemble(
            self.name, self._store if store is None else store, changes, self._origins, self._places
        )
        for field, values in self._parsed.items():
            if set(touched).isdisjoint(parse_path(field).roots):
                changed._parsed[field] = values
        return changed

    def _view(self, fields: tuple[str, ...]) -> list[dict[str, Any]]:
        rows = self._store.view(fields)
        for field in filter(self._changes.__contains__, fields):
            for row, value in zip(rows, self._changes[field], strict=True):
                row[field] = value
        return rows

    def to_pylist(self) -> list[dict[str, Any]]:
        """The rows as new dictionaries."""
        return self._changed(self._store.dicts())

    def to_arrow(self) -> Any:
        """The rows as a `pyarrow.Table`. A field whose values differ in kind raises ValueError."""
        return convert.to_arrow(self)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def to_pandas(self) -> Any:
        """The rows as a `pandas.DataFrame`. Integers beside nulls, and values of mixed kinds, stay objects."""
        return convert.to_pandas(self)

    def locate(self, row: int) -> str:
        """The file and line of the row at this position. It may read the file, so keep it for errors."""
        origin, number = divmod(self._places[row], 1 << NUMBER_BITS)
        return self._origins[origin].describe(number)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DocumentBatch):
            return NotImplemented
        if len(self) != len(other):
            return False
        # Comparing the text too lets a batch that holds NaN equal its copy.
        same_form = self._store == other._store and self._changes == other._changes
        return (
            same_form
            or (mine := self.to_pylist()) == (theirs := other.to_pylist())
            or repr(mine) == repr(theirs)
        )

    def __repr__(self) -> str:
        return f"DocumentBatch({len(self)} rows, name={self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, (self.name, self._store, self._changes, self._origins, self._places)

    def _one_per_row(self, values: Any, what: str) -> list[Any]:
        if isinstance(values, str | bytes | Mapping):
            raise TypeError(f"{what} needs a list with one value per row, not a {type(values).__name__}")
        convert = getattr(values, "to_pylist", None) or getattr(values, "tolist", None)
        listed = list(convert() if convert else values)
        if len(listed) != len(self):
            raise ValueError(f"{what} has {len(listed)} values, but the batch has {len(self)} rows")
        return listed

    def _changed(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for field, values in self._changes.items():
            for row, value in zip(rows, values, strict=True):
                row[field] = value
        return rows


def _store_of(rows: Iterable[Any]) -> Store:
    if (arrow := sys.modules.get("pyarrow")) and isinstance(rows, arrow.Table):
        return ArrowRows(rows)
    copies, originals = [], []
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise TypeError(f"row {number} is a {type(row).__name__}: a row maps field names to values")
        copies.append(dict(row))
        originals.append(row)  # So `watched` sees that the rows which a generator changed were kept.
    return DictRows(copies)


def _field_list(fields: str | Iterable[str]) -> list[str]:
    listed = [fields] if isinstance(fields, str) else list(fields)
    if not all(isinstance(field, str) for field in listed):
        raise TypeError(f"a field's name is text, but got {listed!r}")
    return listed


def _as_one(found: list[tuple[Location, Any]], field: str) -> Any:
    values = [value for _, value in found if value is not None]
    if not values:
        return None
    if not parse_path(field).has_wildcard or found[0][0] == (field,):
        return values[0]
    return "\n".join(values) if all(isinstance(value, str) for value in values) else [v for _, v in found]


def _position(index: Any) -> int:
    if isinstance(index, bool):
        raise TypeError("take() needs positions; for a mask, use filter()")
    return operator.index(index)


def _assemble(*fields: Any) -> DocumentBatch:
    batch = object.__new__(DocumentBatch)
    batch.__attrs_init__(*fields)
    return batch


def from_store(
    store: Store, origin: Origin, numbers: Iterable[int], name: str | None = None
) -> DocumentBatch:
    """A batch of rows just read, with the line or row number of each."""
    return _assemble(name, store, {}, (origin,), list(numbers))


def as_whole_file(batch: DocumentBatch) -> DocumentBatch:
    """A batch just read, marked as all the rows of its file. A stage can then tell at once if the file lacks a field."""
    (origin,) = batch._origins
    whole = WholeFile(origin.path, origin.unit, origin.offset, len(batch))
    return _assemble(batch.name, batch._store, batch._changes, (whole,), batch._places)


def rows_by_origin(batch: DocumentBatch) -> list[tuple[Origin, Sequence[int]]]:
    """Each origin that has rows in `batch`, with their positions."""
    if len(batch._origins) == 1:
        return [(batch._origins[0], range(len(batch)))] if batch else []
    positions: dict[int, list[int]] = {}
    for row, place in enumerate(batch._places):
        positions.setdefault(place >> NUMBER_BITS, []).append(row)
    return [(batch._origins[at], rows) for at, rows in positions.items()]


def find(batch: DocumentBatch, field: str) -> list[list[tuple[Location, Any]]]:
    """For each row, the values that the path `field` reaches, nulls included, with their locations."""
    return batch._find(field)


def with_values(batch: DocumentBatch, values: Mapping[int, Iterable[tuple[Location, Any]]]) -> DocumentBatch:
    """`batch` with new values at some locations of some rows. Everything else keeps its bytes or its type."""
    return updates.with_values(batch, values)


def renamed(batch: DocumentBatch, name: str | None) -> DocumentBatch:
    """The same rows under another name."""
    return _assemble(name, batch._store, batch._changes, batch._origins, batch._places)


def with_store(batch: DocumentBatch, store: Store) -> DocumentBatch:
    """Other contents for the same rows: they keep their name and their places in the input."""
    return _assemble(batch.name, store, {}, batch._origins, batch._places)


def joinable(first: DocumentBatch, second: DocumentBatch) -> bool:
    """Whether `join` can put these in one batch."""
    return first._store.joins(second._store) and list(first._changes) == list(second._changes)


def join(batches: Sequence[DocumentBatch]) -> DocumentBatch:
    """One batch, with the first's name, of the rows of several that are `joinable`."""
    first, *others = batches
    if not others:
        return first
    origins: list[Origin] = []
    places: list[int] = []
    for batch in batches:
        places += [place + (len(origins) << NUMBER_BITS) for place in batch._places]
        origins += batch._origins
    changes = {f: [v for batch in batches for v in batch._changes[f]] for f in first._changes}
    store = first._store.join([batch._store for batch in others])
    return _assemble(first.name, store, changes, tuple(origins), places)


def source_of(batch: DocumentBatch, row: int) -> str:
    """The file that a row was read from."""
    return batch._origins[batch._places[row] >> NUMBER_BITS].path
