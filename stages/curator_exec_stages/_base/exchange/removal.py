"""The workers' part of removing rows: records that are addressed to `groups`, and the verdicts on their rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curator_exec import count_dropped
from curator_exec_stages._base.exchange.groups import POSITION_BITS, Group, Pruning, Verdicts
from curator_exec_stages._base.exchange.runs import Keys, Table, write_run
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._documents.batch import DocumentBatch

Rows = NDArray[np.int64]

# "low" and "high" tell more about the row than its key does: the rest of a hash, or a sketch.
ENTRY = np.dtype([("key", "<u8"), ("row", "<i8"), ("low", "<u8"), ("high", "<u8")])


def addressed_to(rows: Rows, bits: int) -> Keys:
    """Keys that take records to the groups of `rows`."""
    return rows.astype(np.uint64) << np.uint64(64 - POSITION_BITS - bits)


def hashed_entries(digests: Sequence[bytes | None]) -> NDArray[Any]:
    """An entry for each row that has a SHA-256 digest. It holds 192 bits of that."""
    entries = np.frombuffer(b"".join(filter(None, digests)), ENTRY).copy()
    entries["row"] = list(itertools.compress(itertools.count(), digests))
    return entries


def store_entries(store: Store, entries: NDArray[Any]) -> tuple[str, ...]:
    """The value of `Part.keys`."""
    return tuple(run.name for run in write_run(store, Table(entries)))


def write_verdicts(store: Store, group: Group[Any], removed: NDArray[Any]) -> Verdicts | None:
    """Store the group's verdicts, which are sorted by their field "row"."""
    if not len(removed):
        return None
    starts = group.starts
    blocks = np.split(removed.copy(), np.searchsorted(removed["row"], starts[1:-1]))
    for block, start in zip(blocks, starts, strict=False):
        block["row"] -= start
    return Verdicts(store.write("verdicts", (block.tobytes() for block in blocks)), len(blocks))


def read_verdicts(store: Store, task: Pruning, kind: np.dtype[Any]) -> NDArray[Any]:
    """The verdicts on one batch, whose field "row" counts from the start of that batch."""
    if task.verdicts is None:
        return np.empty(0, kind)
    return np.frombuffer(store.read_block(task.verdicts.name, task.index, task.verdicts.blocks), kind)


def dropping(
    batch: DocumentBatch, rows: Rows, reason: str | list[str], values: Iterable[Any] | None = None
) -> DocumentBatch:
    """`batch` less the rows at these positions, which are reported as dropped, each with one of `values`."""
    if not len(rows):
        return batch
    count_dropped(reason, batch._picked(rows.tolist()), values=values)
    keep = np.ones(len(batch), bool)
    keep[rows] = False
    return batch.filter(keep)
