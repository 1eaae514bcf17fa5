"""Regrouping records by a 64-bit key: a radix partition over files.

A run is a file whose 64 blocks hold the records of 64 equal ranges of keys. No job reads from more than 64
runs while there are more than that: runs are first merged, 64 at a time, into runs over narrower ranges. So a
round makes a bounded number of requests per file, and the number of rounds grows as the logarithm of the data.

Records with equal keys stay in the order of their runs. A job never holds more than about `JOB_BYTES`, however
many records share a key.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from curator_exec import persistence
from curator_exec_stages._base.exchange import rounds, rows
from curator_exec_stages._base.exchange.parts import Part, first_rows
from curator_exec_stages._base.exchange.rounds import Program, job
from curator_exec_stages._base.exchange.store import Extent, Store, size_of, unpickled
from curator_exec_stages._documents.batch import DocumentBatch

Keys = NDArray[np.uint64]
Positions = NDArray[np.intp]

FAN_BITS = 6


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


class Run(NamedTuple):
    """A file of records.

    Attributes:
        first_row: Added to the field "row" on reading: a batch is stored before its position is known.
    """

    name: str
    first_row: int = 0


class Share(NamedTuple):
    """One range of keys: these blocks of each of these runs."""

    runs: tuple[Run, ...]
    blocks: range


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


def bits_to_split(size: int, limit: int | None = None) -> int:
    """How often `size` must be halved to be within `limit`, which by default is a job's."""
    return max((size - 1) // (limit or rounds.JOB_BYTES), 0).bit_length()


def numbered_runs(parts: Sequence[Part]) -> list[Run]:
    """The runs with the keys of `parts`. When they are read, "row" is a position among all rows."""
    return [Run(name, first_row) for part, first_row in first_rows(parts) for name in part.keys]


def total_size(runs: Iterable[Run]) -> int:
    """The bytes in these runs."""
    return sum(size_of(run.name) for run in runs)


def write_run(store: Store, records: Table, depth: int = 0) -> list[Run]:
    """Store records whose keys agree in their first `depth` bits. Returns the run, unless there are none."""
    if not len(keys := records.keys):
        return []
    block = ((keys << np.uint64(depth)) >> np.uint64(64 - FAN_BITS)).astype(np.uint8)
    ends = np.cumsum(np.bincount(block, minlength=1 << FAN_BITS))
    by_block = np.split(np.argsort(block, kind="stable"), ends[:-1])
    blocks = (persistence.dumps(records.take(at)) if len(at) else b"" for at in by_block)
    return [Run(store.write("run", blocks))]


def read_share(store: Store, share: Share) -> Iterator[Table]:
    """A share's records, in the order of its runs, in pieces that a job can hold."""
    return (read() for read in share_pieces(store, share))


def read_whole(store: Store, names: Iterable[str]) -> Iterator[Table]:
    """All records of these runs, as `read_share` gives them."""
    return read_share(store, Share(tuple(map(Run, names)), range(1 << FAN_BITS)))


def share_pieces(store: Store, share: Share) -> list[Callable[[], Table]]:
    """For each piece of `read_share`, a function that reads it."""
    extents = store.map(lambda run: store.locate(run.name, share.blocks, 1 << FAN_BITS), share.runs)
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
        pieces = [unpickled(item[0].name, block) for block in store.fetch(item[1]) if block]
        for piece in pieces if item[0].first_row else ():
            piece.fields["row"] += item[0].first_row
        return pieces

    return Table.join(list(itertools.chain.from_iterable(store.map(read, extents))))


def ranges_of(runs: Sequence[Run]) -> Program[list[Share]]:
    """The records of `runs` in ranges of keys, in order. A job can hold one, unless the keys are uneven."""
    return list((yield from regroup(runs, bits_to_split(total_size(runs)))).values())


def regroup(runs: Sequence[Run], bits: int) -> Program[dict[int, Share]]:
    """The share of each range of keys that agree in their first `bits`, by those bits and in their order.

    A range that is known to be empty is left out.
    """
    shares: dict[int, Share] = {}
    # By (depth, prefix): the runs whose keys all start with those `depth` bits.
    ranges = {(0, 0): list(runs)}
    while ranges:
        merges: list[tuple[int, int, Share]] = []
        for (depth, prefix), own in ranges.items():
            left = bits - depth
            if not left or (left <= FAN_BITS and len(own) <= 1 << FAN_BITS):
                shares.update(_split(own, prefix, left) if own else ())
                continue
            groups = [own[at : at + (1 << FAN_BITS)] for at in range(0, len(own), 1 << FAN_BITS)]
            split = bits_to_split(max(map(total_size, groups), default=0))
            if len(groups) == 1:  # Few runs, and too many ranges for their blocks.
                split = max(split, left - FAN_BITS)
            split = min(split, left, FAN_BITS)
            merges += [(depth + split, *part) for group in groups for part in _split(group, prefix, split)]
        merged = yield [job(_merge, share, depth) for depth, _, share in merges]
        ranges = defaultdict(list)
        for (depth, prefix, _), new in zip(merges, merged, strict=True):
            ranges[depth, prefix] += new
    return dict(sorted(shares.items()))


def flat(results: Iterable[Iterable[Run]]) -> list[Run]:
    """The runs that a round's jobs wrote, in order."""
    return list(itertools.chain.from_iterable(results))


def _split(runs: Sequence[Run], prefix: int, bits: int) -> Iterator[tuple[int, Share]]:
    shared, width = tuple(runs), 1 << (FAN_BITS - bits)
    for index in range(1 << bits):
        yield prefix << bits | index, Share(shared, range(index * width, (index + 1) * width))


def _merge(store: Store, share: Share, depth: int) -> list[Run]:
    return flat(write_run(store, records, depth) for records in read_share(store, share))
