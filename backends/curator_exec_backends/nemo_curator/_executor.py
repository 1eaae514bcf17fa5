"""The executor that Curator's `Pipeline.run` takes."""

from __future__ import annotations

import copy
import inspect
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from nemo_curator.backends.base import BaseExecutor
from nemo_curator.pipeline import Pipeline as CuratorPipeline
from nemo_curator.tasks import EmptyTask, Task

from curator_exec import Pipeline, RunResult
from curator_exec.backend import Backend
from curator_exec_backends.nemo_curator._settings import SettingsMapper
from curator_exec_backends.nemo_curator._stage import Boundary, wrap
from curator_exec_backends.nemo_curator._tasks import annotate, plain, rows_of


class Executor(BaseExecutor):  # type: ignore[misc]
    """Runs a NeMo Curator pipeline on one of our backends: `pipeline.run(executor=Executor())`.

    Curator's settings hold on every backend, whether they come from `ray_stage_spec()`, `xenna_stage_spec()` or
    `config`:

    - Resources, `batch_size` and the worker counts mean the same, but a pool that cannot fit is an error.
    - `max_calls_per_worker`, `is_fanout_stage`, `ray_num_cpus`, `num_run_attempts_python`, `ignore_failures` and the
      `env_vars` of `runtime_env` become our settings.
    - Those that only tune Curator's executors, such as `slots_per_actor` or `execution_mode`, are logged as ignored.
    - Its GPU dedup stages, `ray_remote_args`, `reserved_cpus`, `reserved_gpus`, the other keys of `runtime_env` and any
      unknown key are refused.

    What `setup_on_node` stores on `self` is discarded. A `FailedTask` is listed in `result.failures`, and the run goes
    on. A call is repeated after a crash, so a stage that appends to a file may repeat rows. A stage that calls named
    Ray actors needs a Ray backend.

    With `checkpoint_dir`, each output must trace back to one source. So a `process_batch` that merges or reorders tasks
    gets one task at a time, or fails the run if it has written files. Stages with `is_resumable=False`, and writers
    that would erase finished work, are refused. Curator's own `checkpoint_path` works on the Ray backends, but does not
    notice a changed file or stage.

    Args:
        backend: As for our `Pipeline.run`. A mapping in its place is `config`, as Curator's executors take it.
        config: The config of the Curator executor that this one replaces.
        ignore_head_node: Keep every worker off the cluster's head node.
        options: The other options of our `Pipeline.run`, such as `checkpoint_dir` and `report`.

    Attributes:
        result: The `RunResult` of the last run that finished, with its counts and failures.
    """

    def __init__(
        self,
        backend: str | Backend | Mapping[str, Any] | None = None,
        *,
        config: Mapping[str, Any] | None = None,
        ignore_head_node: bool = False,
        **options: Any,
    ) -> None:
        if isinstance(backend, Mapping):
            config = {**backend, **(config or {})}
            backend = None
        super().__init__(dict(config or {}), ignore_head_node)
        self.backend, self.options = backend, options
        self.result: RunResult | None = None

    def execute(self, stages: Sequence[Any], initial_tasks: Sequence[Any] | None = None) -> list[Any]:
        """Run Curator's `stages`, and return the last one's tasks in input order."""
        self.result = None
        if not stages:
            return []
        name, checkpoint_path = _calling_run()
        pipeline = self._pipeline(name, stages, tracked=checkpoint_path is not None)
        self.result = pipeline.run(self._inputs(initial_tasks or ()), backend=self.backend, **self.options)
        if checkpoint_path is not None and self.result.backend == "ray_actor_pool":
            _check_work_was_left(self.result, checkpoint_path)
        return [plain(task) for task in self.result.outputs]

    def convert(self, pipeline: Any) -> Pipeline:
        """The `Pipeline` of ours that this executor runs for a Curator pipeline."""
        built = copy.copy(pipeline)
        built.stages = [copy.copy(stage) for stage in pipeline.stages]
        built.build()
        return self._pipeline(built.name, built.stages, tracked=False)

    def explain(self, pipeline: Any, cluster: Any = None) -> Any:
        """As our `Pipeline.explain`, for a Curator pipeline. Starts nothing."""
        return self.convert(pipeline).explain(self.backend, cluster, fuse=self.options.get("fuse", True))

    def _pipeline(self, name: str, stages: Sequence[Any], *, tracked: bool) -> Pipeline:
        mapper = SettingsMapper(self.config, ignore_head_node=self.ignore_head_node)
        return Pipeline(name.strip() or "pipeline", wrap(stages, Boundary(), mapper, tracked=tracked))

    def _inputs(self, tasks: Sequence[Any]) -> list[Any] | None:
        if len(tasks) < 2 and all(isinstance(task, EmptyTask) for task in tasks):
            return None
        keyed = self.options.get("checkpoint_dir") is not None
        return [
            annotate(copy.copy(task), rows_of(task), keyed=keyed) if isinstance(task, Task) else task
            for task in tasks
        ]


def _check_work_was_left(result: RunResult, checkpoint_path: object) -> None:
    """Curator's actor pool raises this, and its tests count on that. Its other executors return no tasks."""
    source, *others = result.stages.values()
    if others and not source.tasks_out:
        raise ValueError(f"No tasks to process: the source gave none that {checkpoint_path} lacks")


def _calling_run() -> tuple[str, object]:
    """The pipeline's name and `checkpoint_path`, which Curator's `Pipeline.run` does not pass to an executor."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is CuratorPipeline.run.__code__:
            return frame.f_locals["self"].name, frame.f_locals["checkpoint_path"]
    return "pipeline", None
