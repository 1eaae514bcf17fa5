"""The base of the global stages that are a key, a reducer, and what the reducer's answers do to a batch."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from curator_exec_stages._base.exchange.parts import Part, require_fields
from curator_exec_stages._base.exchange.reduction import Reduction
from curator_exec_stages._base.exchange.rounds import Program, joined_if_small
from curator_exec_stages._base.exchange.stage import GlobalStage
from curator_exec_stages._base.exchange.store import Store, size_of
from curator_exec_stages._base.fields import survey_fields
from curator_exec_stages._documents.batch import DocumentBatch

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from curator_exec_stages._base.exchange.groups import Pruning


class ReducingStage(GlobalStage):
    """Rows stay in their batches, and only small records go through the exchange.

    Attributes:
        _answer: The names and NumPy types of the columns that the reducer yields, in its order.
    """

    _is_base = True
    _answer: ClassVar[list[tuple[str, str]]]

    @abc.abstractmethod
    def _records(self, batch: DocumentBatch) -> NDArray[Any]:
        """Any number of records for each row: a structured array with a hashed "key", and the position "row"."""

    @abc.abstractmethod
    def _reduction(self) -> Reduction:
        """On the driver."""

    @abc.abstractmethod
    def _apply(self, batch: DocumentBatch, answers: NDArray[Any]) -> DocumentBatch:
        """What `batch` becomes. The answers are sorted by "row", which is a position in it again."""

    def _index(self, store: Store, batch: DocumentBatch) -> Part:
        from curator_exec_stages._base.exchange.removal import store_entries

        findings = survey_fields(batch, self._fields())
        keys = store_entries(store, self._records(batch))
        rows, weight = store.save_rows(batch), sum(map(size_of, keys))
        return Part(rows=rows, size=len(batch), weight=weight, keys=keys, findings=findings)

    def _program(self, parts: Sequence[Part]) -> Program[list[Any]]:
        from curator_exec_stages._base.exchange.reducing import reduce_by_key

        require_fields(parts, self._fields())
        size = sum(part.weight for part in parts)
        return joined_if_small(size, len(parts), reduce_by_key, parts, self._reduction())

    def _emit(self, store: Store, task: Pruning) -> DocumentBatch:
        import numpy as np

        from curator_exec_stages._base.exchange.removal import read_verdicts

        return self._apply(store.load(task.rows), read_verdicts(store, task, np.dtype(self._answer)))
