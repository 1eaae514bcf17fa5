"""A step as a stage of Xenna's. This runs in its workers."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from cosmos_xenna.pipelines.private.resources import Resources, WorkerMetadata
from cosmos_xenna.pipelines.private.specs import Stage
from cosmos_xenna.ray_utils.continuous_stage import (
    ContinuousInterface,
    ContinuousTaskInput,
    ContinuousTaskOutput,
)
from cosmos_xenna.ray_utils.runtime_envs import RuntimeEnv
from loguru import logger

from curator_exec.backend import Bundle, PhaseRun
from curator_exec_backends._ray.step_worker import StepWorker, WorkerSpec

_STOP_CHECK_S = 0.1


class StepStage(Stage):  # type: ignore[misc]
    """One item is one bundle."""

    def __init__(self, spec: WorkerSpec, needs: Resources, env: Mapping[str, str]) -> None:
        self._spec, self._needs, self._env = spec, needs, env
        self._worker: StepWorker | None = None

    @property
    def required_resources(self) -> Resources:
        """What Xenna books for each worker."""
        return self._needs

    @property
    def env_info(self) -> RuntimeEnv:
        """The variables that must be set before Python starts."""
        return RuntimeEnv(extra_env_vars=dict(self._env))

    def setup(self, worker_metadata: WorkerMetadata) -> None:
        """Run the step's own hooks. Their failures go to the driver, not to Xenna."""
        logger.disable("cosmos_xenna")  # Its messages would pass for the user's.
        self._worker = StepWorker(self._spec)

    def process_data(self, in_data: list[Bundle]) -> list[Bundle]:
        """All that comes of one bundle."""
        assert self._worker is not None
        (bundle,) = in_data
        return list(self._worker.stream(bundle))

    def destroy(self) -> None:
        """Tear down a worker that the autoscaler has removed."""
        if self._worker:
            self._worker.stop()


class ConcurrentStepStage(StepStage, ContinuousInterface):  # type: ignore[misc]
    """Works on the bundles in all its slots at once."""

    async def run_continuous(
        self,
        input_queue: asyncio.Queue[ContinuousTaskInput],
        output_queue: asyncio.Queue[ContinuousTaskOutput],
        stop_event: asyncio.Event,
    ) -> None:
        """Give each bundle a thread, in which it waits for the runner."""
        threads, loop = ThreadPoolExecutor(PhaseRun.CONCURRENT_BUNDLES), asyncio.get_running_loop()

        async def answer(task: ContinuousTaskInput) -> None:
            outputs = await loop.run_in_executor(threads, self.process_data, task.data)
            output_queue.put_nowait(
                ContinuousTaskOutput(task.task_id, outputs, task.timing, task.object_sizes)
            )

        async with asyncio.TaskGroup() as answers:
            while not stop_event.is_set():
                with contextlib.suppress(TimeoutError):
                    answers.create_task(answer(await asyncio.wait_for(input_queue.get(), _STOP_CHECK_S)))
