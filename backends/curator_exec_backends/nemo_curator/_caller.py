"""Calls a Curator stage through Curator's own adapter, which gives ids, records timings and shards sources."""

from __future__ import annotations

import copy
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from nemo_curator.backends import base


class _Recorder:
    """Stands in for the stage. It keeps the stage's answer, whose Nones and FailedTasks the adapter strips."""

    def __init__(self, stage: Any) -> None:
        self._stage = stage
        self.is_source_stage = False
        self.answer: list[Any] = []
        self.in_order = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def process_batch(self, tasks: list[Any]) -> list[Any]:
        origins = {id(part): at for at, task in enumerate(tasks) for part in (task, task._stage_perf)}
        self.answer = list(self._stage.process_batch(tasks))
        self.in_order = len(self.answer) == len(tasks) and all(
            _origin(task, origins) in (at, None) for at, task in enumerate(self.answer)
        )
        if len(self.answer) > 1:
            self.answer = list(_unshared(self.answer))
        return self.answer


def _origin(task: Any, origins: Mapping[int, int]) -> int | None:
    """The position of the input that `task` is, or whose `_stage_perf` it took over, as Curator's stages do."""
    return None if task is None else origins.get(id(task), origins.get(id(task._stage_perf)))


def _unshared(siblings: list[Any]) -> Iterator[Any]:
    """Curator's stages count on a pickle between stages to separate siblings, and fused stages have none."""
    seen: set[int] = set()
    for sibling in siblings:
        if (task := copy.copy(sibling)) is not None:
            task._stage_perf = list(task._stage_perf)
            task._metadata = copy.deepcopy(task._metadata)
            if id(sibling.data) in seen:
                task.data = copy.deepcopy(task.data)
            seen.add(id(sibling.data))
        yield task


class Outcome(NamedTuple):
    """One call of a stage."""

    answer: list[Any]  # All that the stage returned.
    outputs: list[Any]  # Those of its tasks that go on.
    in_order: bool  # Whether the answer has one entry for each input, in the inputs' order.


class Caller:
    """One thread's way to call a stage.

    Args:
        tracked: Whether Curator's `checkpoint_path` is in use.
        is_shard: Whether the run divides the sources, so that Curator must not divide them again.
    """

    def __init__(self, stage: Any, *, tracked: bool, is_shard: bool) -> None:
        self._recorder = _Recorder(stage)
        self._adapter = base.BaseStageAdapter(self._recorder)
        # The adapter would ask Ray's head for the checkpoint actor at every call, which takes longer than a
        # small task. This copy of its method has the answer already; Curator's module stays as it is.
        names = {**vars(base), "is_resumability_actor_active": lambda: tracked}
        if is_shard:
            names["resolve_slurm_array_config"] = lambda is_source_stage: None
        self._process_batch = types.FunctionType(base.BaseStageAdapter.process_batch.__code__, names)

    def __call__(self, tasks: list[Any], *, is_source: bool) -> Outcome:
        self._recorder.is_source_stage = is_source
        outputs = self._process_batch(self._adapter, tasks)
        answer, self._recorder.answer = self._recorder.answer, []
        return Outcome(answer, outputs, self._recorder.in_order)
