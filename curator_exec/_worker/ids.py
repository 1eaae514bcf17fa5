"""Task ids in bulk. A bundle of consecutive inputs is accounted for as one range."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar, overload

from curator_exec._authoring.context import TaskId
from curator_exec._model import routes

T = TypeVar("T")


class Ids(Sequence[TaskId]):
    """Ids that differ only in their last number."""

    __slots__ = ("numbers", "prefix")

    def __init__(self, prefix: TaskId, numbers: Sequence[int]) -> None:
        self.prefix, self.numbers = prefix, numbers

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, at: int) -> TaskId: ...
    @overload
    def __getitem__(self, at: slice) -> Ids: ...
    def __getitem__(self, at: int | slice) -> TaskId | Ids:
        if isinstance(at, slice):
            return Ids(self.prefix, self.numbers[at])
        return (*self.prefix, self.numbers[at])

    def __iter__(self) -> Iterator[TaskId]:
        return map(self.prefix.__add__, zip(self.numbers)) if self.prefix else zip(self.numbers)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Ids) and (self.prefix, self.numbers) == (other.prefix, other.numbers):
            return True
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"Ids({self.prefix}, {self.numbers})"

    def __reduce__(self) -> tuple[object, ...]:
        return Ids, (self.prefix, self.numbers)


def numbered(prefix: TaskId, numbers: Sequence[int]) -> Ids:
    """These ids, as a range if they are consecutive."""
    span = range(numbers[0], numbers[0] + len(numbers)) if numbers else range(0)
    return Ids(prefix, span if numbers == span or numbers == list(span) else numbers)


def compact(ids: list[TaskId]) -> Sequence[TaskId]:
    """`ids` as an `Ids`, if they share a prefix."""
    if not ids or not ids[0]:
        return ids
    prefix = ids[0][:-1]
    if any(task_id[:-1] != prefix for task_id in reversed(ids)):
        return ids
    return numbered(prefix, [task_id[-1] for task_id in ids])


def joined(parts: Sequence[Sequence[TaskId]]) -> Sequence[TaskId]:
    """The ids of all `parts`, in order."""
    if len(parts) == 1:
        return parts[0]
    alike = [part for part in parts if isinstance(part, Ids)]
    if len(alike) == len(parts) and len({part.prefix for part in alike}) == 1:
        spans = [part.numbers for part in alike if isinstance(part.numbers, range)]
        if len(spans) == len(parts) and all(a.stop == b.start for a, b in itertools.pairwise(spans)):
            return Ids(alike[0].prefix, range(spans[0].start, spans[-1].stop))
        return numbered(alike[0].prefix, list(itertools.chain.from_iterable(p.numbers for p in alike)))
    return list(itertools.chain.from_iterable(parts))


def pick(values: Sequence[T], positions: Sequence[int]) -> Sequence[T]:
    """The values at some positions. A range of `Ids` stays an `Ids`."""
    if isinstance(positions, range):
        return values[positions.start : positions.stop]
    return [values[position] for position in positions]


def others(count: int, positions: Sequence[int]) -> Sequence[int]:
    """The positions below `count` that are not among `positions`."""
    if isinstance(positions, range) and not positions.start:
        return range(positions.stop, count)
    return sorted(set(range(count)).difference(positions))


def format_id(task_id: TaskId) -> str:
    """An id as users see it: "3" is the fourth input, and "3.0" the first task that it fanned out to."""
    return ".".join(map(str, routes.visible(task_id))) or "source"


def describe_ids(ids: Iterable[TaskId]) -> str:
    """A few ids, for a message."""
    listed = sorted(ids)
    more = f" and {len(listed) - 5} more" if len(listed) > 5 else ""
    return f"task{'s' * (len(listed) > 1)} {', '.join(map(format_id, listed[:5]))}{more}"
