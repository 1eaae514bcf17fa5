"""The stages and barriers that a dedup stage stands for. Checkpoints know them by their names and classes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from curator_exec import PathUse, RunInfo, count, persistence
from curator_exec_stages._base.exchange import stage
from curator_exec_stages._base.exchange.rounds import Job
from curator_exec_stages._base.side_file import SideFile
from curator_exec_stages._dedup import record
from curator_exec_stages._dedup.base import Dedup
from curator_exec_stages._dedup.labels import read_label
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._formats.reference import PieceReader
from curator_exec_stages._formats.reference_steps import IndexReference, ListReference

if TYPE_CHECKING:
    from curator_exec_stages._base.exchange.groups import Pruning
    from curator_exec_stages._dedup.migration import Plan, Removal


def steps_of(dedup: Dedup, *others: type[stage.Step]) -> Sequence[type[stage.Step]]:
    """The stage's steps. Each of `others` takes the place of the one that it is a subclass of."""
    with_reference = [ListReference, IndexReference] if dedup._reference else []
    usual: list[type[stage.Step]] = [Index, *with_reference, SplitKeys, Pair, JoinPairs, Remove]
    return [next((other for other in others if issubclass(other, step)), step) for step in usual]


class Index(stage.SetAside):
    """Stores each batch, with the keys of its rows."""

    _stage: Dedup

    def before_run(self, run: RunInfo) -> None:
        super().before_run(run)
        self._stage._keeps_dropped = run.keeps_dropped  # The other steps have the same stage.


class SplitKeys(stage.Start):
    """Fixes the order of all rows, and plans the first round."""

    suffix = ".split_keys"
    _stage: Dedup

    def before_run(self, run: RunInfo) -> None:
        super().before_run(run)
        self._keeps_work = run.keeps_work

    def regroup(self, tasks: list[Any]) -> list[Any]:
        return super().regroup(tasks and [self._stage._matching(), *tasks])

    def can_reuse(self, outputs: list[Any]) -> bool:
        """Not if a record is wanted now and none was planned, or if an earlier release took other words."""
        from curator_exec_stages._dedup import migration
        from curator_exec_stages._dedup.index import Matching

        store, matching = self._folder.store, self._stage._matching()
        match outputs[:1]:
            case [Job() as first]:
                planned = self._rounds.started_with(first)
            case [migration.Partition(plan=name)]:
                planned = migration.Plan(store, name).parts
            case _:
                return True
        if isinstance(planned[0], Matching):
            return matching.id_field is None or planned[0].id_field is not None
        if matching.id_field is not None and not migration.has_labels(planned):
            return False
        if matching.ngram and isinstance(outputs[0], Job) and not migration.was_indexed(planned):
            return False  # Release 0.2.0 was indexing them again, and its hashes do not mix with today's.
        return self._keeps_work or not migration.has_other_words(
            store, planned, matching, self._stage._reference
        )


class Pair(stage.Work):
    """Runs the jobs of every round."""

    suffix = ".pair"
    _stage: Dedup
    _reader: PieceReader | None = None

    def before_run(self, run: RunInfo) -> None:
        super().before_run(run)
        if run.resumed and self._stage._reference:
            self._reader = self._stage._reference.listed().reader

    def process(self, task: Any) -> Any:
        from curator_exec_stages._dedup.reindexing import with_reader

        return super().process(with_reader(task, self._reader) if self._reader else task)


class JoinPairs(stage.Advance):
    """Plans the next round, or turns back to batches."""

    suffix = ".join_pairs"
    _stage: Dedup

    def regroup(self, tasks: list[Any]) -> list[Any]:
        if tasks and hasattr(tasks[0], "pairs"):  # A `Partition` of release 0.1.0.
            from curator_exec_stages._dedup.migration import Plan

            parts = Plan(self._folder.store, tasks[0].plan).parts
            return self._rounds.start([self._stage._matching(), *parts])
        return super().regroup(tasks)


class Remove(stage.Emit):
    """Passes each batch on without its duplicates, and writes the record."""

    _stage: Dedup
    _old_plan: Plan | None = None

    def declared_paths(self) -> Iterable[PathUse]:
        return self._record_file().declared_paths() if self._stage.removed_path else ()

    def process(self, task: Pruning | Removal) -> DocumentBatch:
        from curator_exec_stages._base.exchange.groups import Pruning
        from curator_exec_stages._base.exchange.removal import dropping

        batch: DocumentBatch = self._folder.store.load(task.rows)
        if isinstance(task, Pruning):
            matches, values = self._matches(task, batch), self._described(task)
        else:
            matches, values = self._old_matches(task), None
        reasons = (self._stage._reason, self._stage._known_reason)
        return dropping(
            batch, matches["row"], [reasons[known] for known in matches["in_reference"].tolist()], values
        )

    def after_run(self, run: RunInfo) -> None:
        if self._stage.removed_path:
            from curator_exec_stages._dedup import migration

            store, claims = self._folder.store, run.claimed
            with self._record_file().create() as file:
                record.write(
                    itertools.chain(migration.explanations(store, claims), record.added(store, claims)), file
                )

    def _record_file(self) -> SideFile:
        path, options = self._stage.removed_path or "", self._stage.storage_options
        return SideFile(path, options, argument="removed_path", recognize=record.is_record)

    def _matches(self, task: Pruning, batch: DocumentBatch) -> Any:
        from curator_exec_stages._base.exchange.removal import read_verdicts
        from curator_exec_stages._dedup.chains import MATCH

        matches = read_verdicts(self._folder.store, task, MATCH)
        if self._stage._matching().is_verified:
            count("pairs_compared", task.pairs_compared)
        if len(matches) and task.record and self._stage.removed_path:
            record.add(task.group, task.record, task.index)
        return matches

    def _described(self, task: Pruning) -> list[str] | None:
        """Words for the row that each duplicate matched, if the run keeps dropped rows."""
        if not (task.record and task.verdicts and self._stage._keeps_dropped):
            return None
        lines = persistence.loads(
            self._folder.store.read_block(task.record, task.index, task.verdicts.blocks)
        )
        labels = map(read_label, (line.matched for line in lines))
        return [
            f"similarity {line.similarity:.2f} to {place}"
            + (f" ({self._stage.id_field} {row_id})" * (row_id is not None))
            for line, (row_id, place) in zip(lines, labels, strict=True)
        ]

    def _old_matches(self, task: Removal) -> Any:
        from curator_exec_stages._dedup.migration import Plan

        self._old_plan = self._old_plan or Plan(self._folder.store, task.plan)
        return self._old_plan.verdicts(task, self._stage._matching())
