"""Reading a share's records in order. A share that is larger than a job is sorted through files."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from curator_exec import persistence
from curator_exec_stages._base.exchange.runs import Table, share_pieces
from curator_exec_stages._base.exchange.shares import Share
from curator_exec_stages._base.exchange.store import Store, unpickled

_FEWEST_BLOCKS = 8


class _Block(NamedTuple):
    """One of the `total` blocks of a sorted file, with the sort fields of its first record."""

    first: tuple[Any, ...]
    name: str
    number: int
    total: int


def read_sorted(store: Store, share: Share, *order: str) -> Iterator[Table]:
    """A share's records, sorted by "key", then by the fields `order` and then by "row", in pieces that a job can hold."""
    fields, pieces = ("key", *order, "row"), share_pieces(store, share)
    if len(pieces) <= 1:
        yield from (read().sorted(fields) for read in pieces)
        return
    # At most one block of each file is held over, so the blocks shrink as the files get more.
    total = max(len(pieces), _FEWEST_BLOCKS)
    blocks = sorted(
        block for read in pieces for block in _stored(store, read().sorted(fields), fields, total)
    )
    held: list[Table] = []
    for start in range(0, len(blocks), step := total // 4):
        held += store.map(lambda block: _loaded(store, block), blocks[start : start + step])
        table = Table.join(held).sorted(fields)
        held.clear()
        ready = size = len(table)
        if start + step < len(blocks):
            records = table.fields[list(fields)]
            ready = bisect.bisect_right(records, blocks[start + step].first, key=lambda record: record.item())
        if ready < size:
            held.append(table.take(np.arange(ready, size)))
        if ready:
            table = table.take(np.arange(ready))
            yield table


def _stored(store: Store, table: Table, fields: Sequence[str], total: int) -> list[_Block]:
    cuts = np.array_split(np.arange(len(table)), min(total, len(table)))
    name = store.write("sorted", (persistence.dumps(table.take(cut)) for cut in cuts))
    firsts = table.fields[list(fields)][[cut[0] for cut in cuts]].tolist()
    return list(map(_Block, firsts, itertools.repeat(name), itertools.count(), itertools.repeat(len(cuts))))


def _loaded(store: Store, block: _Block) -> Table:
    table: Table = unpickled(block.name, store.read_block(block.name, block.number, block.total))
    return table


class Ranked(NamedTuple):
    """Sorted records, with two numbers for each about the records that have its key.

    Attributes:
        before: How many of those come before it, in this piece or in earlier ones.
        first_rows: The "row" of the first of those.
    """

    table: Table
    before: NDArray[np.int64]
    first_rows: NDArray[np.int64]


def ranked(pieces: Iterable[Table], *rest_of_key: str) -> Iterator[Ranked]:
    """Follows each key through the pieces of `read_sorted`. `rest_of_key` names fields that extend "key"."""
    fields = ["key", *rest_of_key]
    last_key, seen, first_row = None, 0, 0
    for table in pieces:
        before, after = places_in_buckets(*(table.fields[field] for field in fields))
        first_rows = table.fields["row"][np.arange(len(table)) - before]
        if table.fields[fields][0].item() == last_key:
            before[: after[0] + 1] += seen
            first_rows[: after[0] + 1] = first_row
        last_key, seen, first_row = table.fields[fields][-1].item(), before[-1] + 1, first_rows[-1]
        yield Ranked(table, before, first_rows)


def places_in_buckets(*columns: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For sorted records: how many that are equal in all `columns` come before each, and how many after."""
    opens = np.zeros(len(columns[0]), bool)
    opens[0] = True
    for column in columns:
        opens[1:] |= column[1:] != column[:-1]
    starts = np.flatnonzero(opens)
    sizes = np.diff(starts, append=len(opens))
    before = np.arange(len(opens)) - np.repeat(starts, sizes)
    return before, np.repeat(sizes, sizes) - before - 1
