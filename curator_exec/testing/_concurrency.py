"""Conformance tests of stages that have many calls in flight."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator
from typing import Any

from curator_exec import Pipeline, ProcessingStage, Resources, WorkerInfo, count, stage, task_ids
from curator_exec.testing._probes import Log, Probe


class Concurrency:
    def test_async_calls_overlap_and_stay_exact(self, backend: Any, log: Log) -> None:
        class Fetch(ProcessingStage[int, Any]):
            async def setup(self, worker: WorkerInfo) -> None:
                self.loop, self.others, self.all_done = asyncio.get_running_loop(), 0, asyncio.Event()
                log.add("setup")

            async def process(self, task: int) -> AsyncIterator[Any]:
                count("calls")
                yield task
                if task == 0:  # It ends only if it holds up none of the others.
                    await self.all_done.wait()
                elif task == 5 and log.first_time("flaky"):
                    raise OSError("once")
                elif task == 7:
                    raise ValueError("always")
                else:
                    await asyncio.sleep(0.001 * (task % 3))
                    self.others += 1
                    if self.others == 58:
                        self.all_done.set()
                yield task_ids()

            async def teardown(self) -> None:
                log.add("teardown", same_loop=asyncio.get_running_loop() is self.loop)

        fetch = Fetch().with_(num_workers=1, concurrency=4, retries=1, retry_backoff_s=0, on_error="skip")
        result = Pipeline("p", [fetch]).run(range(60), backend=backend)
        assert result.outputs == [output for n in range(60) if n != 7 for output in (n, ((n,),))]
        assert [failure.task_id for failure in result.failures] == ["7"]
        assert (result.stages["Fetch"].metrics, result.stages["Fetch"].retries) == ({"calls": 59}, 2)
        assert len(log.of("setup")) == len(log.of("teardown", same_loop=True)) == 1

    def test_threads_keep_to_the_rate_limit_across_workers(self, backend: Any, log: Log) -> None:
        def call(n: int) -> int:
            if n % 4 == 0 and log.first_time(str(n)):
                raise OSError("once")
            return n

        limited = Probe(log, action=call).with_(
            concurrency=16,
            rate_limit=50,
            num_workers=2,
            resources=Resources(cpus=0.5),
            retries=1,
            retry_backoff_s=0,
        )
        assert Pipeline("p", [limited]).run(range(40), backend=backend).outputs == list(range(40))
        starts = [event["at"] for event in log.of("call")]
        assert len(starts) == 50
        # Load can only delay a call, so this bound holds on any machine.
        assert max(starts) - max(event["at"] for event in log.of("setup")) >= 49 / 50

    def test_a_late_call_and_a_deadly_one_cost_only_their_own_tasks(self, backend: Any, log: Log) -> None:
        async def call(n: int) -> int:
            await asyncio.sleep(600 if n == 2 else 0.01)
            if n == 4 and log.first_time("death"):
                os._exit(1)
            if n == 6:
                time.sleep(600)  # It blocks the loop, so it cannot be cancelled.
            return n

        calls = stage(call, concurrency=4, timeout_s=1, on_error="skip", num_workers=1)
        result = Pipeline("p", [calls]).run(range(10), backend=backend)
        assert result.outputs == [0, 1, 3, 4, 5, 7, 8, 9]
        assert [(f.task_id, "timeout_s=1" in f.error) for f in result.failures] == [("2", True), ("6", True)]
