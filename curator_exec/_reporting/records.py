"""What a run records. The driver keeps these up to date while it runs; times count from its start."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any, Literal

import attrs

from curator_exec._model.distribution import Distribution
from curator_exec._model.errors import CuratorError
from curator_exec._spec.spec import PipelineSpec, StepSpec


@attrs.frozen(kw_only=True)
class Failure:
    """A task that a stage gave up on.

    Attributes:
        input: A short view of the task.
        rows: Its `num_rows`, if it has that.
        files: Its `source_files`, if it has that: the input files that its rows came from.
    """

    stage: str
    task_id: str
    error: str
    traceback: str = attrs.field(default="", repr=False)
    input: str = ""
    rows: int | None = None
    files: tuple[str, ...] = ()
    _kept: bytes | None = attrs.field(default=None, repr=False)

    @property
    def task(self) -> Any:
        """The task as the stage received it. Needs `keep_failed=True`."""
        if self._kept is None:
            raise CuratorError(
                f"task {self.task_id} was not kept: run with keep_failed=True, and make sure that it pickles"
            )
        from curator_exec._worker.codec import decode

        return decode(pickle.loads(self._kept).items[0])


@attrs.define(kw_only=True)
class StageStats:
    """One stage's counts. A call that was repeated counts once.

    Attributes:
        dropped: Tasks that gave no output.
        drops: Rows by the reason that the stage gave to `count_dropped`.
        distributions: What the stage passed to `observe`, by name.
        restarts: Worker processes that were replaced, after a death, a timeout or `max_calls`.
        peak_memory: The most bytes that one of its worker processes held. Fused stages share the figure.
        workers_per_node: The most workers that it had at once, by node id.
    """

    tasks_in: int = 0
    tasks_out: int = 0
    rows_in: int = 0
    rows_out: int = 0
    dropped: int = 0
    failed: int = 0
    retries: int = 0
    restarts: int = 0
    setup_s: float = 0
    busy_s: float = 0
    peak_memory: int = 0
    drops: dict[str, float] = attrs.field(factory=dict)
    metrics: dict[str, float] = attrs.field(factory=dict)
    distributions: dict[str, Distribution] = attrs.field(factory=dict)
    workers_per_node: dict[str, int] = attrs.field(factory=dict)


@attrs.define(kw_only=True)
class WorkerRecord:
    """The life of one worker."""

    id: str
    step: int
    node_id: str
    asked_s: float
    ready_s: float | None = None
    ended_s: float | None = None
    died: bool = False
    busy_s: float = 0
    tasks: int = 0


@attrs.define(kw_only=True)
class StepStatus:
    """Where a step stands.

    Attributes:
        queued: Tasks that wait for it.
        workers: Workers that are set up.
        pending: Workers that are starting, or for which there is no room yet.
        total: How many tasks it gets in this run, once that is known.
        waiting: What keeps it from starting, if anything does.
        held_back: It gets no work until the next step's queue has room.
    """

    spec: StepSpec
    queued: int = 0
    workers: int = 0
    pending: int = 0
    total: int | None = None
    waiting: str | None = None
    held_back: bool = False
    finished: bool = False


@attrs.frozen(kw_only=True)
class Bottleneck:
    """The stage that took the longest for the workers that it had.

    Attributes:
        reason: What was measured.
        advice: What should help.
        change: The advice as keywords for the stage's `with_`. Empty when no setting would help.
    """

    stage: str
    reason: str
    advice: str
    change: Mapping[str, Any] = attrs.field(factory=dict, hash=False)


@attrs.define(kw_only=True)
class RunRecord:
    """The data of a `RunResult`, which the views in this package present."""

    name: str
    backend: str
    run_id: str
    status: Literal["running", "finished", "failed", "stopped"] = "running"
    error: str | None = None
    seconds: float = 0
    outputs: list[Any] = attrs.field(factory=list, repr=False)
    failures: list[Failure] = attrs.field(factory=list)
    stages: dict[str, StageStats] = attrs.field(factory=dict)
    sources_skipped: int = 0
    notes: list[str] = attrs.field(factory=list)
    _spec: PipelineSpec | None = attrs.field(default=None, repr=False)
    # The counts of the work that was not done again, and how many of its sources came without any.
    _earlier: dict[str, StageStats] = attrs.field(factory=dict, repr=False)
    _uncounted: int = attrs.field(default=0, repr=False)
    _described: Mapping[str, Any] | None = attrs.field(default=None, repr=False)
    _steps: list[StepStatus] = attrs.field(factory=list, repr=False)
    _workers: list[WorkerRecord] = attrs.field(factory=list, repr=False)

    @property
    def failed_inputs(self) -> list[Any]:
        """The skipped tasks, as the stages that failed on them received them. Needs `keep_failed=True`."""
        return [failure.task for failure in self.failures]
