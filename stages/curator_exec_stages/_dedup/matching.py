"""The rounds that find each duplicate's match.

1. A search pairs rows. Usually each range of keys pairs its own.
2. Unless they are known to be equal, the pairs go to the earlier row's group, which adds that row's shingles.
3. They go on to the later row's group, which verifies them and writes its verdicts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from curator_exec_stages._base.exchange.groups import (
    Group,
    Pruning,
    for_each_group,
    for_each_key_range,
    groups_of,
    prunings,
)
from curator_exec_stages._base.exchange.rounds import Program
from curator_exec_stages._base.exchange.shares import Run, flat
from curator_exec_stages._dedup.index import Indexed, Matching

# From the groups and the first row after the reference set, to the runs with pairs.
Search = Callable[[Sequence[Group[Any]], Matching, int], Program[list[Run]]]


def pairs_by_key(groups: Sequence[Group[Indexed]], matching: Matching, first_row: int) -> Program[list[Run]]:
    """The search of exact and fuzzy dedup."""
    from curator_exec_stages._dedup import pairs

    return for_each_key_range(groups, pairs.pair, matching, groups[0].bits, first_row)


def find_duplicates(
    parts: Sequence[Indexed], matching: Matching, search: Search = pairs_by_key
) -> Program[list[Pruning]]:
    """The program of a dedup stage. The parts of the reference set come first."""
    from curator_exec_stages._dedup import chains, pairs

    groups = groups_of(parts)
    starts = (
        start for group in groups for part, start in zip(group.parts, group.starts, strict=False) if part.rows
    )
    first_row = next(starts, 0)
    runs = yield from search(groups, matching, first_row)
    if matching.is_verified:
        runs = flat((yield from for_each_group(groups, runs, pairs.add_shingles)).values())
    verified = yield from for_each_group(groups, runs, pairs.verify, matching, first_row)
    verdicts = {index: found for index, (found, _) in verified.items() if found}
    records: dict[int, str] = {}
    if verdicts and matching.id_field is not None:
        records = yield from chains.explain(groups, verdicts, first_row)
    first, *others = prunings(groups, verdicts, records)
    return [attrs.evolve(first, pairs_compared=sum(count for _, count in verified.values())), *others]
