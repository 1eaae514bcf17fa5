"""Whole rows as the records of an exchange. Each keeps its bytes or its types, and its file and line."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Iterator, Sequence

import attrs
import numpy as np

from curator_exec_stages._base.exchange.runs import Keys, Positions
from curator_exec_stages._documents.batch import DocumentBatch, _assemble, join, joinable
from curator_exec_stages._documents.changed import base_and_changes
from curator_exec_stages._documents.mixed import MixedRows
from curator_exec_stages._documents.origin import NUMBER_BITS
from curator_exec_stages._documents.stores import ArrowRows, JsonRows, Store

_BYTES_PER_ROW = 128  # What a row takes in memory beside its data.


@attrs.frozen
class KeyedRows:
    """Rows with a key each. Rows of different forms or schemas are in different batches."""

    pieces: list[tuple[DocumentBatch, Keys]]

    @classmethod
    def of(cls, pieces: Iterable[tuple[DocumentBatch, Keys]]) -> KeyedRows:
        """With one batch for each form."""
        forms: list[list[tuple[DocumentBatch, Keys]]] = []
        for batch, keys in pieces:
            form = next((form for form in forms if joinable(form[0][0], batch)), None)
            if form is None:
                forms.append([(batch, keys)])
            else:
                form.append((batch, keys))
        return cls(
            [(_joined([batch for batch, _ in form]), np.concatenate([k for _, k in form])) for form in forms]
        )

    @classmethod
    def join(cls, pieces: Sequence[KeyedRows]) -> KeyedRows:
        return pieces[0] if len(pieces) == 1 else cls.of(piece for rows in pieces for piece in rows.pieces)

    @property
    def keys(self) -> Keys:
        return np.concatenate([np.empty(0, np.uint64), *(keys for _, keys in self.pieces)])

    def take(self, positions: Positions) -> KeyedRows:
        return KeyedRows(list(self._taken(positions)))

    def in_order(self) -> DocumentBatch:
        """All rows in one batch, sorted by key."""
        pieces = sorted(self.pieces, key=lambda piece: piece[1].min())  # However they arrived.
        order = np.argsort(KeyedRows(pieces).keys).tolist()
        return DocumentBatch.concat(batch for batch, _ in pieces).take(order)

    def _taken(self, positions: Positions) -> Iterator[tuple[DocumentBatch, Keys]]:
        starts = np.cumsum([0, *(len(keys) for _, keys in self.pieces[:-1])])
        by_piece = np.split(positions, np.searchsorted(positions, starts[1:]))
        for (batch, keys), start, own in zip(self.pieces, starts, by_piece, strict=True):
            if len(own):
                yield _with_own_origins(batch._picked((own - start).tolist())), keys[own - start]


def weight_of(batch: DocumentBatch) -> int:
    """About how much memory the rows take. It depends on their values alone, as it decides where files are cut."""
    return _BYTES_PER_ROW * len(batch) + _data_bytes(batch._store)


def _data_bytes(whole: Store) -> int:
    store, changed = base_and_changes(whole)
    changes = _pickled_size(changed) if changed else 0
    if isinstance(store, JsonRows):
        return changes + sum(map(len, store.rows))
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


def _joined(batches: Sequence[DocumentBatch]) -> DocumentBatch:
    batch = join(batches)
    if len(batches) > 1 and isinstance(
        base_and_changes(batch._store)[0], ArrowRows
    ):  # Arrow would join its chunks for every take.
        return batch._picked(list(range(len(batch))))
    return batch


def _with_own_origins(batch: DocumentBatch) -> DocumentBatch:
    """Without the files that none of its rows came from, which would multiply with every round."""
    origins, numbers = np.divmod(np.array(batch._places, np.int64), 1 << NUMBER_BITS)
    used, origins = np.unique(origins, return_inverse=True)
    own = tuple(batch._origins[index] for index in used.tolist())
    return _assemble(None, batch._store, {}, own, (origins << NUMBER_BITS | numbers).tolist())
