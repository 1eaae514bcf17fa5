"""The batch of rows that the ready-made stages pass to each other."""

from __future__ import annotations

import array as arrays
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import attrs

from curator_exec import count_dropped
from curator_exec.toolkit import FatalError
from curator_exec_stages._documents import tables, updates
from curator_exec_stages._documents.changed import Column, base_and_changes, with_changes
from curator_exec_stages._documents.iteration import Loop, remember
from curator_exec_stages._documents.mapped import mapped
from curator_exec_stages._documents.mixed import concatenated
from curator_exec_stages._documents.origin import NUMBER_BITS, InMemory, Origin, WholeFile
from curator_exec_stages._documents.paths import Location, parse_path
from curator_exec_stages._documents.stores import ArrowRows, DictRows, Store
from curator_exec_stages._documents.values import IMMUTABLE, copied, finished


@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class DocumentBatch:
    """Rows of named fields, from mappings or a `pyarrow.Table`. Its methods return new batches.

    Rows stay in the form they were read in, and a field is parsed only when a stage asks for it, so fields
    that no stage touched are written as they came. Two batches are equal when their rows are.

    Every `field` may be a path:

    - `meta.url` reaches a key of an object, and `messages[0].content` or `messages[-1].content` an item of a list.
    - `messages[*].content` reaches every item.
    - A key that is spelt like the path wins, such as a CSV column named `meta.url`.
    - A path that leads nowhere is absent in that row.

    For content that is either text or a list of parts, use two stages: one on `messages[*].content` with
    `on_non_text="missing"`, and one on `messages[*].content[*].text`.

    Attributes:
        name: Where the batch came from. It is the same in every run, and writers name files after it.
    """

    name: str | None
    _store: Store
    _origins: tuple[Origin, ...]
    _places: arrays.array[int]
    _parsed: dict[str, list[Any]] = attrs.field(init=False, factory=dict)
    _loops: list[Loop] = attrs.field(init=False, factory=list)

    def __init__(self, rows: Iterable[Mapping[str, Any]], *, name: str | None = None) -> None:
        if isinstance(rows, Mapping | str | bytes):
            raise TypeError(f"DocumentBatch takes a list of rows, not a {type(rows).__name__}")
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError(f"name={name!r}: use text that is not empty, or None")
        store = _store_of(rows)
        origin = InMemory(f"batch {name!r}" if name else "the batch", "row")
        self.__attrs_init__(name, store, (origin,), arrays.array("q", range(1, len(store) + 1)))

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
        rows = self.to_pylist()
        remember(self._loops, Loop(self._store, rows))
        return iter(rows)

    def column(self, field: str) -> list[Any]:
        """One field's value in each row; None where it is absent. `field` may be a path.

        A path with `[*]` gives the row's texts joined by newlines, or a list if its values are not all text.
        """
        values = self._parsed.get(field)
        if values is None:
            if parse_path(field).is_name:
                values = self._store.column(field)
            else:
                values = [copied(_as_one(found, field)) for found in find(self, field)]
            if set(map(type, values)) <= IMMUTABLE:  # A chain of filters then parses the text once.
                self._parsed[field] = values
        return list(values)

    def array(self, field: str) -> Any:
        """One field as a `pyarrow.Array`. Values that differ in kind raise a ValueError that names the row.

        Nothing is converted if the field was read from Parquet, or if a stage gave `with_column` an Arrow array.
        """
        if parse_path(field).is_name:
            return tables.to_array(self._store, field, self.locate)
        from curator_exec_stages._documents.arrow import to_array

        return to_array(self.column(field), field, self.locate)

    def take(self, indices: Iterable[int]) -> DocumentBatch:
        """The rows at these positions, in this order."""
        positions = range(len(self))
        try:
            chosen = [positions[_position(i)] for i in indices]
        except IndexError:
            raise IndexError(f"take() got a position outside this batch of {len(self)} rows") from None
        return self._picked(chosen)

    def _picked(self, chosen: list[int]) -> DocumentBatch:
        taken = _assemble(
            self.name, self._store.take(chosen), {}, self._origins, [self._places[i] for i in chosen]
        )
        taken._parsed.update((field, [values[i] for i in chosen]) for field, values in self._parsed.items())
        taken._loops.extend(self._loops)
        return taken

    def filter(self, mask: Iterable[object]) -> DocumentBatch:
        """The rows whose entry in `mask` is true."""
        keep = list(itertools.compress(itertools.count(), self._one_per_row(mask, "the mask")))
        return self if len(keep) == len(self) else self._picked(keep)

    def drop_rows(self, reasons: Iterable[str | None], values: Iterable[Any] | None = None) -> DocumentBatch:
        """The rows that have no reason to go. The run counts the others, and its `write_dropped` keeps them.

        Args:
            reasons: For each row, a short label such as "too_short", or None to keep the row.
            values: For each row, the number that was measured, or text that names what it matched.
        """
        reasons = self._one_per_row(reasons, "reasons")
        if not (given := list(filter(None, reasons))):
            return self
        if not all(isinstance(reason, str) for reason in given):
            raise TypeError(
                "drop_rows() takes a reason as text, or None, for each row. For a mask, use filter()"
            )
        if values is not None:
            values = itertools.compress(self._one_per_row(values, "values"), reasons)
        count_dropped(given, self.filter(reasons), values=values)
        return self.filter([not reason for reason in reasons])

    def with_column(self, field: str, values: Iterable[Any]) -> DocumentBatch:
        """A batch with this field added or replaced, one value per row.

        In a field of text, rows whose value stays the same are not touched: an absent key stays absent.
        `field` may be a path without `[*]`; the objects on its way are made where they are absent.
        An Arrow array for a top-level field stays one, so later stages and Parquet files get its type.
        """
        if not isinstance(field, str):
            raise TypeError(f"a field's name is text, not {field!r}")
        if parse_path(field).is_name and (array := _typed_array(values)) is not None:
            self._check_length(array, f"column {field!r}")
            return self._updated(with_changes(self._store, {field: array}), [field])
        new = copied(self._one_per_row(values, f"column {field!r}"))
        updated = self._updated(updates.with_column(self._store, field, new, self.column), [field])
        if parse_path(field).is_name and IMMUTABLE.issuperset(map(type, new)):
            updated._parsed[field] = new
        return updated

    def select(self, fields: str | Iterable[str]) -> DocumentBatch:
        """A batch with only these fields, in this order. What a path reaches stays nested."""
        selected = with_store(self, updates.select(self._store, _field_list(fields)))
        selected._loops.extend(self._loops)
        return selected

    def drop(self, fields: str | Iterable[str]) -> DocumentBatch:
        """A batch without these fields, which may be paths."""
        listed = _field_list(fields)
        return self._updated(updates.drop(self._store, listed), listed)

    def _updated(self, store: Store, touched: Iterable[str]) -> DocumentBatch:
        """The same rows in `store`, which differs from this batch's only in the fields `touched`."""
        fields = list(touched)
        roots = {root for field in fields for root in parse_path(field).roots}
        updated = _assemble(self.name, store, {}, self._origins, self._places)
        updated._parsed.update(
            (f, v) for f, v in self._parsed.items() if roots.isdisjoint(parse_path(f).roots)
        )
        updated._loops.extend(loop.settling(roots) for loop in self._loops)
        return updated

    def check_output(self) -> None:
        """Raise if a loop edited rows whose edits this batch lacks. A run calls this on what a stage returns."""
        while self._loops:
            if (field := self._loops.pop().lost_field()) is not None:
                raise FatalError(
                    f"a loop changed the field {field!r}, but iterating over a DocumentBatch gives copies of its "
                    "rows, and the batch that was returned does not have the change. Return "
                    "batch.with_column(field, values), or collect the changed rows and return DocumentBatch(rows, "
                    "name=batch.name). For copies to change and throw away, loop over batch.to_pylist()"
                )

    def to_pylist(self) -> list[dict[str, Any]]:
        """The rows as new dictionaries, which share nothing with the batch or with each other."""
        return self._store.dicts()

    def to_arrow(self) -> Any:
        """The rows as a `pyarrow.Table`. A field whose values differ in kind raises ValueError.

        So do objects with ever new keys, such as a map from URL to count, since Arrow needs a column for each.
        """
        return tables.to_arrow(self._store, self.locate)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def to_pandas(self) -> Any:
        """The rows as a `pandas.DataFrame`. Integers beside nulls, and values of mixed kinds, stay objects."""
        return tables.to_pandas(self._store, self.locate)

    def locate(self, row: int) -> str:
        """The file and line of the row at this position. It may read the file, so keep it for errors."""
        origin, number = divmod(self._places[row], 1 << NUMBER_BITS)
        return self._origins[origin].describe(number)

    def _row_keys(self) -> list[tuple[object, int]]:
        """A run with `write_dropped` finds the rows that went missing by these. Batches in memory may share a name."""
        origins = [
            id(each) if isinstance(each, InMemory) else (each.path, each.offset) for each in self._origins
        ]
        return [(origins[place >> NUMBER_BITS], place % (1 << NUMBER_BITS)) for place in self._places]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DocumentBatch):
            return NotImplemented
        if len(self) != len(other):
            return False
        # Comparing the text too lets a batch that holds NaN equal its copy.
        return (
            self._store == other._store
            or (mine := self.to_pylist()) == (theirs := other.to_pylist())
            or repr(mine) == repr(theirs)
        )

    def __repr__(self) -> str:
        return f"DocumentBatch({len(self)} rows, name={self.name!r})"

    def _repr_html_(self) -> str:
        from curator_exec_stages._documents.display import ROWS_SHOWN, html_table

        first = self.take(range(min(len(self), ROWS_SHOWN))).to_pylist()
        return html_table(repr(self) + f", the first {len(first)}" * (len(first) < len(self)), first)

    def resume_key(self) -> object:
        """What a checkpoint knows this batch by, if it is an input. Its form must stay the same in every release."""
        store, changes = base_and_changes(self._store)
        origins = [Origin(o.path, o.unit, o.offset) if isinstance(o, WholeFile) else o for o in self._origins]
        where = {"_origins": origins, "_places": self._places.tolist()}
        return {"name": self.name, "_store": store, "_changes": changes, **where}

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, (self.name, *base_and_changes(self._store), self._origins, self._places)

    def _one_per_row(self, values: Any, what: str) -> list[Any]:
        if isinstance(values, str | bytes | Mapping):
            raise TypeError(f"{what} needs a list with one value per row, not a {type(values).__name__}")
        convert = getattr(values, "to_pylist", None) or getattr(values, "tolist", None)
        listed = list(convert() if convert else values)
        if not IMMUTABLE.issuperset(map(type, listed)):
            listed = list(map(finished, listed))
        self._check_length(listed, what)
        return listed

    def _check_length(self, values: Sized, what: str) -> None:
        if len(values) != len(self):
            raise ValueError(f"{what} has {len(values)} values, but the batch has {len(self)} rows")


