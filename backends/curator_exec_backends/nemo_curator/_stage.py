"""A Curator stage as one of ours."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from curator_exec_backends.nemo_curator import _logging  # noqa: F401

# isort: split
from loguru import logger
from nemo_curator.backends import slurm_array
from nemo_curator.backends.base import NodeInfo as CuratorNode
from nemo_curator.backends.base import WorkerMetadata
from nemo_curator.stages import base
from nemo_curator.tasks import EmptyTask, FailedTask, FileGroupTask, Task
from nemo_curator.utils import resumability_client

from curator_exec import (
    NodeInfo,
    PreviewInfo,
    ProcessingStage,
    RunInfo,
    SpecError,
    UnsupportedError,
    WorkerInfo,
    claim_output,
    count,
    task_ids,
)
from curator_exec.toolkit import report_failure, reuse_freed_memory
from curator_exec_backends.nemo_curator._caller import Caller
from curator_exec_backends.nemo_curator._settings import SettingsMapper
from curator_exec_backends.nemo_curator._tasks import annotate, plain, rows_of
from curator_exec_backends.nemo_curator._traits import (
    file_emptied_by_setup,
    is_writer,
    params_of,
    takes_no_input,
    why_not_resumable,
)


class Boundary:
    """How tasks enter the first of a row of Curator stages and leave the last. This one is for whole pipelines."""

    ends_pipeline = True

    def enter(self, task: Any, position: tuple[int, ...]) -> Any:
        """The Curator task for an input, or None if there is nothing to do."""
        if not isinstance(task, Task):
            raise TypeError(f"a NeMo Curator pipeline takes Curator tasks, not a {type(task).__name__}")
        if not isinstance(task, EmptyTask):
            task.task_id = f"0_{position[0]}"  # As Curator's Pipeline.run does, which the command bypasses.
        return task

    def leave(self, task: Any) -> Any:
        """The output for a Curator task."""
        return task

    def is_source(self, stage: Any, *, seeded: bool) -> bool:
        """Whether `stage` is the source. `seeded` says that it was called without an input."""
        return bool(stage.is_source_stage)


class CuratorStage(ProcessingStage[Any, Any]):
    """Runs one Curator stage. `first` and `last` are its place in the row of stages that share `boundary`."""

    _preload = (__name__,)  # With Curator, Ray and pandas. The multiprocess backend imports it once.

    def __init__(self, stage: Any, boundary: Boundary, *, first: bool, last: bool, tracked: bool) -> None:
        self._stage, self._boundary, self._first, self._last = stage, boundary, first, last
        self._tracked = tracked
        self._checkpointed = self._is_shard = self._singly = False
        self._refusal = ""
        self._unclaimed = file_emptied_by_setup(stage)
        self._driver_pid = os.getpid()

    def __repr__(self) -> str:
        return f"adapt({self._stage!r})"

    def _default_name(self) -> str:
        return name_of(self._stage)

    def params(self) -> Mapping[str, Any]:
        return {**params_of(self._stage), "class": type(self._stage)}

    def for_preview(self, preview: PreviewInfo) -> CuratorStage | None:
        return None if is_writer(self._stage) else self

    def before_run(self, run: RunInfo) -> None:
        self._check_record("a Ray backend on the cluster of RAY_ADDRESS, where Curator keeps its record")
        if run.checkpointed and (reason := why_not_resumable(self._stage)):
            raise SpecError(f"stage {run.stage!r} cannot resume from checkpoint_dir: {reason}")
        self._checkpointed, self._is_shard = run.checkpointed, run.shard is not None
        if run.sources and not run.shard and self._shards_itself():
            raise SpecError(
                f"in a Slurm array, stage {run.stage!r} keeps only one share of its sources, which a writer would "
                'take for all of them. Run with shard="slurm" (--shard slurm) or, to give each task all the '
                f"sources, set {slurm_array.SLURM_ARRAY_ENABLED_ENV_VAR}=0"
            )

    def _shards_itself(self) -> bool:
        is_source = self._boundary.is_source(self._stage, seeded=takes_no_input(self._stage))
        config = slurm_array.resolve_slurm_array_config(is_source)
        return config is not None and config.total_shards > 1

    def _check_record(self, needed: str) -> None:
        """Without its actor, Curator's adapter would silently record nothing for `checkpoint_path`."""
        if self._tracked and not resumability_client.is_resumability_actor_active():
            raise UnsupportedError(
                f"checkpoint_path needs {needed}. Remove it and use Executor(checkpoint_dir=...), which works "
                "on every backend"
            )

    def setup_on_node(self, node: NodeInfo) -> None:
        # By position, as stages rename the parameters.
        self._stage.setup_on_node(CuratorNode(node.node_id), WorkerMetadata())

    def setup(self, worker: WorkerInfo) -> None:
        self._check_record("workers that are connected to Ray, and this one runs in a child process")
        if os.getpid() != self._driver_pid:  # The caller's own process is left as it is.
            reuse_freed_memory()
        self._stage.setup(WorkerMetadata(worker.worker_id))
        self._threads = threading.local()

    def teardown(self) -> None:
        if self._tracked:
            # Reports to Curator's actor are not awaited. An answer shows that they have arrived.
            resumability_client.completed_resumability_sources([""])
        self._stage.teardown()

    def process_batch(self, tasks: list[Any]) -> list[Any]:
        if self._refusal:
            raise SpecError(self._refusal)
        is_source = self._boundary.is_source(self._stage, seeded=tasks[0] is None)
        entered = {at: self._enter(*pair) for at, pair in enumerate(zip(tasks, task_ids(), strict=True))}
        entered = {at: task for at, task in entered.items() if task is not None}
        slots: list[Any] = [None] * len(tasks)
        if len(entered) > 1 and self._stage.supports_batch_processing() and not self._singly:
            groups = [entered]
        else:  # Curator's default loops too, but forgets which task gave which outputs.
            groups = [{at: task} for at, task in entered.items()]
        for group in groups:
            for at, outputs in self._call(group, is_source).items():
                slots[at] = outputs[0] if len(outputs) == 1 else (output for output in outputs)
        if self._unclaimed:  # A second worker's claim fails the run, as the first one's rows are gone.
            claim_output(self._unclaimed)
            self._unclaimed = None
        return slots

    def _enter(self, task: Any, position: tuple[int, ...]) -> Any:
        if task is None:
            return EmptyTask()
        if self._first and (task := self._boundary.enter(task, position)) is None:
            return None
        return plain(task)

    def _call(self, group: Mapping[int, Any], is_source: bool) -> dict[int, list[Any]]:
        """One call of the stage. Returns the outputs by the position of the input that they count under."""
        if (caller := getattr(self._threads, "caller", None)) is None:
            caller = self._threads.caller = Caller(
                self._stage, tracked=self._tracked, is_shard=self._is_shard
            )
        positions, inputs = list(group), list(group.values())
        rows = [rows_of(task) for task in inputs]
        answer, outputs, in_order = caller(inputs, is_source=is_source)
        if in_order:
            kept = set(map(id, outputs))
            shares = [
                ([at], n, [t], [t] * (id(t) in kept))
                for at, n, t in zip(positions, rows, answer, strict=True)
            ]
        else:
            if len(inputs) > 1 and self._checkpointed and outputs:
                self._guard_checkpoint(inputs, outputs)
            shares = [(positions, sum(rows), answer, outputs)]
        for name, amount in outputs[0]._stage_perf[-1].custom_metrics.items() if outputs else ():
            count(name, amount)
        by_position = {}
        for owners, rows_in, answered, going_on in shares:
            if any(isinstance(task, FailedTask) for task in answered):
                for at in owners:
                    report_failure("the stage returned a FailedTask", task=at)
            written = rows_in if len(going_on) == 1 else 1  # A writer's file holds the rows it was given.
            by_position[owners[0]] = [self._leave(task, written, is_source) for task in going_on]
        return by_position

    def _leave(self, task: Any, written: int, is_source: bool) -> Any:
        if self._last and not isinstance(task := self._boundary.leave(task), Task):
            return task
        rows = written if isinstance(task, FileGroupTask) else rows_of(task)
        return annotate(task, rows, keyed=is_source and (self._checkpointed or self._is_shard))

    def _guard_checkpoint(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Tasks were merged or moved, so the checkpoint could not tell which sources to redo if an output failed later."""
        if self._last and self._boundary.ends_pipeline:
            return
        what = (
            f"{name_of(self._stage)} turned {len(inputs)} tasks into {len(outputs)} that do not match them by "
            "position, which checkpoint_dir cannot follow"
        )
        if isinstance(outputs[0], FileGroupTask) and not isinstance(inputs[0], FileGroupTask):
            self._refusal = f"{what}. Remove {outputs[0].data}, and give the stage batch_size=1"
        else:
            logger.warning(f"{what}: from now on it gets one task at a time")
            self._singly = True
        raise SpecError(what)  # The core then calls the stage on each task alone.


def name_of(stage: Any) -> str:
    """The stage's name, or its class's if it has none of its own."""
    return (
        str(stage.name) if stage.name not in (None, "", base.ProcessingStage.name) else type(stage).__name__
    )


def expand(stages: Iterable[Any]) -> list[Any]:
    """`stages`, with each Curator composite replaced by its tuned children."""
    flat = []
    for stage in stages:
        if isinstance(stage, base.CompositeStage):
            flat += expand(stage.decompose_and_apply_with())
        else:
            flat.append(stage)
    return flat


def wrap(
    stages: Iterable[Any], boundary: Boundary, mapper: SettingsMapper, *, tracked: bool = False
) -> list[CuratorStage]:
    """Our stages for a row of Curator's, or one `SpecError` with every setting that is refused."""
    flat, wrapped = expand(stages), []
    for at, stage in enumerate(flat):
        ours = CuratorStage(stage, boundary, first=at == 0, last=at == len(flat) - 1, tracked=tracked)
        try:
            wrapped.append(ours.with_(**mapper.settings_of(stage, name_of(stage))))
        except SpecError as error:
            mapper.problems += error.problems
    mapper.finish()
    return wrapped
