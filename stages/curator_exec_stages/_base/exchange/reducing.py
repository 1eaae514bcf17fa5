"""The rounds of a `ReducingStage`: records go to their keys' ranges, and the reducer's answers go back to their rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from curator_exec_stages._base.exchange import removal
from curator_exec_stages._base.exchange.groups import (
    Group,
    Pruning,
    Verdicts,
    for_each_group,
    for_each_key_range,
    groups_of,
    prunings,
)
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.reduction import Reduction
from curator_exec_stages._base.exchange.rounds import Program
from curator_exec_stages._base.exchange.runs import Table, read_share, write_run
from curator_exec_stages._base.exchange.shares import Run, Share
from curator_exec_stages._base.exchange.sorting import read_sorted
from curator_exec_stages._base.exchange.store import Store


def reduce_by_key(parts: Sequence[Part], reduction: Reduction) -> Program[list[Pruning]]:
    """A task for each stored batch, with the answers for its rows."""
    groups = groups_of(parts)
    runs = yield from for_each_key_range(groups, reduce_range, reduction, groups[0].bits)
    verdicts = yield from for_each_group(groups, runs, _collect)
    return list(prunings(groups, verdicts, {}))


def reduce_range(store: Store, share: Share, reduction: Reduction, bits: int) -> list[Run]:
    """The job for one range of keys. `bits` tell the groups of batches apart."""
    runs = []
    for answers in reduction.reducer(read_sorted(store, share, *reduction.order), *reduction.arguments):
        runs += write_run(store, Table.of(key=removal.addressed_to(answers["row"], bits), **answers))
    return runs


def _collect(store: Store, group: Group[Part], share: Share) -> Verdicts | None:
    if not (tables := list(read_share(store, share))):
        return None
    fields: Any = Table.join(tables).fields
    answers = Table.of(**{name: fields[name] for name in fields.dtype.names if name != "key"}).fields
    return removal.write_verdicts(store, group, answers[np.argsort(answers["row"], kind="stable")])
