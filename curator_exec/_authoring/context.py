"""What a stage is told about its run, node, worker and task, and what it can report back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import attrs

from curator_exec._model import routes
from curator_exec._model.distribution import Distribution
from curator_exec._model.errors import CuratorError
from curator_exec._model.shard import Shard

TaskId = tuple[int, ...]


@attrs.frozen(kw_only=True)
class NodeInfo:
    """The node that `setup_on_node` prepares."""

    node_id: str


@attrs.frozen(kw_only=True)
class WorkerInfo:
    """The worker that `setup` prepares.

    Attributes:
        devices: The ids of this worker's accelerators by resource name: `{"GPU": ("0",)}`. Empty when it
            asked for none.
    """

    node_id: str
    worker_id: str
    devices: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class RunInfo:
    """The run, as `before_run` and `after_run` see it.

    Attributes:
        run_id: Different for every call of `run` or `stream`.
        stage: This stage's name in the pipeline.
        pipeline: The pipeline's name.
        fingerprint: A digest of every stage's class and `params()`.
        work_dir: A folder for intermediate files, shared by the run's stages. It lies inside the
            checkpoint if there is one. Otherwise it is on the driver's machine and is removed afterwards.
        checkpointed: Whether the run has a checkpoint.
        resumed: Whether the checkpoint already holds finished work.
        keeps_work: Whether the run was told to accept the work of a changed pipeline, by `on_change="keep"`.
        claimed: In `after_run`: every name that this stage passed to `claim_output`, in this run or for a
            source that the checkpoint let it skip. In `before_run`: those that the checkpoint holds.
        keeps_dropped: Whether the run keeps the rows that stages drop, for `write_dropped` or for a preview.
        notes: The note of each claimed name that has one.
        inputs: If a stage writes a folder: the paths that the run's readers were given.
        sources: If a stage writes a folder: what the run is made from, each with its version if that is known.
            These are the readers' files. Without a reader they are the inputs, or else the first stage.
        shard: This run's `number` and the `total`, if it does one share of the sources.
        shares: In a shard's `after_run`, if a stage writes a folder: a digest of the sources in each shard's
            share, as this run saw them. It is empty for a share without sources.
        is_last: Whether this stage's outputs go straight to the caller.
        earlier_stages, later_stages: The classes of the pipeline's other stages in order, with composites expanded.
        follows_barrier: Whether a barrier comes before this stage, so that its tasks may mix the sources.
        failures: In `after_run`: how many tasks the run skipped, in any stage.
        metrics: In `after_run`: the sum of each metric that this stage passed to `count`.
        rows_in: In `after_run`: how many rows this stage was given.
    """

    run_id: str
    stage: str
    fingerprint: str
    work_dir: str
    checkpointed: bool = False
    resumed: bool = False
    keeps_work: bool = False
    claimed: frozenset[str] = frozenset()
    keeps_dropped: bool = False
    notes: Mapping[str, str] = attrs.field(factory=dict, hash=False, repr=False)
    pipeline: str = ""
    inputs: tuple[str, ...] = ()
    sources: Mapping[str, str] = attrs.field(factory=dict, hash=False, repr=False)
    shard: Shard | None = None
    shares: tuple[str, ...] = attrs.field(default=(), repr=False)
    is_last: bool = True
    earlier_stages: tuple[type, ...] = attrs.field(default=(), repr=False)
    later_stages: tuple[type, ...] = attrs.field(default=(), repr=False)
    follows_barrier: bool = False
    failures: int = 0
    metrics: Mapping[str, float] = attrs.field(factory=dict, hash=False)
    rows_in: int = 0


class FailedPart(NamedTuple):
    """A failure of a part of a task, such as a row. The rest of the task goes on."""

    task_id: TaskId
    error: str
    input: str = ""
    traceback: str = ""
    task: bytes | None = None
    files: tuple[str, ...] = ()


class DroppedRows(NamedTuple):
    """Rows that a stage dropped: a batch or a list of dictionaries, with a reason and a value for each.

    Attributes:
        source: Where a list's rows came from.
        is_reported: False if the stage did not name them, and the run found them missing.
    """

    rows: Any
    reasons: list[str]
    values: list[Any]
    source: str | None = None
    is_reported: bool = True


class Call:
    """The call of a stage that is under way. Its reports count only if it succeeds."""

    __slots__ = ("branch", "dropped", "ids", "reports")
    stage = ""

    def __init__(self) -> None:
        self.ids: tuple[TaskId, ...] = ()
        self.branch: routes.Markers = ()
        self.reports: list[tuple[str, str, Any]] = []
        self.dropped: list[DroppedRows] | None = None  # A list only in a run that keeps dropped rows.


_call: ContextVar[Call | None] = ContextVar("call", default=None)


class _Active:
    """The call of this thread, or of this asyncio task."""

    @property
    def call(self) -> Call | None:
        return _call.get()

    @call.setter
    def call(self, call: Call | None) -> None:
        _call.set(call)


active = _Active()


def task_ids() -> tuple[TaskId, ...]:
    """The ids of the tasks in this call: one in `process`, one per task in `process_batch`.

    An id is the input's position followed by the position at each fan-out, so ids sort in input order and
    are the same on every backend. They shift when inputs are added or removed.
    """
    if active.call is None or not active.call.ids:
        raise CuratorError("task_ids() is available only while a pipeline calls process or process_batch")
    return tuple(routes.visible(task_id, active.call.branch) for task_id in active.call.ids)


def position_in_source() -> TaskId:
    """The id of this call's first task, less its source's position, which shifts when inputs are added.

    Outside a run it is empty.
    """
    if active.call is None or not active.call.ids:
        return ()
    return routes.visible(routes.without_source(active.call.ids[0]), active.call.branch)


output_folders: ContextVar[tuple[str, ...]] = ContextVar("output_folders", default=())


def run_outputs() -> tuple[str, ...]:
    """While the driver checks and prepares a run: the resolved paths of the folders that its writers fill."""
    return output_folders.get()


def _report(kind: str, name: str, amount: float) -> None:
    if (call := _call.get()) is not None:
        call.reports.append((kind, str(name), amount + 0))  # A non-number fails in the caller.


def count(name: str, amount: float = 1) -> None:
    """Add to one of the stage's own metrics. Outside a run this does nothing."""
    _report("metric", name, amount)


