"""Reshard."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.rounds import Program
from curator_exec_stages._base.exchange.stage import Emit, GlobalStage, SetAside, Start, Step
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._documents.batch import DocumentBatch, renamed
from curator_exec_stages._documents.convert import json_lines
from curator_exec_stages._sampling.names import expected_rows, part_name


@attrs.frozen
class Shard:
    """The rows that start in one stretch of the input, measured in rows or in bytes.

    Attributes:
        files: The stored batches that the stretch overlaps, each with where the stretch starts from its start.
    """

    name: str
    files: tuple[tuple[str, int], ...]
    num_rows: int


@attrs.define(slots=False)
class Reshard(GlobalStage):
    """Regroups all rows, in order, into equal batches, and so into equal files. Only the last is shorter.

    Args:
        rows: The rows in a batch.
        megabytes: Instead of `rows`: a batch's size as JSONL, in millions of bytes, give or take one row.
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `work_dir` is a URL.
    """

    rows: int | None = None
    megabytes: float | None = None
    # A worker's latest file, which its next shard probably starts in: its name, its batch and where rows start.
    _latest: tuple[str, DocumentBatch, Sequence[int]] | None = attrs.field(
        default=None, init=False, repr=False, eq=False
    )

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(
            self, rows=checks.optional(checks.whole(1)), megabytes=checks.optional(checks.POSITIVE)
        )
        if (self.rows is None) == (self.megabytes is None):
            yield f"rows={self.rows!r}, megabytes={self.megabytes!r}: use exactly one of them"
        yield from super()._problems()

    def _steps(self) -> Sequence[type[Step]]:
        return SetAside, Start, Emit

    def _params(self) -> Mapping[str, Any]:
        return {"rows": self.rows, "megabytes": self.megabytes}

    @property
    def _shard_size(self) -> int:
        return int(self.rows or max(round((self.megabytes or 0) * 1e6), 1))

    def _index(self, store: Store, batch: DocumentBatch) -> Part:
        starts: Sequence[int] = range(len(batch) + 1)
        if not self.rows:
            starts = list(itertools.accumulate((len(line) + 1 for line in json_lines(batch)), initial=0))
        return Part(rows=store.save("rows", (batch, starts)), size=len(batch), weight=starts[-1])

    def _program(self, parts: Sequence[Part]) -> Program[list[Any]]:
        yield []  # Rows stay in order, so their positions are enough, and no job has to move them.
        filled, size = [part for part in parts if part.size], self._shard_size
        starts = list(itertools.accumulate((part.weight for part in filled), initial=0))
        stretches, rows, shards = range(0, starts[-1], size), sum(part.size for part in filled), []
        for index, start in enumerate(stretches):
            overlapped = range(
                bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, start + size)
            )
            files = tuple((filled[at].rows, start - starts[at]) for at in overlapped if at < len(filled))
            total = len(stretches)
            shards.append(Shard(part_name(index, total), files, expected_rows(rows, index, total)))
        return shards

    def _emit(self, store: Store, task: Shard) -> DocumentBatch | None:
        pieces = []
        for name, offset in task.files:
            if self._latest is None or self._latest[0] != name:
                batch, starts = store.load(name)
                self._latest = name, batch, starts
            _, batch, starts = self._latest
            first, last = (
                bisect.bisect_left(starts, at, hi=len(batch)) for at in (offset, offset + self._shard_size)
            )
            pieces.append(batch.take(range(first, last)))
        shard = DocumentBatch.concat(pieces)
        return renamed(shard, task.name) if len(shard) else None  # One long row can cover a whole stretch.
