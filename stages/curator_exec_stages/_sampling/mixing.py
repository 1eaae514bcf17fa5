"""The rounds of a mix: put each source's rows in a random order, and cut it off where it has its amount."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._base.exchange.parts import Part, first_rows, groups_with_first_rows
from curator_exec_stages._base.exchange.rounds import Program, job
from curator_exec_stages._base.exchange.runs import Table, random_keys, write_run
from curator_exec_stages._base.exchange.shares import Run, flat
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._sampling.cutoffs import Selection, find_cutoffs, in_units, is_before

_RECORD_BYTES = 25
_OTHERS_NAMED = 5


@attrs.frozen(kw_only=True, slots=False)
class Measured(Part):
    """A stored batch. Its one file of `keys` holds each row's size, and the index of its source or else -1.

    Attributes:
        totals: The size of each source, in `UNITS`.
        others: Some of the sources that have no share, for a message.
    """

    totals: tuple[int, ...]
    others: tuple[str, ...]


def measured(
    store: Store, batch: DocumentBatch, listed: Sequence[str], names: Sequence[str], numbers: Sequence[Any]
) -> Measured:
    """Store a batch whose rows have these sources and sizes. `listed` are the sources with a share."""
    indices = {source: index for index, source in enumerate(listed)}
    sources, sizes = (
        np.array([indices.get(name, -1) for name in names], np.int32),
        np.array(numbers, np.float64),
    )
    return Measured(
        rows=store.save_rows(batch),
        size=len(batch),
        weight=len(batch) * _RECORD_BYTES,
        keys=(store.save("sizes", (sources, sizes)),),
        totals=tuple(sum(in_units(sizes[sources == index])) for index in range(len(listed))),
        others=tuple(sorted(map(repr, set(names) - indices.keys()))[:_OTHERS_NAMED]),
    )


def sample(
    parts: Sequence[Measured], held: Sequence[int], amounts: Sequence[int], seed: int
) -> Program[list[Selection]]:
    """The program of `Mix`. Each source has `held` in all, and is to give its entry of `amounts`."""
    groups = groups_with_first_rows(parts)
    runs = yield [job(_scatter, group, first_row, len(held), seed) for group, first_row in groups]
    epochs, rests = zip(
        *(divmod(amount, size or 1) for amount, size in zip(amounts, held, strict=True)), strict=True
    )
    befores = itertools.accumulate(held, initial=0)  # Records sort by source first.
    cutoffs = yield from find_cutoffs(flat(runs), list(map(sum, zip(befores, rests, strict=False))))
    return [Selection(part, first_row, cutoffs, epochs) for part, first_row in first_rows(parts)]


def copies_of(task: Selection, sources: NDArray[Any], sizes: NDArray[Any], seed: int) -> NDArray[np.int64]:
    """How often each row of a batch is in the sample."""
    records = _records(sources, sizes, task.first_row, len(task.cutoffs), seed)
    copies = np.zeros(len(sources), np.int64)
    for index, (cutoff, epochs) in enumerate(zip(task.cutoffs, task.epochs, strict=True)):
        own = np.flatnonzero(sources == index)
        copies[own] = epochs + is_before(records.take(own), cutoff)
    return copies


def repeated(batch: DocumentBatch, copies: NDArray[np.int64], most: int) -> Iterator[DocumentBatch]:
    """Each row as often as `copies` says, in batches of at most `most` rows."""
    if (total := int(copies.sum())) == len(batch):
        yield batch
        return
    ends = np.cumsum(copies)
    for start in range(0, total, most):
        yield batch.take(np.searchsorted(ends, np.arange(start, min(start + most, total)), "right").tolist())


def _scatter(
    store: Store, parts: Sequence[Measured], first_row: int, source_count: int, seed: int
) -> list[Run]:
    stored = store.map(store.load, [part.keys[0] for part in parts])
    sources, sizes = map(np.concatenate, zip(*stored, strict=True))
    records = _records(sources, sizes, first_row, source_count, seed)
    return write_run(store, records.take(np.flatnonzero(sources >= 0)))


def _records(
    sources: NDArray[Any], sizes: NDArray[Any], first_row: int, source_count: int, seed: int
) -> Table:
    """Each source has an equal range of keys, over which its rows are spread at random."""
    width = np.uint64((2**64 - 1) // source_count)
    keys = sources.astype(np.uint64) * width + random_keys(first_row, len(sources), b"mix %d" % seed) % width
    rows = np.arange(first_row, first_row + len(sources))
    return Table.of(key=keys, rest=np.zeros(len(rows), np.int8), row=rows, size=sizes)
