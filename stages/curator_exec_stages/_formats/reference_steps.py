"""The steps by which a global stage reads a second set of files, beside its input."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from curator_exec import Barrier, PathUse, ProcessingStage, RunInfo
from curator_exec_stages._base.exchange import stage
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._base.pieces import Piece
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._formats.reference import ListedReference, Reference


@attrs.define(kw_only=True, slots=False)
class StageWithReference(stage.GlobalStage):
    """Put `ListReference` and `IndexReference` after its first step. The reference set's parts then come first."""

    _is_base = True
    _reference: Reference | None = attrs.field(default=None, init=False, repr=False, eq=False)

    @abc.abstractmethod
    def _index_reference(self, store: Store, batch: DocumentBatch) -> Part:
        """As `_index`, for a batch of the reference set."""


class _WithReference(stage.Step):
    _stage: StageWithReference

    def _list(self) -> ListedReference:
        assert self._stage._reference is not None
        return self._stage._reference.listed()


class ListReference(_WithReference, Barrier[Part, Any]):
    """Adds the pieces of the reference set to the indexed batches."""

    suffix = ".list_reference"

    @functools.cached_property
    def _reference(self) -> ListedReference:
        return self._list()

    def params(self) -> Mapping[str, Any]:
        # A resumed run reuses this barrier's outputs, so it must not go on with other files.
        return {**super().params(), "the reference set": self._reference.version()}

    def preflight(self) -> None:
        self._reference = self._list()

    def declared_paths(self) -> Iterable[PathUse]:
        return self._reference.declared_paths()

    def before_run(self, run: RunInfo) -> None:
        self._reference.announce(run)

    def regroup(self, tasks: list[Part]) -> list[Any]:
        return [*self._reference.pieces(), *tasks] if tasks else []


class IndexReference(_WithReference, stage.OnWorkers, ProcessingStage[Any, Any]):
    """Indexes the pieces of the reference set, and lets the batches by."""

    suffix = ".index_reference"

    def preflight(self) -> None:
        stage.refuse_skipping(self)

    def before_run(self, run: RunInfo) -> None:
        super().before_run(run)
        self._reader = self._list().reader

    def process(self, task: Any) -> Any:
        if not isinstance(task, Piece):
            return task
        return (self._stage._index_reference(self._folder.store, batch) for batch in self._reader.read(task))
