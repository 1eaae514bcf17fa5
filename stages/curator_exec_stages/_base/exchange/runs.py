"""Tables of records, and the files that hold them. `regrouping` plans which job reads which."""

from __future__ import annotations

import functools
import hashlib
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from curator_exec import persistence
from curator_exec_stages._base.exchange import rounds, rows, shares
from curator_exec_stages._base.exchange.shares import Run, Share
from curator_exec_stages._base.exchange.store import Extent, Store, unpickled
from curator_exec_stages._documents.batch import DocumentBatch

Keys = NDArray[np.uint64]
Positions = NDArray[np.intp]


@attrs.frozen
class Table:
    """What an exchange carries: a structured array with the field "key", and perhaps an object or a row for each.

    Attributes:
        values: A list, a `DocumentBatch` or None.
    """

    fields: NDArray[Any]
    values: Any = None

    @classmethod
    def of(cls, values: Any = None, /, **columns: NDArray[Any]) -> Table:
        types = [(name, column.dtype) for name, column in columns.items()]
        fields = np.empty(len(columns[types[0][0]]), types)
        for name, column in columns.items():
            fields[name] = column
        return cls(fields, values)

    def __len__(self) -> int:
        return len(self.fields)

    @property
    def keys(self) -> Keys:
        return self.fields["key"]

    def take(self, positions: Positions) -> Table:
        fields, values = self.fields.take(positions), self.values
        if isinstance(values, DocumentBatch):
            return Table(fields, rows.taken(values, positions))
        return Table(fields, values and [values[at] for at in positions.tolist()])

    def sorted(self, fields: Sequence[str]) -> Table:
        """In the order of these fields. Records mostly arrive in the order of all but the first, which spares a sort."""
        order = sorting_order(self.fields[fields[0]])
        tied = np.arange(len(order) - 1)
        for field in fields:
            earlier, later = self.fields[field][order[tied]], self.fields[field][order[tied + 1]]
            if (earlier > later).any():
                return self.take(np.lexsort([self.fields[field] for field in reversed(fields)]))
            tied = tied[earlier == later]
        return self.take(order)

    @staticmethod
    def join(pieces: Sequence[Table]) -> Table:
        fields = np.concatenate([piece.fields for piece in pieces], dtype=pieces[0].fields.dtype)
        if isinstance(pieces[0].values, DocumentBatch):
            return Table(fields, rows.joined([piece.values for piece in pieces]))
        return Table(fields, pieces[0].values and [value for piece in pieces for value in piece.values])


def mix(values: Keys) -> Keys:
    """Scramble `values` one to one, with SplitMix64's finalizer."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def sorting_order(keys: Keys) -> Positions:
    """A stable `argsort`. NumPy sorts numbers far faster than positions, so each position rides in its key's last bits."""
    last_bits = np.uint64((1 << len(keys).bit_length()) - 1)
    packed = keys & ~last_bits
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    order = (packed & last_bits).view(np.intp)
    nearly_sorted = keys[order]
    if (nearly_sorted[1:] < nearly_sorted[:-1]).any():
        return order[np.argsort(nearly_sorted, kind="stable")]
    return order


def random_keys(first_row: int, count: int, seed: bytes) -> Keys:
    """Keys for consecutive rows. Every step from a row's number to its key can be undone, so no two are equal."""
    keys = np.arange(first_row, first_row + count, dtype=np.uint64)
    for salt in np.frombuffer(hashlib.sha256(seed).digest(), "<u8"):
        keys = mix(keys + salt)
    return keys


def write_run(store: Store, records: Table | Iterable[Table], depth: int = 0) -> list[Run]:
    """Store records whose keys agree in their first `depth` bits. Returns the run, unless there are none."""
    blocks: list[list[Table]] = [[] for _ in range(1 << shares.FAN_BITS)]
    for table in [records] if isinstance(records, Table) else records:
        numbers = ((table.keys << np.uint64(depth)) >> np.uint64(64 - shares.FAN_BITS)).astype(np.uint8)
        order, ends = np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum().tolist()
        for pieces, start, end in zip(blocks, [0, *ends], ends, strict=False):
            if start < end:
                pieces.append(table.take(order[start:end]))
    if not any(blocks):
        return []
    return [Run(store.write("run", (_packed(blocks.pop(0)) for _ in range(len(blocks)))))]


def _packed(pieces: Sequence[Table]) -> bytes:
    """A block. Plain fields are a pair of their types and their bytes, which is far quicker than a pickled table."""
    if not pieces:
        return b""
    table = Table.join(pieces) if pieces[1:] else pieces[0]
    if table.values is None:
        return pickle.dumps((_described(table.fields.dtype), table.fields.tobytes()), 5)
    return persistence.dumps(table)


@functools.cache
def _described(kind: np.dtype[Any]) -> tuple[Any, ...]:
    return tuple(kind.descr)


def _unpacked(name: str, blocks: Iterable[memoryview]) -> list[Table]:
    found = [unpickled(name, block) for block in blocks if block]
    if found and isinstance(found[0], tuple):
        return [Table(np.frombuffer(bytearray().join(data for _, data in found), list(found[0][0])))]
    return found


def read_share(store: Store, share: Share) -> Iterator[Table]:
    """A share's records, in the order of its runs, in pieces that a job can hold."""
    return (read() for read in share_pieces(store, share))


def read_whole(store: Store, names: Iterable[str]) -> Iterator[Table]:
    """All records of these runs, as `read_share` gives them."""
    return read_share(store, Share(tuple(map(Run, names)), range(1 << shares.FAN_BITS)))


def share_pieces(store: Store, share: Share) -> list[Callable[[], Table]]:
    """For each piece of `read_share`, a function that reads it."""
    extents = store.map(lambda run: store.locate(run.name, share.blocks, 1 << shares.FAN_BITS), share.runs)
    pieces: list[list[tuple[Run, Extent]]] = []
    room = 0.0
    for run, extent in zip(share.runs, extents, strict=True):
        if extent.size > room:
            pieces.append([])
            room = (
                1.25 * rounds.JOB_BYTES
            )  # The slack keeps a share that is a little over the average in one piece.
        if extent.size:
            pieces[-1].append((run, extent))
            room = max(room - extent.size, 0)
    return [functools.partial(_read_extents, store, piece) for piece in pieces]


def _read_extents(store: Store, extents: Sequence[tuple[Run, Extent]]) -> Table:
    def read(item: tuple[Run, Extent]) -> list[Table]:
        pieces = _unpacked(item[0].name, store.fetch(item[1]))
        for piece in pieces if item[0].first_row else ():
            piece.fields["row"] += item[0].first_row
        return pieces

    return Table.join(list(itertools.chain.from_iterable(store.map(read, extents))))
