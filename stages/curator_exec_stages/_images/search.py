"""Finding the hashes that differ in few bits, without comparing all pairs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._images.hashing import coarse, distance

_BITS = 64
_SORT_COST = 12  # Sorting one hash costs about as much as this many comparisons.


def near_duplicates(
    hashes: Sequence[bytes], max_distance: int, confirm: Callable[[int, int], bool] = lambda copy, kept: True
) -> Iterator[tuple[int, int, int]]:
    """(position, position of the nearest kept hash, their distance) for each hash that is not kept.

    A hash is kept unless an earlier, kept one lies within `max_distance` and `confirm` agrees, given their
    positions. So a chain of small differences never joins images that are far apart.
    """
    values = np.fromiter(map(coarse, hashes), np.uint64, len(hashes))
    distinct, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    pairs = close_pairs(distinct, max_distance, Plan.for_total(len(distinct), max_distance).masks())
    pairs = np.concatenate([pairs, pairs[:, ::-1]])
    pairs = pairs[np.argsort(pairs[:, 0])]
    starts = np.searchsorted(pairs[:, 0], np.arange(len(distinct) + 1))
    kept: dict[int, list[int]] = {}
    for position in np.flatnonzero(((sizes > 1) | (np.diff(starts) > 0))[groups]).tolist():
        group = int(groups[position])
        around = [group, *pairs[starts[group] : starts[group + 1], 1].tolist()]
        rivals = ((distance(hashes[position], hashes[k]), k) for g in around for k in kept.get(g, ()))
        apart, nearest = min(
            (rival for rival in rivals if rival[0] <= max_distance and confirm(position, rival[1])),
            default=(max_distance + 1, position),
        )
        if apart <= max_distance:
            yield position, nearest, apart
        else:
            kept.setdefault(group, []).append(position)


def close_pairs(hashes: NDArray[np.uint64], max_distance: int, masks: Iterable[int]) -> NDArray[np.intp]:
    """The pairs of positions of the distinct `hashes` that are within `max_distance` bits and equal under some mask."""
    total = len(hashes)
    codes = np.empty(0, np.intp)
    for mask in masks if total > 1 else ():
        keys = hashes & np.uint64(mask)
        order = np.argsort(keys)
        keys, ordered, found = keys[order], hashes[order], [codes]
        left, gap = np.flatnonzero(keys[1:] == keys[:-1]), 1
        while len(left):
            close = left[np.bitwise_count(ordered[left] ^ ordered[left + gap]) <= max_distance]
            one, other = order[close], order[close + gap]
            found.append(np.maximum(one, other) * total + np.minimum(one, other))
            gap += 1
            left = left[: np.searchsorted(left, total - gap)]
            left = left[keys[left] == keys[left + gap]]
        codes = np.unique(np.concatenate(found))
    return np.column_stack(np.divmod(codes, total or 1))


def lowest_joined(total: int, one: NDArray[np.intp], other: NDArray[np.intp]) -> NDArray[np.intp]:
    """For each of `total` positions, the lowest that it is joined to by a chain of the pairs (`one`, `other`)."""
    roots = np.arange(total)
    while (apart := roots[one] != roots[other]).any():
        one, other = roots[one[apart]], roots[other[apart]]
        np.minimum.at(roots, np.maximum(one, other), np.minimum(one, other))
        while ((above := roots[roots]) != roots).any():
            roots = above
    return roots


class Plan(NamedTuple):
    """Cut into `max_distance + agreeing` blocks, two hashes within `max_distance` bits agree in `agreeing` of them."""

    max_distance: int
    agreeing: int

    @classmethod
    def for_total(cls, total: int, max_distance: int) -> Self:
        """The cheapest plan for `total` hashes. More agreeing blocks mean more sorts, and fewer chance matches."""

        def cost(n: int) -> float:
            chance = 2 ** (-_BITS * n / (max_distance + n))
            return float(math.comb(max_distance + n, n) * (_SORT_COST + total / 2 * chance))

        return cls(max_distance, min(range(1, 6), key=cost))

    @property
    def first_blocks(self) -> list[int]:
        """The blocks with which a mask can start."""
        return self._blocks()[: self.max_distance + 1]

    def masks(self, first_block: int | None = None) -> Iterator[int]:
        """Masks such that any two close hashes are equal under at least one; or those that start with one block."""
        combinations = itertools.combinations(self._blocks(), self.agreeing)
        return (sum(blocks) for blocks in combinations if first_block in (None, blocks[0]))

    def _blocks(self) -> list[int]:
        count = self.max_distance + self.agreeing
        return [sum(1 << bit for bit in range(start, _BITS, count)) for start in range(count)]
