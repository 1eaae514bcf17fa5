"""The rounds of `Join`: the input's keys meet the other table's rows, which then go to the batches that they match."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from curator_exec import count
from curator_exec_stages._base.exchange import rounds
from curator_exec_stages._base.exchange.groups import POSITION_BITS
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.regrouping import regroup
from curator_exec_stages._base.exchange.removal import Rows, addressed_to, dropping
from curator_exec_stages._base.exchange.rounds import Program, job
from curator_exec_stages._base.exchange.rows import weight_of
from curator_exec_stages._base.exchange.runs import Table, read_share, write_run
from curator_exec_stages._base.exchange.shares import (
    Run,
    Share,
    bits_to_split,
    flat,
    numbered_runs,
    total_size,
)
from curator_exec_stages._base.exchange.sorting import read_sorted
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._base.reading import BATCH_BYTES
from curator_exec_stages._documents.batch import DocumentBatch, with_store
from curator_exec_stages._documents.changed import Column, base_and_changes, with_changes
from curator_exec_stages._documents.stores import ArrowRows

_POSITION = (1 << POSITION_BITS) - 1
_LARGEST_BATCH = 4 * BATCH_BYTES


@attrs.frozen
class Matched:
    """A stored batch of the input, the share that holds its matches, and the fields that those add."""

    rows: str
    num_rows: int
    share: Share
    added: tuple[str, ...]


def match(
    ours: Sequence[Part], others: Sequence[Part], added: tuple[str, ...], first_only: bool
) -> Program[list[Matched]]:
    """The program of `Join`. A row of the input is numbered by its batch, above its position in that."""
    our_runs = [Run(name, index << POSITION_BITS) for index, part in enumerate(ours) for name in part.keys]
    other_runs, batch_bits = numbered_runs(others), (len(ours) - 1).bit_length()
    bits = bits_to_split(total_size([*our_runs, *other_runs]))
    our_shares = yield from regroup(our_runs, bits)
    other_shares = yield from regroup(other_runs, bits)
    both = [(share, other_shares[at]) for at, share in our_shares.items() if at in other_shares]
    runs = yield [job(_match_range, *shares, batch_bits, first_only) for shares in both]
    shares = yield from regroup(flat(runs), batch_bits)
    nothing = Share((), range(0))
    return [Matched(part.rows, part.size, shares.get(at, nothing), added) for at, part in enumerate(ours)]


def _match_range(store: Store, ours: Share, others: Share, bits: int, first_only: bool) -> list[Run]:
    """Each side is one piece, unless a key is very frequent. Every piece then meets every piece."""
    runs = []
    for other in read_share(store, others):
        other = other.sorted(("key", "low", "row"))
        if first_only:
            keys = other.fields[["key", "low"]]
            other = other.take(np.flatnonzero(np.append(True, keys[1:] != keys[:-1])))
        for entries in read_share(store, ours):
            for rows, places in _pairs(entries.fields, other.fields):
                found = other.take(places)
                columns = {"row": rows, "other": found.fields["row"], "weight": found.fields["weight"]}
                runs += write_run(store, Table.of(found.values, key=addressed_to(rows, bits), **columns))
    return runs


def _pairs(entries: NDArray[Any], others: NDArray[Any]) -> Iterator[tuple[Rows, Rows]]:
    """The rows of `entries` that match, and where in the sorted `others`, as many at a time as a job can hold."""
    keys = np.ascontiguousarray(others["key"])
    starts, stops = (np.searchsorted(keys, entries["key"], side) for side in ("left", "right"))
    befores = np.append(0, np.cumsum(others["weight"]))
    for some in _cuts(befores[stops] - befores[starts], rounds.JOB_BYTES // 2):
        counts = stops[some] - starts[some]
        own = np.repeat(some, counts)
        places = starts[own] + np.arange(len(own)) - np.repeat(np.cumsum(counts) - counts, counts)
        is_equal = entries["low"][own] == others["low"][places]
        yield entries["row"][own[is_equal]], places[is_equal]


def _cuts(weights: NDArray[Any], limit: int) -> list[Rows]:
    """All positions, in stretches whose weights pass `limit` by one at most."""
    stretch = (np.cumsum(weights) - weights) // limit
    return np.split(np.arange(len(weights)), np.flatnonzero(np.diff(stretch)) + 1)


def without_matches(store: Store, task: Matched, batch: DocumentBatch) -> DocumentBatch:
    """`batch` less the rows that have a match."""
    firsts: dict[int, tuple[DocumentBatch, int]] = {}
    for table in read_sorted(store, task.share, "other"):
        for at, row in enumerate((table.fields["row"] & _POSITION).tolist()):
            firsts.setdefault(row, (table.values, at))
    places = (found.locate(at) for found, at in firsts.values())
    return dropping(batch, np.array(list(firsts), np.int64), "has_match", places)


def with_matches(
    store: Store, task: Matched, batch: DocumentBatch, names: Mapping[str, str], *, keep_unmatched: bool
) -> Iterator[DocumentBatch]:
    """Each row with each of its matches, in one batch unless that would be too large. `names` renames their fields."""
    unmatched, done = np.ones(len(batch), bool), 0
    pieces = _matches(store, task, batch)
    first = next(pieces, (np.empty(0, np.int64), DocumentBatch([])))
    last: Any = None
    for (rows, found), following in itertools.pairwise(itertools.chain([first], pieces, [last])):
        unmatched[rows] = False
        stop = len(batch) if following is None else int(following[0][0])
        alone = np.flatnonzero(unmatched[done:stop] & keep_unmatched) + done
        order = np.argsort(listed := np.concatenate([rows, alone]), kind="stable")
        columns = _columns(found, names, np.minimum(order, len(found)).tolist())
        taken, done = batch.take(listed[order].tolist()), stop
        yield with_store(taken, with_changes(taken._store, columns))
    if not keep_unmatched:
        dropping(batch, np.flatnonzero(unmatched), "no_match")
    elif unmatched.any():
        count("rows_without_match", int(unmatched.sum()))


def _matches(store: Store, task: Matched, batch: DocumentBatch) -> Iterator[tuple[Rows, DocumentBatch]]:
    """Positions in `batch`, in order, and the match of each."""
    row_weight = weight_of(batch) // max(len(batch), 1)
    for table in read_sorted(store, task.share, "other"):
        rows = table.fields["row"] & _POSITION
        is_repeat = np.append(False, rows[1:] == rows[:-1])
        for some in _cuts(table.fields["weight"] + is_repeat * row_weight, _LARGEST_BATCH):
            yield rows[some], table.take(some).values


def _columns(found: DocumentBatch, names: Mapping[str, str], places: list[int]) -> dict[str, Column]:
    """The fields of the rows at `places`, with their types. The place after the last row gives nulls."""
    base, changes = base_and_changes(found._store)
    typed = {}
    if isinstance(base, ArrowRows):
        import pyarrow as pa

        from curator_exec_stages._documents.arrow import take_items

        for field in (names.keys() & base.table.schema.names) - changes.keys():
            column = base.table[field]
            typed[field] = take_items(pa.chunked_array([*column.chunks, pa.nulls(1, column.type)]), places)
    rest = (
        found._store.select([field for field in names if field not in typed], ()) if typed else found._store
    )
    rows = [*rest.exact_dicts(), {}]
    return {
        name: typed[field] if field in typed else [rows[at].get(field) for at in places]
        for field, name in names.items()
    }