def _typed_array(values: Any) -> Any:
    """`values` as one Arrow array, if it is Arrow's already. Text is set row by row, to leave equal rows alone."""
    if not ((pa := sys.modules.get("pyarrow")) and isinstance(values, pa.Array | pa.ChunkedArray)):
        return None
    from curator_exec_stages._documents.arrow import unchunked

    return None if values.type in (pa.string(), pa.large_string(), pa.null()) else unchunked(values)


def _store_of(rows: Iterable[Any]) -> Store:
    if (arrow := sys.modules.get("pyarrow")) and isinstance(rows, arrow.Table):
        return ArrowRows(rows)
    copies = []
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise TypeError(f"row {number} is a {type(row).__name__}: a row maps field names to values")
        copies.append(copied(row if type(row) is dict else dict(row)))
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


def _assemble(
    name: str | None,
    store: Store,
    changes: dict[str, Column],
    origins: tuple[Origin, ...],
    places: Iterable[int],
) -> DocumentBatch:
    """Checkpoints hold calls of this function, so its name and its arguments must stay."""
    batch = object.__new__(DocumentBatch)
    places = places if isinstance(places, arrays.array) else arrays.array("q", places)
    batch.__attrs_init__(name, with_changes(store, changes) if changes else store, origins, places)
    return batch


