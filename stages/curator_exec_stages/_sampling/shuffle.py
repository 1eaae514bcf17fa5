"""The stage that puts all rows in a random order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.rounds import Program, joined_if_small
from curator_exec_stages._base.exchange.stage import GlobalStage
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._documents.batch import DocumentBatch


@attrs.define(slots=False)
class Shuffle(GlobalStage):
    """Puts all rows in a uniformly random order, which depends only on `seed` and their order in the input.

    The batches that come out are named `part-00000` and so on, so a writer's files sort in the shuffled order. Where
    they are cut can depend on how the input was read, so add `Reshard` for fixed sizes.

    Args:
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `work_dir` is a URL.
        seed: Another seed gives another order.
    """

    _job_modules = (
        "curator_exec_stages._base.exchange.runs",
        "curator_exec_stages._documents.arrays",
        "pyarrow.compute",
    )

    seed: int = 0

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(self, seed=checks.whole())
        yield from super()._problems()

    def _params(self) -> Mapping[str, Any]:
        return {"seed": int(self.seed)}

    def _index(self, store: Store, batch: DocumentBatch) -> Part:
        from curator_exec_stages._base.exchange.rows import weight_of

        return Part(rows=store.save_rows(batch), size=len(batch), weight=weight_of(batch))

    def _program(self, parts: Sequence[Part]) -> Program[list[Any]]:
        from curator_exec_stages._sampling.permuting import permute

        return joined_if_small(sum(part.weight for part in parts), len(parts), permute, parts, int(self.seed))

    def _emit(self, store: Store, task: Any) -> Iterator[DocumentBatch]:
        from curator_exec_stages._sampling.permuting import sorted_batches

        return sorted_batches(store, task)
