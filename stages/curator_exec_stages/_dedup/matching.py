"""The rounds that find each duplicate's match.

1. A search pairs rows. Usually each range of keys pairs its own.
2. Unless they are known to be equal, the pairs go to the earlier row's group, which adds that row's shingles.
3. They go on to the later row's group, which verifies them and writes its verdicts.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from curator_exec_stages._base.exchange import removal, rounds
from curator_exec_stages._base.exchange.removal import POSITION_BITS, Group, Pruning, Rows, Verdicts
from curator_exec_stages._base.exchange.rounds import Program
from curator_exec_stages._base.exchange.runs import Run, Share, Table, flat, read_share, write_run
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._dedup import buckets, chains
from curator_exec_stages._dedup.chains import MATCH
from curator_exec_stages._dedup.index import Indexed, Matching, Shingles
from curator_exec_stages._dedup.ngrams import Hashes

# From the groups and the first row after the reference set, to the runs with pairs.
Search = Callable[[Sequence[Group[Any]], Matching, int], Program[list[Run]]]

_NO_MATCH = np.iinfo(np.int64).max
_PAIRS_IN_A_RECORD = 1 << 16


def pairs_by_key(groups: Sequence[Group[Indexed]], matching: Matching, first_row: int) -> Program[list[Run]]:
    """The search of exact and fuzzy dedup."""
    return removal.for_each_key_range(groups, _pair, matching, groups[0].bits, first_row)


def find_duplicates(
    parts: Sequence[Indexed], matching: Matching, search: Search = pairs_by_key
) -> Program[list[Pruning]]:
    """The program of a dedup stage. The parts of the reference set come first."""
    groups = removal.groups_of(parts)
    starts = (
        start for group in groups for part, start in zip(group.parts, group.starts, strict=False) if part.rows
    )
    first_row = next(starts, 0)
    runs = yield from search(groups, matching, first_row)
    if matching.is_verified:
        runs = flat((yield from removal.for_each_group(groups, runs, _add_shingles)).values())
    verified = yield from removal.for_each_group(groups, runs, _verify, matching, first_row)
    verdicts = {index: found for index, (found, _) in verified.items() if found}
    records: dict[int, str] = {}
    if verdicts and matching.id_field is not None:
        records = yield from chains.explain(groups, verdicts, first_row)
    first, *others = removal.prunings(groups, verdicts, records)
    return [attrs.evolve(first, pairs_compared=sum(pairs for _, pairs in verified.values())), *others]


class _GroupShingles:
    """The shingles of a group's rows, by their numbers. A batch's file is read when it is first needed."""

    def __init__(self, store: Store, group: Group[Indexed]) -> None:
        self._store, self._parts, self._starts = store, group.parts, group.starts
        self._read: dict[int, Shingles] = {}

    def __getitem__(self, row: int) -> Hashes:
        at = bisect.bisect_right(self._starts, row) - 1
        if at not in self._read:
            self._read[at] = Shingles(self._store, self._parts[at].shingles)
        return self._read[at][row - self._starts[at]]


def _pair(store: Store, share: Share, matching: Matching, bits: int, first_row: int) -> list[Run]:
    entries = (table.fields for table in read_share(store, share))
    runs = []
    for pairs in buckets.candidate_pairs(entries, matching.threshold, first_row):
        rows, earlier = pairs.T
        key = removal.addressed_to(earlier if matching.is_verified else rows, bits)
        runs += write_run(store, Table.of(key=key, row=rows, earlier=earlier))
    return runs


def _add_shingles(store: Store, group: Group[Indexed], share: Share) -> list[Run]:
    """A record holds pairs for one group, and the shingles of each of their earlier rows once."""
    shingles = _GroupShingles(store, group)
    runs: list[Run] = []
    waiting: list[tuple[Rows, dict[int, bytes]]] = []
    size = 0

    def write() -> list[Run]:
        rows = np.array([pairs[0, 0] for pairs, _ in waiting], np.int64)
        return write_run(store, Table.of(waiting, key=removal.addressed_to(rows, group.bits)))

    for pairs in _by_group(store, share):
        is_local = pairs[0, 0] >> POSITION_BITS == group.index
        sent = {} if is_local else {row: shingles[row].tobytes() for row in np.unique(pairs[:, 1]).tolist()}
        waiting.append((pairs, sent))
        size += pairs.nbytes + sum(map(len, sent.values()))
        if size > rounds.JOB_BYTES // 2:
            runs += write()
            waiting, size = [], 0
    return runs + write()


def _by_group(store: Store, share: Share) -> Iterator[Rows]:
    for table in read_share(store, share):
        pairs = buckets.distinct_pairs(np.stack([table.fields["row"], table.fields["earlier"]], axis=1))
        for own in np.split(pairs, np.flatnonzero(np.diff(pairs[:, 0] >> POSITION_BITS)) + 1):
            yield from (
                own[at : at + _PAIRS_IN_A_RECORD].copy() for at in range(0, len(own), _PAIRS_IN_A_RECORD)
            )


def _verify(
    store: Store, group: Group[Indexed], share: Share, matching: Matching, first_row: int
) -> tuple[Verdicts | None, int]:
    """The verdicts, and how many pairs were compared. A row's match is its earliest candidate that holds."""
    matches = np.empty(group.starts[-1] - group.first_row, MATCH)
    matches["row"] = np.arange(len(matches)) + group.first_row
    matches["earlier"], matches["similarity"] = _NO_MATCH, 1
    shingles, compared = _GroupShingles(store, group), 0
    for table in read_share(store, share):
        if table.values is None:  # These pairs agree in 192 bits of a cryptographic hash.
            np.minimum.at(matches["earlier"], table.fields["row"] - group.first_row, table.fields["earlier"])
        for pairs, sent in table.values or ():
            compared += _compare(pairs, sent, shingles, matches, matching)
    matches["in_reference"] = matches["earlier"] < first_row
    return removal.write_verdicts(store, group, matches[matches["earlier"] != _NO_MATCH]), compared


def _compare(
    pairs: Rows, sent: dict[int, bytes], own: _GroupShingles, matches: Any, matching: Matching
) -> int:
    earliest, similarities, first = matches["earlier"], matches["similarity"], int(matches["row"][0])
    compared = 0
    for row, earlier in pairs[pairs[:, 1] < earliest[pairs[:, 0] - first]].tolist():
        if earlier < earliest[row - first]:
            compared += 1
            other = np.frombuffer(sent[earlier], "<u8") if sent else own[earlier]
            if (similarity := matching.similarity(own[row], other)) >= matching.threshold:
                earliest[row - first], similarities[row - first] = earlier, similarity
    return compared
