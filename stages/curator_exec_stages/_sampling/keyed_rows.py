"""Whole rows as the records of an exchange, under the digests of their keys."""

from __future__ import annotations

from collections.abc import Sequence

from curator_exec_stages._base.exchange.removal import hashed_entries
from curator_exec_stages._base.exchange.rows import row_weights, taken
from curator_exec_stages._base.exchange.runs import Table, write_run
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._documents.batch import DocumentBatch


def store_keyed_rows(
    store: Store, batch: DocumentBatch, digests: Sequence[bytes | None]
) -> tuple[tuple[str, ...], int]:
    """Store the rows that have a digest, with the fields "key", "low", "row" and "weight". Gives keys and weight."""
    entries = hashed_entries(digests)
    rows = batch if len(entries) == len(batch) else taken(batch, entries["row"])
    weights = row_weights(rows)
    table = Table.of(rows, key=entries["key"], low=entries["low"], row=entries["row"], weight=weights)
    return tuple(run.name for run in write_run(store, table)), int(weights.sum())
