"""The rounds that find where, in the order of their keys, records add up to a given amount.

No row has to be told its fate: each batch makes its records again, and compares them with the cutoff.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.regrouping import ranges_of
from curator_exec_stages._base.exchange.rounds import Program, job
from curator_exec_stages._base.exchange.runs import Table, read_share
from curator_exec_stages._base.exchange.shares import Run, Share
from curator_exec_stages._base.exchange.sorting import read_sorted
from curator_exec_stages._base.exchange.store import Store

# The fields by which records are ordered. They also have a "size".
ORDER = ("key", "rest", "row")
# Sizes are added up as whole numbers of this fraction, since a sum of floats depends on how rows were batched.
UNITS = 10**9
# The `ORDER` of the first record that is not taken, or None if all are.
Cutoff = tuple[Any, ...] | None


@attrs.frozen
class Selection:
    """A stored batch, with the position of its first row among all rows.

    Attributes:
        epochs: For each cutoff, how often all the rows that it is for are taken besides.
    """

    part: Part
    first_row: int
    cutoffs: tuple[Cutoff, ...]
    epochs: tuple[int, ...] = ()

    @property
    def num_rows(self) -> int:
        return self.part.size


def in_units(sizes: NDArray[Any]) -> list[int]:
    """Sizes as they are added up."""
    return [round(size * UNITS) for size in sizes.tolist()]


def find_cutoffs(runs: Sequence[Run], amounts: Sequence[int]) -> Program[tuple[Cutoff, ...]]:
    """For each amount, in `UNITS`, the cutoff before which the sizes come nearest to it."""
    shares = yield from ranges_of(runs)
    starts = list(itertools.accumulate((yield [job(_total, share) for share in shares]), initial=0))
    places = [bisect.bisect_right(starts, amount) - 1 for amount in amounts]
    asked = [(at, amount) for at, amount in zip(places, amounts, strict=True) if at < len(shares)]
    found = yield [job(_cutoff, shares[at], amount - starts[at]) for at, amount in asked]
    cutoffs = dict(zip((amount for _, amount in asked), found, strict=True))
    return tuple(map(cutoffs.get, amounts))


def is_before(records: Table, cutoff: Cutoff) -> NDArray[np.bool_]:
    """Which of the records are taken."""
    before = np.full(len(records), cutoff is None)
    for field, limit in reversed(list(zip(ORDER, cutoff or (), strict=False))):
        column = records.fields[field]
        before = (column < limit) | ((column == limit) & before)
    return before


def _total(store: Store, share: Share) -> int:
    return sum(sum(in_units(table.fields["size"])) for table in read_share(store, share))


def _cutoff(store: Store, share: Share, amount: int) -> Cutoff:
    """The share's sizes add up to more than `amount`, so one record crosses it. It is taken if half of it fits."""
    for table in read_sorted(store, share, "rest"):
        starts = list(itertools.accumulate(in_units(table.fields["size"]), initial=0))
        if amount < starts[-1]:
            at = bisect.bisect_right(starts, amount) - 1
            key, rest, row = table.fields[list(ORDER)][at].item()
            return key, rest, row + (starts[at] + starts[at + 1] <= 2 * amount)
        amount -= starts[-1]
    raise AssertionError
