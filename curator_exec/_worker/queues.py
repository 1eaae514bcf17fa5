"""The queue of a step. It holds ids and handles; large payloads may stay with the engine."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from curator_exec._authoring.context import TaskId
from curator_exec._worker.bundle import Bundle
from curator_exec._worker.codec import Payload
from curator_exec._worker.ids import joined, pick


@attrs.define(eq=False)
class Recomputation:
    """Lost tasks that are being computed again from their sources.

    Attributes:
        position: The step whose queue they were in.
        wanted: Their ids.
        lineage: The ids of the tasks that lead to them.
        under_way: How many such tasks are queued or running.
    """

    position: int
    wanted: set[TaskId]
    lineage: set[TaskId]
    under_way: int = 0


@attrs.define(eq=False)
class Slice:
    """Some of a bundle's tasks.

    Attributes:
        sources: The submitted bundles that they descend from, kept so that lost tasks can be computed again.
        recomputation: With one, they are never packed with others.
    """

    bundle: Bundle
    positions: Sequence[int]
    sources: tuple[Bundle, ...] = ()
    recomputation: Recomputation | None = None

    @classmethod
    def whole(cls, bundle: Bundle, sources: tuple[Bundle, ...] = ()) -> Slice:
        """All of `bundle`."""
        return cls(bundle, range(len(bundle.ids)), sources)

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def ids(self) -> Sequence[TaskId]:
        """The tasks' ids."""
        return pick(self.bundle.ids, self.positions)

    @property
    def task_bytes(self) -> int:
        """The mean size of a task."""
        return self.bundle.nbytes // len(self.bundle.ids)

    @property
    def node_id(self) -> str | None:
        """The node that stores the tasks, unless they are at hand."""
        return self.bundle.payload.node_id

    def part(self, positions: Sequence[int]) -> Slice:
        """The tasks at these positions of the slice."""
        return Slice(self.bundle, pick(self.positions, positions), self.sources, self.recomputation)


class _Selection(Payload):
    """Some tasks of each of several payloads. Those that are stored stay where they are until it is loaded."""

    __slots__ = ("_parts",)

    def __init__(self, parts: Sequence[tuple[Payload, Sequence[int]]]) -> None:
        self._parts = parts

    def load(self) -> Payload:
        return Payload([item for payload, at in self._parts for item in pick(payload.load().items, at)])

    def __reduce__(self) -> tuple[Any, ...]:
        parts = [
            (payload, at) if payload.node_id else (Payload(pick(payload.load().items, at)), range(len(at)))
            for payload, at in self._parts
        ]
        return _Selection, (parts,)


def select(slices: Iterable[Slice], positions: Sequence[int]) -> list[Slice]:
    """The tasks at these ascending positions, counted across `slices`."""
    parts, start = [], 0
    for piece in slices:
        own = positions[
            bisect.bisect_left(positions, start) : bisect.bisect_left(positions, start + len(piece))
        ]
        if own:
            shifted = range(own[0] - start, own[-1] - start + 1)
            parts.append(piece.part(shifted if len(shifted) == len(own) else [at - start for at in own]))
        start += len(piece)
    return parts


def bundle_of(slices: Sequence[Slice], step: int, **fields: Any) -> Bundle:
    """One bundle of the tasks in `slices`."""
    is_whole = len(slices) == 1 and len(slices[0]) == len(slices[0].bundle.ids)
    return Bundle(
        ids=joined([piece.ids for piece in slices]),
        payload=slices[0].bundle.payload
        if is_whole
        else _Selection([(s.bundle.payload, s.positions) for s in slices]),
        nbytes=sum(len(piece) * piece.task_bytes for piece in slices),
        step=step,
        **fields,
    )


class StepQueue:
    """The tasks that wait for one step."""

    def __init__(self) -> None:
        self._ordinary: deque[Slice] = deque()
        self._apart: deque[Slice] = deque()
        self.tasks = 0
        self.nbytes = 0

    @property
    def has_apart(self) -> bool:
        """Whether the next tasks are being computed again, and so need not wait for a batch to fill."""
        return bool(self._apart)

    @property
    def next_node(self) -> str | None:
        """The machine that stores the next task, if one does."""
        return (self._apart or self._ordinary)[0].node_id

    def add(self, piece: Slice) -> None:
        """Queue tasks at the back."""
        self._queue_for(piece).append(piece)
        self._count(piece, 1)

    def put_back(self, slices: Sequence[Slice]) -> None:
        """Queue tasks at the front."""
        for piece in reversed(slices):
            self._queue_for(piece).appendleft(piece)
            self._count(piece, 1)

    def take(self, most: int, most_bytes: int, batch: int) -> list[Slice]:
        """The next tasks. Within the limits, which one batch may always pass, they fill whole batches."""
        queue = self._apart or self._ordinary
        count = nbytes = 0
        for piece in queue:
            room = min(most - count, (most_bytes - nbytes) // max(piece.task_bytes, 1))
            taken = min(len(piece), max(room, batch - count))
            count, nbytes = count + taken, nbytes + taken * piece.task_bytes
            if taken < len(piece) or queue is self._apart:
                break
        if count > batch:
            count -= count % batch
        slices = []
        while count:
            piece = queue.popleft()
            if len(piece) > count:
                queue.appendleft(piece.part(range(count, len(piece))))
                piece = piece.part(range(count))
            count -= len(piece)
            self._count(piece, -1)
            slices.append(piece)
        return slices

    def pop(self) -> Slice:
        """The next slice, whatever its size."""
        piece = (self._apart or self._ordinary).popleft()
        self._count(piece, -1)
        return piece

    def remove(self, gone: Callable[[Slice], bool]) -> list[Slice]:
        """Take out the tasks that are `gone`."""
        removed = []
        for queue in (self._ordinary, self._apart):
            for _ in range(len(queue)):
                if gone(piece := queue.popleft()):
                    self._count(piece, -1)
                    removed.append(piece)
                else:
                    queue.append(piece)
        return removed

    def _queue_for(self, piece: Slice) -> deque[Slice]:
        return self._apart if piece.recomputation else self._ordinary

    def _count(self, piece: Slice, sign: int) -> None:
        self.tasks += sign * len(piece)
        self.nbytes += sign * len(piece) * piece.task_bytes
