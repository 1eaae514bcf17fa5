"""Stages' counts in the form that a checkpoint keeps with finished work, so that a report can cover a whole job."""

from __future__ import annotations

import pickle
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from curator_exec._model.distribution import Distribution, add_distribution
from curator_exec._worker.messages import StageCounters

_SHORT = 400
_PICKLED = b"\x80"  # No zlib stream begins like this.
_MOST_HELD = 256


def packed(counts: Mapping[str, StageCounters]) -> bytes:
    """The counts as plain values. The time is rounded, so that most small sources give the same bytes."""
    rows = [
        (
            *(
                stage,
                c.tasks_in,
                c.tasks_out,
                c.rows_in,
                c.rows_out,
                c.dropped,
                c.retries,
                round(c.busy_s, 3),
            ),
            *(c.drops, c.metrics, {name: each.state() for name, each in c.distributions.items()}),
        )
        for stage, c in counts.items()
    ]
    data = pickle.dumps(rows, 5)
    return data if len(data) < _SHORT else zlib.compress(data, 1)


class CountsSum:
    """Adds up packed counts, in bounded memory. Equal ones are opened once."""

    def __init__(self, some: Iterable[bytes] = ()) -> None:
        self._held, self._total = Counter(some), defaultdict[str, StageCounters](StageCounters)

    def add(self, data: bytes) -> None:
        """Take in what `packed` gave."""
        self._held[data] += 1
        if len(self._held) > _MOST_HELD:
            self.total()

    def total(self) -> dict[str, StageCounters]:
        """The sums so far, by stage."""
        for data, times in self._held.items():
            opened = data if data.startswith(_PICKLED) else zlib.decompress(data)
            for stage, *figures, states in pickle.loads(opened):
                self._total[stage].add(StageCounters(*figures).times(times))
                for name, state in [*states.items()] * times:
                    add_distribution(self._total[stage].distributions, name, Distribution.restored(state))
        self._held.clear()
        return self._total
