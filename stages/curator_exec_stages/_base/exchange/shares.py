"""Runs, which are files of records, and the ranges of keys that jobs take from them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from curator_exec_stages._base.exchange import rounds
from curator_exec_stages._base.exchange.parts import Part, first_rows
from curator_exec_stages._base.exchange.store import size_of

FAN_BITS = 6


class Run(NamedTuple):
    """A file of records.

    Attributes:
        first_row: Added to the field "row" on reading: a batch is stored before its position is known.
    """

    name: str
    first_row: int = 0


class Share(NamedTuple):
    """One range of keys: these blocks of each of these runs."""

    runs: tuple[Run, ...]
    blocks: range


def bits_to_split(size: int, limit: int | None = None) -> int:
    """How often `size` must be halved to be within `limit`, which by default is a job's."""
    return max((size - 1) // (limit or rounds.JOB_BYTES), 0).bit_length()


def numbered_runs(parts: Sequence[Part]) -> list[Run]:
    """The runs with the keys of `parts`. When they are read, "row" is a position among all rows."""
    return [Run(name, first_row) for part, first_row in first_rows(parts) for name in part.keys]


def total_size(runs: Iterable[Run]) -> int:
    """The bytes in these runs."""
    return sum(size_of(run.name) for run in runs)


def flat(results: Iterable[Iterable[Run]]) -> list[Run]:
    """The runs that a round's jobs wrote, in order."""
    return list(itertools.chain.from_iterable(results))
