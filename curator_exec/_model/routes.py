"""How a task's id names the branches that it has entered.

A `Branch` compiles to a line of steps. Its fork adds a marker, a negative number, to each copy's id, and a
stage inside a branch takes only the tasks with its marker. Payloads stay as they are, and ids still sort by
input, then branch.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
MOST_BRANCHES = 1000

Markers = tuple[int, ...]
"""The markers of the branches around a stage, outermost first."""


class _NoInput:
    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


NO_INPUT = _NoInput()
"""What a fork passes on in place of the None that a source is called with, as None would be a drop."""


def marker(fork: int, position: int) -> int:
    """The marker of a branch, by its position in the pipeline's `fork`-th fork."""
    return position - MOST_BRANCHES * (fork + 1)


def takes(branch: Markers, task_id: Sequence[int]) -> bool:
    """Whether a stage in `branch` is called on this task."""
    return not branch or branch[-1] in task_id


def visible(task_id: Sequence[int], branch: Markers = ()) -> tuple[int, ...]:
    """An id as a stage in `branch` sees it: as if that branch ran alone, and with positions for markers."""
    return tuple(n % MOST_BRANCHES if n < 0 else n for n in task_id if n not in branch)


Source = int | tuple[int, ...]
"""Names the source that a task descends from: by its position, or inside a branch by its whole id."""


def source_of(task_id: Sequence[int]) -> Source | None:
    """The source of a task. None for the calls that find the sources, whose ids hold only markers."""
    for at, number in enumerate(task_id):
        if number >= 0:
            return tuple(task_id[: at + 1]) if at else number
    return None


def in_branch(identity: str, source_id: Sequence[int]) -> str:
    """A source's identity, which tells it from an equal source that another branch has found."""
    return "".join(f"{number}/" for number in source_id[:-1]) + identity


def without_source(task_id: Sequence[int]) -> tuple[int, ...]:
    """An id less its source's position, which shifts when other sources are added."""
    at = next((at for at, number in enumerate(task_id) if number >= 0), len(task_id))
    return (*task_id[:at], *task_id[at + 1 :])


def apart(first: Markers, second: Markers) -> bool:
    """Whether no task can pass both places, as they lie in different branches of one fork."""
    return any(a != b and _fork(a) == _fork(b) for a, b in zip(first, second, strict=False))


def around_barrier(
    branch: Markers, others: Iterable[tuple[Sequence[int], T]], outputs: Iterable[T]
) -> list[tuple[Markers, T]]:
    """The inputs of the phase after a barrier in `branch`: its `outputs` and the `others`, branch by branch.

    Ids start again after a barrier, so each input comes with what is to be added to its new id.
    """
    forks = set(map(_fork, branch))
    routed = [
        *((without_source(task_id), task) for task_id, task in others),
        *((branch, t) for t in outputs),
    ]
    return sorted(routed, key=lambda item: [n for n in item[0] if _fork(n) in forks])


def _fork(marker: int) -> int:
    return marker // MOST_BRANCHES
