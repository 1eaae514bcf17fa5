"""Checks that every input ends exactly once: as outputs, a drop or a failure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from curator_exec._authoring.context import TaskId
from curator_exec._model.errors import BackendError
from curator_exec._model.routes import Source, source_of
from curator_exec._worker.ids import Ids, describe_ids

_Key = int | TaskId  # An input is known by its position alone, which is much cheaper to hash.


class Ledger:
    """The tasks that wait at each position of a phase. The position behind the last step is for its outputs.

    Args:
        on_finished: Gets the sources whose last task has ended. Without it, sources are not followed.
    """

    def __init__(self, steps: int, on_finished: Callable[[list[Source]], None] | None) -> None:
        self._live: list[set[_Key]] = [set() for _ in range(steps + 1)]
        self._on_finished = on_finished
        self._by_source: Counter[Source] = Counter()

    @property
    def settled(self) -> bool:
        """Whether every task so far has ended."""
        return not any(self._live)

    def count(self, position: int) -> int:
        """How many tasks wait at `position`, or are at work there."""
        return len(self._live[position])

    def holds(self, position: int, ids: Sequence[TaskId]) -> bool:
        """False for a duplicate event, or for one that arrived before its parent's."""
        return self._live[position].issuperset(_keys(ids))

    def open(self, position: int, ids: Sequence[TaskId]) -> None:
        """Enter tasks that have come into being."""
        self._live[position].update(_keys(ids))
        if self._on_finished:
            self._by_source.update(_sources(ids))

    def move(
        self, position: int, ids: Sequence[TaskId], produced: Sequence[tuple[int, Sequence[TaskId]]]
    ) -> None:
        """Strike out tasks that have left `position`, and enter what came of them, each at its own position."""
        self._live[position].difference_update(_keys(ids))
        for at, made in produced:
            self.open(at, made)
        if self._on_finished:
            ended = Counter(_sources(ids))
            self._by_source.subtract(ended)
            finished = [source for source in ended if not self._by_source[source]]
            for source in finished:
                del self._by_source[source]
            self._on_finished(finished)

    def check_settled(self) -> None:
        """Raise if any task has not reached its end."""
        if not self.settled:
            ids = {key if isinstance(key, tuple) else (key,) for live in self._live for key in live}
            raise BackendError(f"the run ended without accounting for {describe_ids(ids)}")


def _sources(ids: Sequence[TaskId]) -> Iterable[Source]:
    return (source for source in map(source_of, ids) if source is not None)


def _keys(ids: Sequence[TaskId]) -> Iterable[_Key]:
    if isinstance(ids, Ids):
        return ids if ids.prefix else ids.numbers
    return (task_id[0] if len(task_id) == 1 else task_id for task_id in ids)
