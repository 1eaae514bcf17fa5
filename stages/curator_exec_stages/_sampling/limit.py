"""LimitPerKey."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from curator_exec import count, count_dropped
from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.parts import Part, require_fields
from curator_exec_stages._base.exchange.rounds import Program, joined_if_small
from curator_exec_stages._base.exchange.stage import GlobalStage
from curator_exec_stages._base.exchange.store import Store, size_of
from curator_exec_stages._base.fields import survey_fields
from curator_exec_stages._base.keys import FIELDS, field_list, key_digests
from curator_exec_stages._documents.batch import DocumentBatch

_REASON = "over_limit"


@attrs.define(slots=False)
class LimitPerKey(GlobalStage):
    """Keeps the first `n` rows of each value of `field`, in input order. Rows without a value are kept.

    Args:
        field: A field or a list of fields. Their values may be of any JSON type.
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `work_dir` is a URL.
    """

    field: str | Sequence[str]
    n: int

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(self, field=FIELDS, n=checks.whole(1))
        yield from super()._problems()

    def _fields(self) -> Sequence[str]:
        return field_list(self.field)

    def _params(self) -> Mapping[str, Any]:
        return {"field": self._fields(), "n": int(self.n)}

    def _index(self, store: Store, batch: DocumentBatch) -> Part:
        from curator_exec_stages._base.exchange.removal import hashed_entries, store_entries

        entries = hashed_entries(key_digests(batch, self.field, blank=(None,)))
        if len(entries) < len(batch):
            count("rows_without_key", len(batch) - len(entries))
        keys = store_entries(store, entries)
        return Part(
            rows=store.save("rows", batch),
            size=len(batch),
            weight=sum(map(size_of, keys)),
            keys=keys,
            findings=survey_fields(batch, self._fields()),
        )

    def _program(self, parts: Sequence[Part]) -> Program[list[Any]]:
        from curator_exec_stages._sampling.counting import find_excess

        require_fields(parts, self._fields())
        return joined_if_small(
            sum(part.weight for part in parts), len(parts), find_excess, parts, int(self.n)
        )

    def _emit(self, store: Store, task: Any) -> DocumentBatch:
        from curator_exec_stages._base.exchange.removal import without
        from curator_exec_stages._sampling.counting import EXCESS

        batch, excess = store.load(task.rows), task.removed(store, EXCESS)
        if len(excess):
            count_dropped(_REASON, len(excess))
        if self._preview:
            for row, rank in zip(batch.take(excess["row"]), excess["rank"], strict=True):
                self._preview.dropped(
                    row, _REASON, f"row {rank} of its {', '.join(self._fields())}, n={self.n}"
                )
        return without(batch, excess)