def from_store(
    store: Store, origin: Origin, numbers: Iterable[int], name: str | None = None
) -> DocumentBatch:
    """A batch of rows just read, with the line or row number of each."""
    return _assemble(name, store, {}, (origin,), numbers)


def as_whole_file(batch: DocumentBatch) -> DocumentBatch:
    """A batch just read, marked as all the rows of its file. A stage can then tell at once if the file lacks a field."""
    (origin,) = batch._origins
    whole = WholeFile(origin.path, origin.unit, origin.offset, len(batch))
    return _assemble(batch.name, batch._store, {}, (whole,), batch._places)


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
    return updates.find(batch._store, field)


def with_values(batch: DocumentBatch, values: Mapping[int, Iterable[tuple[Location, Any]]]) -> DocumentBatch:
    """`batch` with new values at some locations of some rows. Everything else keeps its bytes or its type."""
    located = {row: list(changes) for row, changes in values.items()}
    touched = {str(location[0]) for changes in located.values() for location, _ in changes}
    return batch._updated(updates.with_values(batch._store, located), touched)


def with_rows(batch: DocumentBatch, rows: list[dict[str, Any]]) -> DocumentBatch:
    """A batch of `rows`, each made of the row at its position in `batch`. Untouched values stay exactly as they were."""
    return with_store(batch, mapped(batch._store, rows))


def renamed(batch: DocumentBatch, name: str | None) -> DocumentBatch:
    """The same rows under another name."""
    return _assemble(name, batch._store, {}, batch._origins, batch._places)


def with_store(batch: DocumentBatch, store: Store) -> DocumentBatch:
    """Other contents for the same rows: they keep their name and their places in the input."""
    return _assemble(batch.name, store, {}, batch._origins, batch._places)


def joinable(first: DocumentBatch, second: DocumentBatch) -> bool:
    """Whether these have one form, which `join` then keeps."""
    return first._store.joins(second._store)


def join(batches: Sequence[DocumentBatch]) -> DocumentBatch:
    """One batch of all their rows, with the first's name."""
    first, *others = batches
    if not others:
        return first
    origins: list[Origin] = []
    places: list[int] = []
    for batch in batches:
        places += [place + (len(origins) << NUMBER_BITS) for place in batch._places]
        origins += batch._origins
    store = concatenated([batch._store for batch in batches])
    return _assemble(first.name, store, {}, tuple(origins), places)


def source_of(batch: DocumentBatch, row: int) -> str:
    """The file that a row was read from."""
    return batch._origins[batch._places[row] >> NUMBER_BITS].path
