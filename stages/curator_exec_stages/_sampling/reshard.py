"""The stage that cuts all rows into equal batches."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._base.exchange.stretches import Stretch, StretchStage
from curator_exec_stages._documents.batch import DocumentBatch, renamed
from curator_exec_stages._documents.convert import json_lines


@attrs.define(slots=False)
class Reshard(StretchStage):
    """Regroups all rows, in order, into equal batches, and so into equal files. Only the last is shorter.

    A worker holds a whole batch, so choose a size that fits in its memory several times over.

    Args:
        rows: The rows in a batch.
        megabytes: Instead of `rows`: a batch's size as JSONL, in millions of bytes, give or take one row.
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `work_dir` is a URL.
    """

    rows: int | None = None
    megabytes: float | None = None

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(
            self, rows=checks.optional(checks.whole(1)), megabytes=checks.optional(checks.POSITIVE)
        )
        if (self.rows is None) == (self.megabytes is None):
            yield f"rows={self.rows!r}, megabytes={self.megabytes!r}: use exactly one of them"
        yield from super()._problems()

    def _params(self) -> Mapping[str, Any]:
        return {"rows": self.rows, "megabytes": self.megabytes}

    @property
    def _stretch_size(self) -> int:
        return int(self.rows or max(round((self.megabytes or 0) * 1e6), 1))

    def _index(self, store: Store, batch: DocumentBatch) -> Part:
        starts: Sequence[int] = range(len(batch) + 1)
        if not self.rows:
            starts = list(itertools.accumulate((len(line) + 1 for line in json_lines(batch)), initial=0))
        return Part(rows=store.save("rows", (batch, starts)), size=len(batch), weight=starts[-1])

    def _emit(self, store: Store, task: Stretch) -> DocumentBatch | None:
        pieces = []
        for (batch, starts), *ends in self._overlapped(store, task):
            pieces.append(batch.take(range(*(bisect.bisect_left(starts, at, hi=len(batch)) for at in ends))))
        shard = DocumentBatch.concat(pieces)
        return renamed(shard, task.name) if len(shard) else None  # One long row can cover a whole stretch.
