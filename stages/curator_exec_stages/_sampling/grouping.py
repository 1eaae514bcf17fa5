"""The rounds of `GroupBy`: rows meet by their key, and are then sorted by the position of their group's first row."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.regrouping import ranges_of
from curator_exec_stages._base.exchange.rounds import Program, job
from curator_exec_stages._base.exchange.runs import Table, write_run
from curator_exec_stages._base.exchange.shares import Run, Share, flat, numbered_runs
from curator_exec_stages._base.exchange.sorting import ranked, read_sorted
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._base.reading import BATCH_BYTES
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._sampling.permuting import KeyRange, key_ranges

_shown = reprlib.Repr()
_shown.maxstring = 100


class Largest(NamedTuple):
    """The largest group found, with its value and the place of its first row in words."""

    weight: int
    rows: int
    value: str
    place: str


def group(parts: Sequence[Part], fields: Sequence[str]) -> Program[tuple[list[KeyRange], Largest | None]]:
    """Tasks whose ranges hold whole groups, and the largest group."""
    shares = yield from ranges_of(numbered_runs(parts))
    spacing = (2**64 - 1) // max(sum(part.size for part in parts), 1)
    results = yield [job(_by_first_row, share, spacing, fields) for share in shares]
    tasks = yield from key_ranges(flat(runs for runs, _ in results), parts)
    return tasks, max((largest for _, largest in results if largest), default=None)


def _by_first_row(
    store: Store, share: Share, spacing: int, fields: Sequence[str]
) -> tuple[list[Run], Largest | None]:
    runs, largest = [], None
    open_weight, open_first = 0, DocumentBatch([])  # Of the group that the piece before ended in.
    for table, before, first_rows in ranked(read_sorted(store, share, "low"), "low"):
        rows, weights = table.fields["row"], table.fields["weight"]
        keys = first_rows.astype(np.uint64) * np.uint64(spacing)
        runs += write_run(store, Table.of(table.values, key=keys, row=rows, weight=weights))
        starts = np.arange(len(table)) - before
        ends = np.cumsum(weights)
        so_far = ends - np.where(starts < 0, -open_weight, (ends - weights)[starts.clip(0)])
        at = int(so_far.argmax())
        if largest is None or so_far[at] > largest.weight:
            first = open_first if starts[at] < 0 else table.values.take([starts[at]])
            value = ", ".join(f"{field}={_shown.repr(first.column(field)[0])}" for field in fields)
            largest = Largest(int(so_far[at]), int(before[at]) + 1, value, first.locate(0))
        open_weight = int(so_far[-1])
        open_first = open_first if starts[-1] < 0 else table.values.take([starts[-1]])
    return runs, largest


def whole_groups(store: Store, share: Share) -> Iterator[tuple[DocumentBatch, list[int]]]:
    """A range's rows in batches that end where a group does, each with the positions at which its groups start."""
    held: list[Table] = []
    for piece in read_sorted(store, share):
        table = Table.join([*held, piece]) if held else piece
        starts = _starts(table)
        befores = (np.cumsum(table.fields["weight"]) - table.fields["weight"])[starts]
        first = 0
        while (last := int(np.searchsorted(befores, befores[first] + BATCH_BYTES))) < len(starts):
            yield (
                table.take(np.arange(starts[first], starts[last])).values,
                [at - starts[first] for at in starts[first:last]],
            )
            first = last
        held = [table.take(np.arange(starts[first], len(table)))]
    for table in held:
        yield table.values, _starts(table)


def _starts(table: Table) -> list[int]:
    return [0, *(np.flatnonzero(table.keys[1:] != table.keys[:-1]) + 1).tolist()]
