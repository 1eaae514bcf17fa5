"""What the stages that remove rows share: they number every row, and send verdicts back to its batch.

A row's number is its group's index, above its position in the group. Numbers sort in input order, and a record
reaches a row's group without any table of positions.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple

import attrs

from curator_exec_stages._base.exchange.parts import P, grouped
from curator_exec_stages._base.exchange.regrouping import ranges_of, regroup
from curator_exec_stages._base.exchange.rounds import Program, job
from curator_exec_stages._base.exchange.shares import Run, Share, flat

POSITION_BITS = 40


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


def groups_of(parts: Sequence[P]) -> list[Group[P]]:
    """All parts, in groups."""
    groups = list(grouped(parts))
    return [Group(index, (len(groups) - 1).bit_length(), some) for index, some in enumerate(groups)]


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


def prunings(
    groups: Sequence[Group[Any]], verdicts: dict[int, Verdicts], records: dict[int, str]
) -> Iterator[Pruning]:
    """A task for each batch that is passed on."""
    for group in groups:
        for index, part in enumerate(group.parts):
            if part.rows:
                found, record = verdicts.get(group.index), records.get(group.index, "")
                yield Pruning(part.rows, part.size, group.index, index, found, record)
