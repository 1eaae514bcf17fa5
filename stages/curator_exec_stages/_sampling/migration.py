"""The jobs and records that the unfinished runs of release 0.2.0 hold for `LimitPerKey` and `Shuffle`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.reducing import reduce_by_key, reduce_range
from curator_exec_stages._base.exchange.reduction import Reduction
from curator_exec_stages._base.exchange.rounds import Program
from curator_exec_stages._base.exchange.runs import Table
from curator_exec_stages._base.exchange.shares import Run, Share
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._sampling.counting import beyond_first


class KeyedRows(Table):
    """It held a batch and its keys for each form of rows."""

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        table = Table.join([Table.of(batch, key=keys) for batch, keys in state["pieces"]])
        Table.__init__(self, table.fields, table.values)


def _find_excess(parts: Sequence[Part], limit: int) -> Program[list[Any]]:
    return reduce_by_key(parts, Reduction(beyond_first, (limit,), ("low",)))


def _rank(store: Store, share: Share, limit: int, bits: int) -> list[Run]:
    return reduce_range(store, share, Reduction(beyond_first, (limit,), ("low",)), bits)
