"""Carries whole rows through an exchange. Each keeps its bytes or its types, and its file and line."""

from __future__ import annotations

import io
import pickle
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._base.reading import value_size
from curator_exec_stages._documents.batch import DocumentBatch, _assemble
from curator_exec_stages._documents.changed import base_and_changes
from curator_exec_stages._documents.mixed import MixedRows, concatenated
from curator_exec_stages._documents.origin import NUMBER_BITS, Origin
from curator_exec_stages._documents.stores import ArrowRows, JsonRows, Store

_BYTES_PER_ROW = 128  # What a row takes in memory beside its data.
_MOST_UNUSED_ORIGINS = 64
_SHORT_ROW_BYTES = 1024  # Longer rows are too few for Arrow to be worth its import and its extra copy.


def taken(batch: DocumentBatch, positions: NDArray[np.intp]) -> DocumentBatch:
    """Some of the rows, without the files that none of them came from, which would multiply with every round."""
    store, origins, places = batch._store, batch._origins, _places(batch)[positions]
    if len(origins) > _MOST_UNUSED_ORIGINS:
        indices, numbers = np.divmod(places, 1 << NUMBER_BITS)
        used, indices = np.unique(indices, return_inverse=True)
        origins, places = tuple(origins[at] for at in used.tolist()), indices << NUMBER_BITS | numbers
    some: Store
    if isinstance(store, JsonRows) and len(store.text) < _SHORT_ROW_BYTES * len(store):
        some = _gathered(store, positions)
    else:
        some = store.take(positions.tolist())
    return _assemble(batch.name, some, {}, origins, array("q", places.tobytes()))


def _gathered(store: JsonRows, positions: NDArray[np.intp]) -> JsonRows:
    """`store.take`, without a Python object for each row."""
    import pyarrow as pa

    from curator_exec_stages._documents.arrays import from_numpy

    buffers = [None, pa.py_buffer(store.starts), pa.py_buffer(store.text)]
    lines = pa.Array.from_buffers(pa.large_binary(), len(store), buffers).take(from_numpy(positions))
    sizes = np.frombuffer(store.sizes, np.int64)[positions]
    return type(store)(lines.buffers()[2][: sizes.sum()].to_pybytes(), array("q", sizes.tobytes()))


def _places(batch: DocumentBatch) -> NDArray[np.int64]:
    return np.frombuffer(batch._places, np.int64)


def joined(batches: Sequence[DocumentBatch]) -> DocumentBatch:
    """All the rows, with one store for each form, however many batches they were in."""
    filled = list(filter(len, batches)) or batches[:1]
    origins: list[Origin] = []
    places = array("q")
    for batch in filled:
        places.frombytes((_places(batch) + (len(origins) << NUMBER_BITS)).tobytes())
        origins += batch._origins
    store = concatenated([batch._store for batch in filled]) if filled[1:] else filled[0]._store
    store = _by_form(store) if isinstance(store, MixedRows) else _in_one_chunk(store)
    return _assemble(batches[0].name, store, {}, tuple(origins), places)


def _by_form(mixed: MixedRows) -> Store:
    forms: list[list[Store]] = []

    def filed(store: Store) -> list[tuple[int, int]]:
        if isinstance(store, MixedRows):
            return store.gather(list(map(filed, store.parts)))
        at = next((at for at, form in enumerate(forms) if form[0].joins(store)), len(forms))
        if at == len(forms):
            forms.append([])
        start = sum(map(len, forms[at]))
        forms[at].append(store)
        return [(at, row) for row in range(start, start + len(store))]

    order = filed(mixed)
    parts = [_in_one_chunk(first.join(others)) for first, *others in forms]
    return MixedRows(parts, order) if len(parts) > 1 else parts[0].take([row for _, row in order])


def _in_one_chunk(store: Store) -> Store:
    """Arrow would otherwise join a table's chunks again for every take."""
    base, _ = base_and_changes(store)
    if isinstance(base, ArrowRows) and any(column.num_chunks > 1 for column in base.table.columns):
        return store.take(list(range(len(store))))
    return store


def row_weights(batch: DocumentBatch) -> NDArray[np.int64]:
    """About how much memory each row takes. It depends on that row alone."""
    return np.array(_row_bytes(batch._store), np.int64) + _BYTES_PER_ROW


def _row_bytes(whole: Store) -> list[int]:
    store, changed = base_and_changes(whole)
    if isinstance(store, JsonRows):
        sizes = [size - 1 for size in store.sizes]
    elif isinstance(store, MixedRows):
        sizes = store.gather(list(map(_row_bytes, store.parts)))
    else:
        sizes = list(map(value_size, store.exact_dicts()))
    for field in changed:
        sizes = [size + value_size(value) for size, value in zip(sizes, whole.column(field), strict=True)]
    return sizes


def weight_of(batch: DocumentBatch) -> int:
    """About how much memory the rows take. It depends on their values alone, as it decides where files are cut."""
    return _BYTES_PER_ROW * len(batch) + _data_bytes(batch._store)


def _data_bytes(whole: Store) -> int:
    store, changed = base_and_changes(whole)
    changes = _pickled_size(changed) if changed else 0
    if isinstance(store, JsonRows):
        return changes + len(store.text) - len(store)
    if isinstance(store, ArrowRows):
        return changes + int(store.table.nbytes)
    if isinstance(store, MixedRows):
        return changes + sum(map(_data_bytes, store.parts))
    return changes + _pickled_size(store.exact_dicts())


def _pickled_size(values: object) -> int:
    pickler = pickle.Pickler(buffer := io.BytesIO(), 5)
    pickler.fast = True  # No references to earlier objects, which differ from backend to backend.
    pickler.dump(values)
    return buffer.tell()
