"""A global step as a program: a generator that yields rounds of jobs, and is sent each round's results.

The program runs on the driver, and handles only the names of files. Each round is one pass through a phase of
the pipeline, so the engine schedules its jobs and a checkpoint records them.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs

from curator_exec import CuratorError
from curator_exec_stages._base.exchange.store import Store

T = TypeVar("T")

# How much data a job holds at once. Jobs are sized by it, and one that gets more reads it in pieces.
JOB_BYTES = 64 << 20
_MOST_BATCHES_IN_ONE_JOB = 1024
_VERSION = 1  # Raise it when a program would plan other jobs from the same results.


@attrs.frozen
class Job:
    """A call for a worker: `function(store, *arguments)`.

    Attributes:
        history: The file with the results of the rounds before this job's.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    history: str = ""
    num_rows = 0

    def run(self, store: Store) -> Done:
        return Done(self.function(store, *self.arguments), self.history)


@attrs.frozen
class Done:
    """What a job returned."""

    result: Any
    history: str
    num_rows = 0


Program: TypeAlias = Generator[list[Job], list[Any], T]


def job(function: Callable[..., Any], *arguments: Any) -> Job:
    """A job that calls `function(store, *arguments)`."""
    return Job(function, arguments)


def joined_if_small(
    size: int, batches: int, program: Callable[..., Program[T]], *arguments: Any
) -> Program[T]:
    """`program(*arguments)`. Over little data it runs as one job, as a round costs an engine more than that."""
    if size > JOB_BYTES or batches > _MOST_BATCHES_IN_ONE_JOB:
        return (yield from program(*arguments))
    result: T = (yield [job(run_here, program, *arguments)])[0]
    return result


def run_here(store: Store, program: Callable[..., Program[T]], *arguments: Any) -> T:
    """Run all of a program's jobs in this process."""
    rounds = program(*arguments)
    outputs = _next_round(rounds, None)
    while not isinstance(outputs, StopIteration):
        outputs = _next_round(rounds, [task.run(store).result for task in outputs])
    result: T = outputs.value
    return result


def _next_round(rounds: Program[Any], results: Any) -> list[Job] | StopIteration:
    """The next jobs, or the StopIteration that holds the program's value."""
    try:
        jobs = rounds.send(results)
        while not jobs:
            jobs = rounds.send([])
    except StopIteration as end:
        return end
    return jobs


class Rounds:
    """On the driver: takes a program from one barrier to the next.

    A generator cannot be stored. So each round's results are, and a resumed run plays them to a new one.
    """

    def __init__(self, store: Store, program: Callable[[Sequence[Any]], Program[list[Any]]]) -> None:
        self._store, self._program = store, program
        self._live: tuple[str, Program[list[Any]]] | None = None

    def start(self, parts: Sequence[Any]) -> list[Any]:
        """The first round's jobs; or the program's value, if it has no jobs."""
        return self._continued(self._program(parts), None, ("", parts))

    def advance(self, done: Sequence[Done]) -> list[Any]:
        """The next round's jobs, or the program's value."""
        history, results = done[0].history, [task.result for task in done]
        rounds = self._live[1] if self._live and self._live[0] == history else self._replayed(history)
        return self._continued(rounds, results, (history, results))

    def started_with(self, first: Job) -> Sequence[Any]:
        """What `start` was given, from one of the jobs that it returned."""
        parts: Sequence[Any] = self._store.load(first.history)[2]
        return parts

    def _continued(self, rounds: Program[list[Any]], results: Any, entry: tuple[str, Any]) -> list[Any]:
        self._live = None
        if isinstance(outputs := _next_round(rounds, results), StopIteration):
            return list(outputs.value)
        history = self._store.save("round", (_VERSION, *entry))
        self._live = history, rounds
        return [Job(task.function, task.arguments, history) for task in outputs]

    def _replayed(self, history: str) -> Program[list[Any]]:
        version, earlier, results = self._store.load(history)
        if version != _VERSION:
            raise CuratorError("another release planned this step's work: use it, or a new checkpoint_dir")
        rounds = self._replayed(earlier) if earlier else self._program(results)
        _next_round(rounds, results if earlier else None)
        return rounds
