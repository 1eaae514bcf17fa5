"""The base of the stages that cut all rows into new batches without changing their order."""

from __future__ import annotations

import abc
import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from curator_exec_stages._base.exchange.names import expected_rows, part_name
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.rounds import Program
from curator_exec_stages._base.exchange.stage import Emit, GlobalStage, SetAside, Start, Step
from curator_exec_stages._base.exchange.store import Store


@attrs.frozen
class Stretch:
    """One of the equal stretches of the input, which is measured in the unit of its parts' weights.

    Attributes:
        files: The stored batches that it overlaps, each with where the stretch starts from that batch's start.
    """

    name: str
    files: tuple[tuple[str, int], ...]
    num_rows: int


@attrs.define(kw_only=True, slots=False)
class StretchStage(GlobalStage):
    """Its `_emit` gets one `Stretch` after another."""

    _is_base = True
    # A worker's latest file and what it holds. The next stretch probably starts in it.
    _latest: tuple[str, Any] | None = attrs.field(default=None, init=False, repr=False, eq=False)

    @property
    @abc.abstractmethod
    def _stretch_size(self) -> int: ...

    def _steps(self) -> Sequence[type[Step]]:
        return SetAside, Start, Emit

    def _program(self, parts: Sequence[Part]) -> Program[list[Any]]:
        yield []
        filled, size = [part for part in parts if part.weight], self._stretch_size
        starts = list(itertools.accumulate((part.weight for part in filled), initial=0))
        total, rows, stretches = -(-starts[-1] // size), sum(part.size for part in filled), []
        for index, start in enumerate(range(0, starts[-1], size)):
            overlapped = range(
                bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, start + size)
            )
            files = tuple((filled[at].rows, start - starts[at]) for at in overlapped if at < len(filled))
            stretches.append(Stretch(part_name(index, total), files, expected_rows(rows, index, total)))
        return stretches

    def _overlapped(self, store: Store, stretch: Stretch) -> Iterator[tuple[Any, int, int]]:
        """What `_index` saved for each batch, and where the stretch starts and stops from that batch's start."""
        for name, start in stretch.files:
            if self._latest is None or self._latest[0] != name:
                self._latest = name, store.load(name)
            yield self._latest[1], start, start + self._stretch_size
