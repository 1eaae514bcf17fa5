"""The steps of a dedup stage that has an index."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import msgspec

from curator_exec import PathUse, RunInfo, SpecError, claim_output
from curator_exec_stages._base.exchange import stage
from curator_exec_stages._dedup import steps
from curator_exec_stages._dedup.lasting.catalog import Batch, Comparison, Earlier, sources_of
from curator_exec_stages._dedup.lasting.folder import IndexFolder, StoreWithIndex
from curator_exec_stages._dedup.text_base import TextDedup
from curator_exec_stages._documents.batch import DocumentBatch

_CLAIM = "index:"


class _Claimed(msgspec.Struct):
    """What a worker tells the driver about a batch: for each of its sources, the sum of digests and the rows lost."""

    batch: Batch
    digests: list[str]
    dropped: list[int]


class _WithIndex(stage.Step):
    _stage: TextDedup

    @property
    def _index(self) -> IndexFolder:
        assert self._stage._lasting is not None
        return self._stage._lasting

    def before_run(self, run: RunInfo) -> None:
        super().before_run(run)
        store = StoreWithIndex(self._folder.store.folder, self._index.location)
        self._folder = attrs.evolve(self._folder, store=store)


class SplitKeys(_WithIndex, steps.SplitKeys):
    """Also finds the index's batches that count as earlier."""

    _stage: TextDedup

    def before_run(self, run: RunInfo) -> None:
        super().before_run(run)
        self._read = _files_read(run)

    def regroup(self, tasks: list[Any]) -> list[Any]:
        return super().regroup(tasks and [*self._earlier(tasks), *tasks])

    def can_reuse(self, outputs: list[Any]) -> bool:
        """Not if other runs have changed the index since."""
        planned = self._rounds.started_with(outputs[0])[1:] if outputs else []
        earlier = [part for part in planned if isinstance(part, Earlier)]
        return super().can_reuse(outputs) and earlier == self._earlier(planned[len(earlier) :])

    def _earlier(self, parts: Sequence[Any]) -> list[Earlier]:
        if any(getattr(part, "signature", "") != self._stage._matching().signature for part in parts):
            raise SpecError(
                "the checkpoint holds rows that were hashed without this index, or in another way: "
                "use a new checkpoint_dir"
            )
        sources = sources_of((source for part in parts if part.rows for source in part.sources), self._read)
        # A preview has only some rows of each file, and does not know the files' versions.
        changed = "replace" if self._stage._preview else self._stage.on_changed_file
        comparison = Comparison(self._index.runs(), sources, self._read, changed)
        # What equals a dropped row equals the row that was kept, too.
        return comparison.earlier(dropped_rows_match=self._stage._matching().is_verified)


class Pair(_WithIndex, steps.Pair):
    """Its jobs can read the index's files."""

    _stage: TextDedup


class Remove(_WithIndex, steps.Remove):
    """Also adds the run's rows to the index."""

    _stage: TextDedup

    def preflight(self) -> None:
        self._index.runs()

    def declared_paths(self) -> Iterable[PathUse]:
        return [*super().declared_paths(), *(() if self._stage._preview else self._index.declared_paths())]

    def after_run(self, run: RunInfo) -> None:
        super().after_run(run)
        names = sorted(name for name in run.claimed if name.startswith(_CLAIM))
        if not (claims := [msgspec.json.decode(run.notes[name], type=_Claimed) for name in names]):
            return
        each = [found for c in claims for found in zip(c.batch.sources, c.digests, c.dropped, strict=True)]
        sources = sources_of(((name, int(digest, 16)) for name, digest, _ in each), _files_read(run))
        for name, _, dropped in each:
            sources[name].dropped += dropped
        comparison = Comparison(self._index.runs(), sources, _files_read(run), self._stage.on_changed_file)
        if not comparison.changes_nothing():
            batches = self._index.copied(self._folder.store, [claim.batch for claim in claims])
            self._index.replace_on_success(comparison.with_run(batches))

    def _matches(self, task: Any, batch: DocumentBatch) -> Any:
        from curator_exec_stages._dedup.lasting.entries import for_index

        matches = super()._matches(task, batch)
        if len(batch) and not self._stage._preview:
            stored, dropped = for_index(self._folder.store, task.part, batch, matches["row"])
            claimed = _Claimed(stored, [f"{digest:x}" for _, digest in task.part.sources], dropped)
            claim_output(f"{_CLAIM}{task.group:09}.{task.index:04}", msgspec.json.encode(claimed).decode())
        return matches


def _files_read(run: RunInfo) -> dict[str, str]:
    return dict(run.sources) if run.inputs else {}
