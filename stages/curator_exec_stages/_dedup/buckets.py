"""One partition's keys to candidate pairs, in bounded memory and in time linear in the rows.

A row needs only one earlier match. So it is compared with the first and the latest few rows of its bucket,
however large that grows, and only the likeliest become candidates. What a row gets depends on input order
alone: not on batches, partitions or the size of a round.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._dedup import keys, store
from curator_exec_stages._dedup.keys import ENTRY, SKETCH_BITS, Entries
from curator_exec_stages._dedup.plan import Partition, Plan

Rows = NDArray[np.int64]

_EDGE = 16  # How many of a bucket's first rows, and of its latest, a new row is compared with.
_ROUND_ENTRIES = 2_200_000
_COMPARED_AT_ONCE = 1 << 13


def pair_blocks(folder: Path, plan: Plan, partition: Partition, threshold: float) -> Iterator[bytes]:
    """For each segment of the plan, its (row, earlier row) candidates among this partition's keys."""
    least = keys.least_agreement(threshold)
    held = np.empty(0, ENTRY)
    pending: list[Entries] = []
    first = size = 0
    for index in range(len(plan.segments)):
        pending.append(_read_share(folder, plan, index, partition))
        size += len(pending[-1])
        if size < _ROUND_ENTRIES and index + 1 < len(plan.segments):
            continue
        entries = np.concatenate([held, *pending])
        pending.clear()
        entries = entries.take(np.argsort(entries["key"], kind="stable"))
        before, after = _places_in_buckets(entries)
        new = np.flatnonzero((before > 0) & (entries["row"] >= max(plan.starts[first], plan.reference_rows)))
        new = new[np.argsort(entries["row"][new])]
        cuts = np.searchsorted(entries["row"][new], plan.starts[first + 1 : index + 1])
        for own in np.split(new, cuts):
            slices = (own[at : at + _COMPARED_AT_ONCE] for at in range(0, len(own), _COMPARED_AT_ONCE))
            yield b"".join(_likeliest(entries, some, before[some], least).tobytes() for some in slices)
        held = entries[(before < _EDGE) | (after < _EDGE)]
        first, size = index + 1, 0


def candidates(folder: Path, plan: Plan, segment: int) -> Iterator[tuple[int, list[int]]]:
    """Each row of a segment that has candidates, with those candidates; both in input order."""
    pairs = np.frombuffer(b"".join(store.read(folder, name, segment) for name in plan.pairs), "<i8")
    order = np.argsort(pairs[0::2])
    rows, others = pairs[0::2][order], pairs[1::2][order]
    starts = np.flatnonzero(np.diff(rows, prepend=-1)).tolist()
    for start, end in zip(starts, [*starts[1:], len(rows)], strict=False):
        yield int(rows[start]), sorted(set(others[start:end].tolist()))


def _read_share(folder: Path, plan: Plan, segment: int, partition: Partition) -> Entries:
    with store.Blocks(folder, plan.segments[segment].keys) as file:
        # Ranges of keys rarely end together, so the blocks on both borders hold others' keys too.
        start = partition.index * len(file) // partition.total
        stop = min((partition.index + 1) * len(file) // partition.total + 1, len(file))
        entries = np.frombuffer(file.read(start, stop), ENTRY)
    share: Entries = entries[keys.slot_of(entries["key"], partition.total) == partition.index]
    share["row"] += plan.starts[segment]
    return share


def _places_in_buckets(entries: Entries) -> tuple[Rows, Rows]:
    """How many entries with the same key come before each entry, and how many after."""
    opens = np.ones(len(entries), bool)
    opens[1:] = entries["key"][1:] != entries["key"][:-1]
    starts = np.flatnonzero(opens)
    sizes = np.diff(starts, append=len(entries))
    before = np.arange(len(entries)) - np.repeat(starts, sizes)
    return before, np.repeat(sizes, sizes) - before - 1


def _likeliest(entries: Entries, own: Rows, before: Rows, least: int) -> Rows:
    """Pairs for the entries at `own`: the earliest plausible row of the bucket, and the two closest."""
    column = np.arange(min(2 * _EDGE, int(before.max())))
    skipped = np.maximum(before - 2 * _EDGE, 0)[:, None] * (column >= _EDGE)
    others = np.minimum((own - before)[:, None] + column + skipped, own[:, None])
    agreement = np.where(others < own[:, None], SKETCH_BITS, 0).astype(np.int16)
    for half in (entries["low"], entries["high"]):
        agreement -= np.bitwise_count(half[others] ^ half[own, None])
    line = np.arange(len(own))
    picks = [(agreement >= least).argmax(axis=1)]
    scores = [agreement[line, picks[0]]]
    for _ in range(2 if least < SKETCH_BITS else 0):
        agreement[line, picks[-1]] = 0
        picks.append(agreement.argmax(axis=1))
        scores.append(agreement[line, picks[-1]])
    lines, turn = np.nonzero(np.stack(scores, axis=1) >= least)
    later = entries["row"][own[lines]]
    earlier = entries["row"][others[lines, np.stack(picks, axis=1)[lines, turn]]]
    pairs: Rows = np.stack([later, earlier], axis=1)[earlier < later]
    return pairs
