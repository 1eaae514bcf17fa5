"""Finds the candidate pairs in one range of keys, in bounded memory and in linear time.

A row needs only one earlier match. So it is compared with the first and the latest few rows of its bucket,
however large that grows, and only the likeliest become candidates. What a row gets depends on input order
alone: not on batches, ranges or how much is read at once.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from curator_exec_stages._base.exchange.removal import ENTRY, Rows
from curator_exec_stages._base.exchange.runs import sorting_order
from curator_exec_stages._base.exchange.sorting import places_in_buckets
from curator_exec_stages._dedup.bands import SKETCH_BITS, Entries, least_agreement

_EDGE = 16  # How many of a bucket's first rows, and of its latest, a new row is compared with.
_COMPARED_AT_ONCE = 1 << 13
_PAIRED_AT_ONCE = 1 << 20


def candidate_pairs(pieces: Iterable[Entries], threshold: float, first_row: int) -> Iterator[Rows]:
    """Arrays of (row, earlier row). Rows before `first_row` are the reference set's, and need no candidates."""
    least = least_agreement(threshold)
    held = np.empty(0, ENTRY)
    for piece in pieces:
        entries = np.concatenate([held, piece], dtype=ENTRY)
        order = sorting_order(entries["key"])
        entries = entries.take(order)
        before, after = places_in_buckets(entries["key"])
        new = np.flatnonzero((before > 0) & (order >= len(held)) & (entries["row"] >= first_row))
        for part in _slices(new, _PAIRED_AT_ONCE):
            # A slice costs as much as its largest bucket, and most buckets are small.
            part = part[np.argsort(np.minimum(before[part], 2 * _EDGE).astype(np.uint8), kind="stable")]
            found = [_likeliest(entries, own, before[own], least) for own in _slices(part, _COMPARED_AT_ONCE)]
            yield distinct_pairs(np.concatenate(found))
        held = entries[(before < _EDGE) | (after < _EDGE)]


def distinct_pairs(pairs: Rows) -> Rows:
    """Each pair once, sorted by its row and then by the earlier one."""
    pairs = pairs[np.lexsort(pairs.T[::-1])]
    return pairs[np.diff(pairs, axis=0, prepend=-1).any(axis=1)]


def _slices(positions: Rows, size: int) -> Iterator[Rows]:
    return (positions[at : at + size] for at in range(0, len(positions), size))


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
