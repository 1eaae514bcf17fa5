"""Collects what becomes of some tasks, with the outputs in bundles of bounded size."""

from __future__ import annotations

from collections.abc import Sequence

from curator_exec._authoring.context import TaskId
from curator_exec._model.routes import Source
from curator_exec._worker.bundle import Account, Bundle, Result
from curator_exec._worker.codec import Encoded, Payload, Spool, size_of
from curator_exec._worker.ids import compact
from curator_exec._worker.messages import StageCounters
from curator_exec._worker.stored_counts import packed

PART_BYTES = 4 * 2**20
_PART_TASKS = 20_000


class Outbox:
    """Outputs in order, with the drops and the account. A call that may yet fail fills one of its own.

    Args:
        discards: The driver wants only the outputs' ids.
    """

    def __init__(self, discards: bool, spool: Spool | None = None) -> None:
        self.discards, self._spool = discards, spool or Spool()
        self.account, self.dropped = Account(), list[TaskId]()
        self.nbytes, self.must_stop = 0, False
        self._by_source: dict[Source, dict[str, StageCounters]] = {}
        self._sealed: list[Bundle] = []
        self._ids: list[TaskId] = []
        self._items: list[Encoded] = []
        self._open_bytes = 0

    def draft(self) -> Outbox:
        """An empty outbox, whose content counts only once it is passed to `extend`."""
        return Outbox(self.discards, self._spool)

    def count(self, stage: str, source: Source | None) -> StageCounters:
        """The counters of `stage`. With a `source`, they are also reported as that source's."""
        if source is None:
            return self.account.count(stage)
        own = self._by_source.get(source) or self._by_source.setdefault(source, {})
        return own.get(stage) or own.setdefault(stage, StageCounters())

    def add(self, task_id: TaskId, item: Encoded) -> None:
        """Add one output."""
        if not self.discards:
            if self._open_bytes >= PART_BYTES or len(self._ids) >= _PART_TASKS:
                self._seal()
            size = size_of(item)
            self._items.append(item)
            self._open_bytes += size
            self.nbytes += size
        self._ids.append(task_id)

    def add_bundle(self, ids: Sequence[TaskId], items: list[Encoded], nbytes: int) -> None:
        """Add outputs that stay together."""
        self._seal()
        self._sealed.append(self._bundle(ids, items, nbytes))
        self.nbytes += nbytes

    def extend(self, draft: Outbox) -> None:
        """Take in all that `draft` holds."""
        self.account.add(draft.account)
        for source, own in draft._by_source.items():
            for stage, counters in own.items():
                self.count(stage, source).add(counters)
        self.dropped += draft.dropped
        self.must_stop |= draft.must_stop
        if draft._sealed:
            self._seal()
            self._sealed += draft._sealed
            self.nbytes += draft.nbytes - draft._open_bytes
        for task_id, item in zip(draft._ids, draft._items or [0] * len(draft._ids), strict=True):
            self.add(task_id, item)

    def set_busy(self, stage: str, seconds: float) -> None:
        """For calls that overlap, whose own times would add up to more than has passed."""
        self.account.count(stage).busy_s = 0 if self._by_source else seconds
        for source in self._by_source:
            self.count(stage, source).busy_s = seconds / len(self._by_source)

    def close(self, origin: int, ended: Sequence[int]) -> Result:
        """The result for the tasks at the positions `ended`."""
        self._seal()
        for source, own in self._by_source.items():
            self.account.source_counts.append((source, packed(own)))
            for stage, counters in own.items():
                self.account.count(stage).add(counters)
        return Result(
            origin=origin,
            ended=ended,
            outputs=self._sealed,
            dropped=self.dropped,
            account=self.account,
            must_stop=self.must_stop,
        )

    def _seal(self) -> None:
        if self._ids:
            self._sealed.append(self._bundle(compact(self._ids), self._items, self._open_bytes))
            self._ids, self._items, self._open_bytes = [], [], 0

    def _bundle(self, ids: Sequence[TaskId], items: list[Encoded], nbytes: int) -> Bundle:
        return Bundle(ids=ids, payload=self._spool.hold(Payload(items), nbytes), nbytes=nbytes)