def count_dropped(
    reason: str | list[str], rows: Any = 1, *, values: Iterable[Any] | None = None, source: str | None = None
) -> None:
    """Record that this call dropped rows, and why. Outside a run this does nothing.

    For the rows of a `DocumentBatch`, its method `drop_rows` is the shorter way.

    Args:
        reason: A short label, by which the rows are counted, or a list with a label for each row.
        rows: How many rows went, or the rows themselves, as a batch or a list of dictionaries. The run's
            `write_dropped` keeps those, and a preview shows them.
        values: For each row, the number that was measured, or text that names what it matched.
        source: The file and the line that a list of rows came from. A batch knows its own.
    """
    if (call := _call.get()) is None:
        return
    if isinstance(rows, str) or not hasattr(rows, "__len__"):
        _report("drop", str(reason), rows)
        return
    reasons = reason if isinstance(reason, list) else [reason] * len(rows)
    if isinstance(rows, Mapping) or len(reasons) != len(rows):
        raise ValueError("count_dropped() takes a list of rows, with one reason for all or one for each")
    for label, amount in Counter(reasons).items():
        _report("drop", label, amount)
    if call.dropped is not None and reasons:
        measured = [None] * len(rows) if values is None else list(values)
        if len(measured) != len(rows):
            raise ValueError(f"count_dropped() got {len(measured)} values for {len(rows)} rows")
        call.dropped.append(DroppedRows(rows, reasons, measured, source))


def observe(name: str, values: Any, *, minimum: float | None = None, maximum: float | None = None) -> None:
    """Add numbers to one of the stage's distributions. Outside a run this does nothing.

    The run's result has it as `StageStats.distributions[name]`, and the HTML report draws it as a histogram.

    Args:
        values: A number, or any iterable or array of them. None, NaN and infinities are left out.
        minimum: The lowest value that the stage keeps, if it has such a threshold. The histogram marks it.
        maximum: The highest value that the stage keeps.
    """
    if (call := _call.get()) is None:
        return
    if convert := getattr(values, "to_pylist", None) or getattr(values, "tolist", None):
        values = convert()
    try:
        observed = Distribution.of(
            list(values) if isinstance(values, Iterable) else [values], minimum, maximum
        )
    except TypeError as error:
        raise TypeError(f"observe({name!r}, ...) takes a number or a flat list of numbers: {error}") from None
    call.reports.append(("distribution", str(name), observed))


def report_failure(error: str, *, task: int = 0, files: Sequence[str] = ()) -> None:
    """List the call's `task`-th task as failed, while the call and the run go on, whatever `on_error` says.

    Args:
        files: The files at fault, if they are only some of the task's.
    """
    if (call := _call.get()) is not None:
        call.reports.append(("failure", "", FailedPart(call.ids[task], error, files=tuple(files))))


def claim_output(name: str, note: str = "") -> None:
    """Record that this call wrote the file `name`. Outside a run this does nothing.

    Two tasks of a stage that claim one name fail the run; a repeat of one task does not. The checkpoint
    remembers claims, and `after_run` gets them all, so that a writer can remove what is stale.

    Args:
        note: Any text, such as a checksum. The hooks find it in `RunInfo.notes`. Any number of tasks may claim
            the empty name; each different note of theirs is in `RunInfo.claimed`, after a NUL character.
    """
    _report("claim", f"{name}\0{note}" if note else name, 0)


def revoke_output(name: str) -> None:
    """In `before_run`: the claimed file `name` is gone or changed, so the source that wrote it is done again."""
    _report("revoke", name, 0)
