"""Works out from their contents which rows became which, where a stage has built new ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

Contents = frozenset[Hashable]


class Differences(NamedTuple):
    """What became of some rows, by their positions.

    Attributes:
        changed: Each changed row's position before and after.
        dropped: The rows that nothing came of.
        untraced: How many more rows went than came, where it cannot be told which ones went.
    """

    changed: list[tuple[int, int]]
    dropped: list[int]
    untraced: int = 0


def contents(row: Any) -> Contents:
    """A row's fields and values in a form that can be hashed. What is no dictionary counts as a row of one field."""
    items = row.items() if isinstance(row, dict) else [(None, row)]
    return frozenset([(field, value if type(value) is str else (repr(value),)) for field, value in items])


def differences(
    before: Sequence[Contents], after: Sequence[Contents], explained: Counter[Contents] | None = None
) -> Differences:
    """Compare rows with what was made of them. The rows in `explained` are known to have gone, and are used up."""
    gone = _without(before, _without(before, range(len(before)), Counter(after)), explained or Counter())
    new = _without(after, range(len(after)), Counter(before))
    if len(gone) == len(new) or (len(gone) == 1 and new):
        return Differences(list(zip(gone, new, strict=False)), [])
    owners: dict[Hashable, int | None] = {}  # Of each value that only one of the rows has.
    for at in gone:
        owners |= {item: None if item in owners else at for item in before[at]}
    changed = []
    for to in new:
        votes = Counter(owner for item in after[to] if (owner := owners.get(item)) is not None)
        changed += [(min(votes, key=lambda at: (-votes[at], at)), to)] if votes else []
    if len(changed) < len(new):  # A row that is gone may have become one of those that share nothing with it.
        return Differences(changed, [], max(0, len(gone) - len(new)))
    return Differences(changed, sorted(set(gone) - {at for at, _ in changed}))


def _without(rows: Sequence[Contents], positions: Iterable[int], others: Counter[Contents]) -> list[int]:
    left = []
    for at in positions:
        if others[rows[at]]:
            others[rows[at]] -= 1
        else:
            left.append(at)
    return left
