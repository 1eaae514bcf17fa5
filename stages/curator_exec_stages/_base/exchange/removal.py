"""What the stages that remove rows share: they number every row, and send verdicts back to its batch.

A row's number is its group's index, above its position in the group. Numbers sort in input order, and a record
reaches a row's group without any table of positions.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from curator_exec import count_dropped
from curator_exec_stages._base.exchange.parts import P, grouped
from curator_exec_stages._base.exchange.rounds import Program, job
from curator_exec_stages._base.exchange.runs import (
    Keys,
    Run,
    Share,
    Table,
    flat,
    ranges_of,
    regroup,
    write_run,
)
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._documents.batch import DocumentBatch

Rows = NDArray[np.int64]

POSITION_BITS = 40
# "low" and "high" tell more about the row than its key does: the rest of a hash, or a sketch.
ENTRY = np.dtype([("key", "<u8"), ("row", "<i8"), ("low", "<u8"), ("high", "<u8")])


@attrs.frozen
class Group(Generic[P]):
    """Consecutive batches, whose rows one job decides on.

    Attributes:
        bits: How many bits tell the groups apart.
    """

    index: int
    bits: int
    parts: tuple[P, ...]

    @property
    def first_row(self) -> int:
        return self.index << POSITION_BITS

    @property
    def starts(self) -> list[int]:
        """The number of each part's first row, and the number after the last row."""
        return list(itertools.accumulate((part.size for part in self.parts), initial=self.first_row))


class Verdicts(NamedTuple):
    """The file that says which rows of a group go: one block for each batch."""

    name: str
    blocks: int


@attrs.frozen
class Pruning:
    """A batch to be read back, less the rows in block `index` of its group's `verdicts`, if there are any.

    Attributes:
        record: The file that explains the verdicts, if the step keeps one.
        pairs_compared: For the report. One task carries the count of all rounds.
    """

    rows: str
    num_rows: int
    group: int
    index: int
    verdicts: Verdicts | None
    record: str = ""
    pairs_compared: int = 0

    def removed(self, store: Store, kind: np.dtype[Any]) -> NDArray[Any]:
        """The verdicts, whose field "row" counts from the start of the batch."""
        if self.verdicts is None:
            return np.empty(0, kind)
        return np.frombuffer(store.read_block(self.verdicts.name, self.index, self.verdicts.blocks), kind)


def groups_of(parts: Sequence[P]) -> list[Group[P]]:
    """All parts, in groups."""
    groups = list(grouped(parts))
    return [Group(index, (len(groups) - 1).bit_length(), some) for index, some in enumerate(groups)]


def addressed_to(rows: Rows, bits: int) -> Keys:
    """Keys that take records to the groups of `rows`."""
    return rows.astype(np.uint64) << np.uint64(64 - POSITION_BITS - bits)


def hashed_entries(digests: Sequence[bytes | None]) -> NDArray[Any]:
    """An entry for each row that has a SHA-256 digest. It holds 192 bits of that."""
    entries = np.frombuffer(b"".join(filter(None, digests)), ENTRY).copy()
    entries["row"] = list(itertools.compress(itertools.count(), digests))
    return entries


def store_entries(store: Store, entries: NDArray[Any]) -> tuple[str, ...]:
    """The value of `Part.keys`."""
    return tuple(run.name for run in write_run(store, Table(entries)))


def key_runs(groups: Sequence[Group[Any]]) -> list[Run]:
    """The runs in `Part.keys`, each with the number of its batch's first row."""
    return [
        Run(name, start)
        for group in groups
        for part, start in zip(group.parts, group.starts, strict=False)
        for name in part.keys
    ]


def for_each_key_range(
    groups: Sequence[Group[Any]], function: Callable[..., list[Run]], *arguments: Any
) -> Program[list[Run]]:
    """Call `function(store, share, *arguments)` on each range of the rows' keys, and return the runs written."""
    shares = yield from ranges_of(key_runs(groups))
    return flat((yield [job(function, share, *arguments) for share in shares]))


def for_each_group(
    groups: Sequence[Group[Any]], runs: Sequence[Run], function: Callable[..., Any], *arguments: Any
) -> Program[dict[int, Any]]:
    """Call `function(store, group, share, *arguments)` on the groups that `runs` may have records for."""
    shares = yield from group_shares(groups, runs)
    results = yield [job(function, groups[index], share, *arguments) for index, share in shares.items()]
    return {index: result for index, result in zip(shares, results, strict=True) if result}


def group_shares(groups: Sequence[Group[Any]], runs: Sequence[Run]) -> Program[dict[int, Share]]:
    """Each group's share of `runs`, by its index."""
    shares = yield from regroup(runs, groups[0].bits)
    return {index: share for index, share in shares.items() if index < len(groups)}


def write_verdicts(store: Store, group: Group[Any], removed: NDArray[Any]) -> Verdicts | None:
    """Store the group's verdicts, which are sorted by their field "row"."""
    if not len(removed):
        return None
    starts = group.starts
    blocks = np.split(removed.copy(), np.searchsorted(removed["row"], starts[1:-1]))
    for block, start in zip(blocks, starts, strict=False):
        block["row"] -= start
    return Verdicts(store.write("verdicts", (block.tobytes() for block in blocks)), len(blocks))


def prunings(
    groups: Sequence[Group[Any]], verdicts: dict[int, Verdicts], records: dict[int, str]
) -> Iterator[Pruning]:
    """A task for each batch that is passed on."""
    for group in groups:
        for index, part in enumerate(group.parts):
            if part.rows:
                found, record = verdicts.get(group.index), records.get(group.index, "")
                yield Pruning(part.rows, part.size, group.index, index, found, record)


def dropping(
    batch: DocumentBatch, rows: Rows, reason: str | list[str], values: Iterable[Any] | None = None
) -> DocumentBatch:
    """`batch` less the rows at these positions, which are reported as dropped, each with one of `values`."""
    if not len(rows):
        return batch
    count_dropped(reason, batch._picked(rows.tolist()), values=values)
    keep = np.ones(len(batch), bool)
    keep[rows] = False
    return batch.filter(keep)
