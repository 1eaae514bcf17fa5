"""The plain records that the driver and its workers exchange."""

from __future__ import annotations

from collections.abc import Set
from typing import Any

import attrs

from curator_exec._authoring.context import FailedPart, TaskId
from curator_exec._model.distribution import Distribution, add_distribution
from curator_exec._model.settings import Settings
from curator_exec._model.shard import Shard
from curator_exec._worker.node_check import NodeCheck
from curator_exec._worker.shipping import LocalCode

_FIGURES = ("tasks_in", "tasks_out", "rows_in", "rows_out", "dropped", "retries", "busy_s")


def numbered_key(identity: str, earlier: int) -> str:
    """A source's key in the checkpoint, which tells it from the `earlier` sources that are equal to it."""
    return f"{identity}#{earlier}" if earlier else identity


@attrs.frozen(kw_only=True)
class Assignment:
    """All that a worker needs to serve one step. The stages stay pickled until its environment is ready.

    Attributes:
        node_check: None if the workers are all on the driver's machine.
        discards: The driver wants only the ids of the step's outputs.
        finished: For a source stage in a run with a checkpoint: the keys of the sources to skip.
        counts_by_source: The run has a checkpoint, which keeps each source's counts.
        dropped_writer: The pickle of the stage that takes all dropped rows, if the run keeps them.
        shard: The run's share of the sources, if it does not do them all.
    """

    run_id: str
    step: int
    settings: tuple[Settings, ...]
    stages: tuple[bytes, ...]
    code: LocalCode
    key: bytes | None
    keep_failed: bool
    counts_by_source: bool = False
    dropped_writer: bytes | None = None
    node_check: NodeCheck | None = None
    discards: bool = False
    finished: Set[str] | None = None
    shard: Shard | None = None


@attrs.frozen
class LocalCause:
    """An exception, for as long as it stays in its process. Its pickle is empty."""

    error: BaseException | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalCause, ()


@attrs.frozen(kw_only=True)
class ErrorInfo:
    """A failure of one stage, as text, so that it travels whatever the exception was."""

    stage: str
    task_id: TaskId | None
    error: str
    traceback: str = ""
    input: str = ""
    rows: int | None = None
    files: tuple[str, ...] = ()
    task: bytes | None = None
    cause: LocalCause = attrs.field(default=LocalCause(), eq=False, repr=False)


@attrs.define
class StageCounters:
    """One stage's counts for some tasks."""

    tasks_in: int = 0
    tasks_out: int = 0
    rows_in: int = 0
    rows_out: int = 0
    dropped: int = 0
    retries: int = 0
    busy_s: float = 0
    drops: dict[str, float] = attrs.field(factory=dict)
    metrics: dict[str, float] = attrs.field(factory=dict)
    distributions: dict[str, Distribution] = attrs.field(factory=dict)
    claims: list[tuple[TaskId, str]] = attrs.field(factory=list)
    failed_parts: list[FailedPart] = attrs.field(factory=list)

    def add(self, other: StageCounters) -> None:
        """Take in `other`."""
        add_counts(self, other)
        self.claims += other.claims
        self.failed_parts += other.failed_parts

    def times(self, factor: int) -> StageCounters:
        """The sums for `factor` sets of tasks like these. The distributions are left out."""
        drops, metrics = ({name: factor * n for name, n in own.items()} for own in (self.drops, self.metrics))
        figures = {field: factor * getattr(self, field) for field in _FIGURES}
        return StageCounters(**figures, drops=drops, metrics=metrics)


def add_counts(total: Any, counters: Any) -> None:
    """Add `counters` to the attributes of the same names on `total`."""
    for field in _FIGURES:
        setattr(total, field, getattr(total, field) + getattr(counters, field))
    for sums, counts in ((total.drops, counters.drops), (total.metrics, counters.metrics)):
        for name, amount in counts.items():
            sums[name] = sums.get(name, 0) + amount
    for name, observed in counters.distributions.items():
        add_distribution(total.distributions, name, observed)


@attrs.frozen
class LogLine:
    """A line that a stage printed or logged. `channel` is "stdout", "stderr" or a log level."""

    stage: str
    channel: str
    text: str
    level: int | None = None  # A log level's number.
