"""Takes a preview's rows from across the input, and reads as little as it can."""

from __future__ import annotations

import collections
import math
from collections.abc import Generator, Sequence
from typing import Any

_SOURCES_SAMPLED = 20  # Each costs a request or two in an object store.


def sample_across(sources: Sequence[Generator[Any, None, None]], rows: int) -> list[Any]:
    """Batches with `rows` rows in all, in input order: an equal share from the start of evenly spaced sources.

    Where those have too few, further sources give theirs, and then the first ones give more.
    """
    share = math.ceil(rows / min(len(sources), _SOURCES_SAMPLED)) if sources else 0
    waiting = collections.deque(_evenly_spaced(len(sources)))
    taken: dict[int, list[Any]] = collections.defaultdict(list)
    leftovers: dict[int, Any] = {}
    try:
        while waiting and rows > 0:
            at, room = waiting.popleft(), min(share, rows)
            while (
                room > 0
                and (batch := leftovers.pop(at) if at in leftovers else next(sources[at], None)) is not None
            ):
                if (size := getattr(batch, "num_rows", 1)) > room and hasattr(batch, "take"):
                    batch, leftovers[at], size = batch.take(range(room)), batch.take(range(room, size)), room
                taken[at].append(batch)
                room, rows = room - size, rows - size
            if room <= 0:
                waiting.append(at)
    finally:
        for source in sources:
            source.close()
    return [batch for at in sorted(taken) for batch in taken[at]]


def _evenly_spaced(count: int) -> list[int]:
    """The numbers below `count`, in an order whose every beginning is spread over their whole range."""
    return sorted(range(count), key=lambda n: (n * (math.sqrt(5) - 1) / 2) % 1)
