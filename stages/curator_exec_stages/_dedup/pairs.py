"""The jobs that `matching` plans: pairing rows, and verifying the pairs."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np

from curator_exec_stages._base.exchange import removal, rounds
from curator_exec_stages._base.exchange.groups import POSITION_BITS, Group, Verdicts
from curator_exec_stages._base.exchange.removal import Rows
from curator_exec_stages._base.exchange.runs import Table, read_share, write_run
from curator_exec_stages._base.exchange.shares import Run, Share
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._dedup import buckets
from curator_exec_stages._dedup.chains import MATCH
from curator_exec_stages._dedup.index import Indexed, Matching
from curator_exec_stages._dedup.ngrams import Hashes
from curator_exec_stages._dedup.shingles import Shingles

_NO_MATCH = np.iinfo(np.int64).max
_PAIRS_IN_A_RECORD = 1 << 16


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


def pair(store: Store, share: Share, matching: Matching, bits: int, first_row: int) -> list[Run]:
    """Pair the rows of one range of keys. `bits` tell the groups apart."""
    entries = (table.fields for table in read_share(store, share))
    runs = []
    for pairs in buckets.candidate_pairs(entries, matching.threshold, first_row):
        rows, earlier = pairs.T
        key = removal.addressed_to(earlier if matching.is_verified else rows, bits)
        runs += write_run(store, Table.of(key=key, row=rows, earlier=earlier))
    return runs


def add_shingles(store: Store, group: Group[Indexed], share: Share) -> list[Run]:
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


def verify(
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
