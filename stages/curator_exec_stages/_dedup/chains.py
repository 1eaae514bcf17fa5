"""The rounds that name, for the record, the row that each duplicate matched and the row that was kept.

The matched row may have been removed too. So each duplicate asks that row's group for its label, and for how
far along the chain it has got itself. The distance covered doubles with every question.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from curator_exec import persistence
from curator_exec_stages._base.exchange.groups import Group, Verdicts, group_shares
from curator_exec_stages._base.exchange.removal import Rows, addressed_to
from curator_exec_stages._base.exchange.rounds import Program, job, joined_if_small
from curator_exec_stages._base.exchange.runs import Table, read_share, write_run
from curator_exec_stages._base.exchange.shares import Run, Share, flat
from curator_exec_stages._base.exchange.store import Store, size_of
from curator_exec_stages._dedup.index import Indexed
from curator_exec_stages._dedup.record import Explanation

MATCH = np.dtype([("row", "<i8"), ("earlier", "<i8"), ("similarity", "<f8"), ("in_reference", "?")])
_KEPT = -1
_ANSWERS_IN_A_RUN = 1 << 18


@attrs.frozen
class _Chains:
    """One group's duplicates, each with the earliest row of its chain found so far and the labels known."""

    rows: Rows
    similarities: NDArray[np.float64]
    targets: Rows
    matched: list[bytes]
    kept: list[bytes]


class _Progress(NamedTuple):
    """A group's stored `_Chains`, and its open questions or else its finished record."""

    chains: str
    questions: list[Run]
    record: str = ""


def explain(
    groups: Sequence[Group[Indexed]], verdicts: Mapping[int, Verdicts], first_row: int
) -> Program[dict[int, str]]:
    """For each group with verdicts, a file with the `Explanation`s of each of its batches."""
    labels = [size_of(part.labels) for group in groups for part in group.parts]
    return joined_if_small(sum(labels), len(labels), _follow, groups, verdicts, first_row)


def _follow(
    groups: Sequence[Group[Indexed]], verdicts: Mapping[int, Verdicts], first_row: int
) -> Program[dict[int, str]]:
    begun = yield [job(_begin, groups[index], found) for index, found in verdicts.items()]
    progress: dict[int, _Progress] = dict(zip(verdicts, begun, strict=True))
    while asking := [index for index, own in progress.items() if own.questions]:
        asked = yield from group_shares(groups, flat(progress[index].questions for index in asking))
        answers = yield [
            job(_answer, groups[index], share, progress[index].chains if index in progress else "")
            for index, share in asked.items()
        ]
        shares = yield from group_shares(groups, flat(answers))
        advanced = yield [job(_advance, groups[i], shares[i], progress[i].chains, first_row) for i in asking]
        progress.update(zip(asking, advanced, strict=True))
    return {index: own.record for index, own in progress.items()}


def _begin(store: Store, group: Group[Indexed], verdicts: Verdicts) -> _Progress:
    blocks = [np.frombuffer(block, MATCH) for block in store.read(verdicts.name)]
    rows = np.concatenate([block["row"] + start for block, start in zip(blocks, group.starts, strict=False)])
    matches = np.concatenate(blocks)
    chains = _Chains(rows, matches["similarity"], matches["earlier"], [b""] * len(rows), [b""] * len(rows))
    return _ask(store, group, chains)


def _ask(store: Store, group: Group[Indexed], chains: _Chains) -> _Progress:
    is_open = np.array([not label for label in chains.kept])
    targets = chains.targets[is_open]
    questions = Table.of(key=addressed_to(targets, group.bits), row=chains.rows[is_open], target=targets)
    return _Progress(store.save("chains", chains), write_run(store, questions))


def _answer(store: Store, group: Group[Indexed], share: Share, stored: str) -> list[Run]:
    runs: list[Run] = []
    labels: list[bytes] = []
    onward = np.full(group.starts[-1] - group.first_row, _KEPT)
    if stored:
        chains: _Chains = store.load(stored)
        onward[chains.rows - group.first_row] = chains.targets
    for table in read_share(store, share):
        labels = labels or _labels(store, group)
        for start in range(0, len(table.fields), _ANSWERS_IN_A_RUN):
            questions = table.fields[start : start + _ANSWERS_IN_A_RUN]
            rows, places = questions["row"], questions["target"] - group.first_row
            found = [labels[place] for place in places.tolist()]
            runs += write_run(
                store, Table.of(found, key=addressed_to(rows, group.bits), row=rows, onward=onward[places])
            )
    return runs


def _advance(store: Store, group: Group[Indexed], share: Share, stored: str, first_row: int) -> _Progress:
    chains: _Chains = store.load(stored)
    for table in read_share(store, share):
        places = np.searchsorted(chains.rows, table.fields["row"]).tolist()
        for place, onward, label in zip(places, table.fields["onward"].tolist(), table.values, strict=True):
            chains.matched[place] = chains.matched[place] or label
            if onward == _KEPT:
                chains.kept[place] = label
            else:
                chains.targets[place] = onward
    progress = _ask(store, group, chains)
    return (
        progress if progress.questions else progress._replace(record=_record(store, group, chains, first_row))
    )


def _record(store: Store, group: Group[Indexed], chains: _Chains, first_row: int) -> str:
    labels = _labels(store, group)
    removed = [labels[place] for place in (chains.rows - group.first_row).tolist()]
    columns: Any = (
        chains.matched,
        chains.kept,
        chains.similarities.tolist(),
        (chains.targets < first_row).tolist(),
    )
    lines = list(map(Explanation, removed, *columns))
    cuts = itertools.pairwise(np.searchsorted(chains.rows, group.starts).tolist())
    return store.write("record", (persistence.dumps(lines[start:stop]) for start, stop in cuts))


def _labels(store: Store, group: Group[Indexed]) -> list[bytes]:
    return list(itertools.chain.from_iterable(store.map(store.load, [part.labels for part in group.parts])))
