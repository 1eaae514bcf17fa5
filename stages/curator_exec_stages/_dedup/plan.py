"""The small tasks that cross the barriers, and the plan that numbers every row in input order."""

from __future__ import annotations

import bisect
import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import attrs

from curator_exec_stages._dedup import store


@attrs.frozen
class Segment:
    """A run of one batch's rows, and the files that describe them. A file that is not needed is ""."""

    size: int
    entries: int
    keys: str
    shingles: str
    labels: str


@attrs.frozen
class Part:
    """One indexed batch. It holds no position and no run id, so a checkpoint can keep it.

    Attributes:
        rows: The file with the batch itself; "" for the reference set, whose rows are not passed on.
        has_field: Whether any row has the text field, even as null.
    """

    rows: str
    segments: tuple[Segment, ...]
    has_field: bool

    @property
    def num_rows(self) -> int:
        return sum(segment.size for segment in self.segments) if self.rows else 0


@attrs.frozen
class Partition:
    """One range of keys. `pairs` is the file with its candidate pairs, once they are found."""

    plan: str
    index: int
    total: int
    pairs: str = ""
    num_rows = 0


@attrs.frozen
class Removal:
    """A batch to be read back without its duplicates. `segments` are its places in the plan."""

    plan: str
    rows: str
    segments: tuple[int, ...]
    num_rows: int


class Plan:
    """Every part in input order, the reference set first. A row's number is its place in that order."""

    def __init__(self, parts: Sequence[Part], pairs: Sequence[str] = ()) -> None:
        self.parts = parts
        self.pairs = pairs
        self.segments = [segment for part in parts for segment in part.segments]
        self.starts = [0, *itertools.accumulate(segment.size for segment in self.segments)]
        self.reference_rows = self.starts[-1] - sum(part.num_rows for part in parts)

    def find(self, row: int) -> tuple[Segment, int]:
        """The segment that holds row number `row`, and the row's place in it."""
        index = bisect.bisect_right(self.starts, row) - 1
        return self.segments[index], row - self.starts[index]

    def save(self, folder: Path) -> str:
        content = [[attrs.astuple(part) for part in self.parts], self.pairs]
        return store.write(folder, "plan", [json.dumps(content).encode()])

    @classmethod
    def load(cls, folder: Path, name: str) -> Plan:
        parts, pairs = json.loads(store.read(folder, name))
        return cls([Part(rows, tuple(Segment(*s) for s in some), has) for rows, some, has in parts], pairs)


class Match(NamedTuple):
    """A row to remove and the earlier row that it duplicates, by number."""

    row: int
    earlier: int
    similarity: float


class RowFiles:
    """Reads any row's block from one kind of file, keeping the latest few files open."""

    _OPEN_AT_ONCE = 64

    def __init__(self, folder: Path, plan: Plan, file_of: Callable[[Segment], str]) -> None:
        self._folder, self._plan, self._file_of = folder, plan, file_of
        self._open: dict[str, store.Blocks] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._open.values():
            file.close()

    def read(self, row: int) -> bytes:
        segment, place = self._plan.find(row)
        name = self._file_of(segment)
        file = self._open[name] = (
            self._open.pop(name) if name in self._open else store.Blocks(self._folder, name)
        )
        if len(self._open) > self._OPEN_AT_ONCE:
            self._open.pop(next(iter(self._open))).close()
        return file.read(place, place + 1)
