"""Fits pieces of given sizes into as few rows as it can, in time linear in the pieces."""

from __future__ import annotations

import bisect
import zlib
from collections.abc import Sequence


class _BySize:
    """Numbered things, filed under their sizes."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._things: dict[int, dict[int, None]] = {}

    def add(self, size: int, thing: int) -> None:
        if size not in self._things:
            bisect.insort(self._sizes, size)
        self._things.setdefault(size, {})[thing] = None

    def remove(self, size: int, thing: int | None = None) -> int:
        """Take out `thing`, or else the latest of that size."""
        things = self._things[size]
        if thing is None:
            thing = things.popitem()[0]
        else:
            del things[thing]
        if not things:
            del self._things[size], self._sizes[bisect.bisect_left(self._sizes, size)]
        return thing

    def at_least(self, size: int) -> int:
        """The nearest size that is filed, or 0."""
        return self._sizes[at] if (at := bisect.bisect_left(self._sizes, size)) < len(self._sizes) else 0

    def at_most(self, size: int) -> int:
        """The nearest size that is filed, or 0."""
        return self._sizes[at - 1] if (at := bisect.bisect_right(self._sizes, size)) else 0


def fitted(sizes: Sequence[int], length: int) -> list[list[int]]:
    """The pieces of each row, in order. The rows are in the order of their first pieces."""
    rows = _best_fit(sizes, length)
    with_gaps = [row for row in rows if sum(sizes[piece] for piece in row) < length]
    # Best fit puts pieces of like size side by side, so in its order the last rows would have nothing to trade for.
    _close_gaps(sorted(with_gaps, key=lambda row: zlib.crc32(b"%d" % row[0])), sizes, length)
    return sorted(sorted(row) for row in rows if row)


def _best_fit(sizes: Sequence[int], length: int) -> list[list[int]]:
    """Each piece, longest first, goes into the row where it leaves the least room."""
    rows: list[list[int]] = []
    by_room = _BySize()
    for piece in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        if room := by_room.at_least(sizes[piece]):
            at = by_room.remove(room)
        else:
            room, at = length, len(rows)
            rows.append([])
        rows[at].append(piece)
        by_room.add(room - sizes[piece], at)
    return rows


def _close_gaps(rows: Sequence[list[int]], sizes: Sequence[int], length: int) -> None:
    """Real text has too few short pieces to fill the gaps that best fit leaves.

    So each row in turn takes pieces from later rows, or trades its own for longer ones. The gaps add up in the last
    rows, which may end up empty.
    """
    later, owners = _BySize(), {piece: row for row in rows for piece in row}
    for piece in owners:
        later.add(sizes[piece], piece)
    for row in filter(None, rows):
        for piece in row:
            later.remove(sizes[piece], piece)
        room = length - sum(sizes[piece] for piece in row)
        while room:
            own = {sizes[piece]: piece for piece in row}
            gain, size = max((later.at_most(size + room) - size, size) for size in (0, *own))
            if gain <= 0:
                break
            row.append(taken := later.remove(size + gain))
            (other := owners[taken]).remove(taken)
            if size:
                row.remove(given := own[size])
                other.append(given)
                owners[given] = other
                later.add(size, given)
            room -= gain
