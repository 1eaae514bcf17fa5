"""The names and sizes of the parts into which a global step cuts its rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from curator_exec_stages._base import pieces
from curator_exec_stages._documents.batch import DocumentBatch, renamed


def named_parts(
    name: str | None, batches: Iterable[DocumentBatch]
) -> DocumentBatch | Iterator[DocumentBatch] | None:
    """What `_emit` returns for these batches. A lone one has `name`, and several are numbered after it."""
    rest = iter(batches)
    if len(ahead := list(itertools.islice(rest, 2))) < 2:
        return renamed(ahead[0], name) if ahead else None
    numbered = enumerate(itertools.chain(iter(ahead), rest))
    return (renamed(batch, name and pieces.part_name(name, index, "batch")) for index, batch in numbered)


def part_name(index: int, total: int) -> str:
    """The name of one of `total` parts. The names sort in order."""
    return f"part-{index:0{max(len(str(total - 1)), 5)}d}"


def expected_rows(rows: int, index: int, total: int) -> int:
    """An equal share of `rows`, for the progress display. The shares of all `total` parts add up exactly."""
    return rows * (index + 1) // total - rows * index // total
