"""Conformance tests of retries, timeouts and skipped tasks."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from typing import Any

import pytest

from curator_exec import Pipeline, ProcessingStage, StageError, count, stage
from curator_exec.testing._probes import BatchProbe, Log, Probe


class Failures:
    def test_a_stage_error_names_its_task(self, backend: Any, log: Log) -> None:
        class UnpicklableError(Exception):
            def __init__(self, word: str) -> None:
                super().__init__(f"cannot stand {word}")
                self.lock = threading.Lock()

        def picky(word: str) -> str:
            if word == "c":
                raise UnpicklableError(word)
            return word

        with pytest.raises(StageError, match="UnpicklableError: cannot stand c") as caught:
            Pipeline("p", [Probe(log, "picky", picky).with_(num_workers=1)]).run(
                list("abcd"), backend=backend
            )
        error = caught.value
        assert (error.stage, error.task_id, error.input) == ("picky", "2", "'c'")
        assert "in picky" in error.traceback
        assert len(log.of("teardown")) == len(log.of("setup")) == 1

    def test_skipping_costs_only_the_bad_task(self, backend: Any, log: Log) -> None:
        def spread(n: int) -> Iterator[Any]:
            yield n
            if n == 3:
                raise ValueError("after an output")
            if n == 4:
                yield threading.Lock()

        skipping = {"on_error": "skip", "num_workers": 1}
        batched = BatchProbe(log, "batched", lambda n: n + 0 // (n - 7)).with_(batch_size=4, **skipping)
        pipeline = Pipeline("p", [stage(spread, **skipping), batched])
        result = pipeline.run(range(300), backend=backend, keep_failed=True)
        assert result.outputs == [n for n in range(300) if n not in (3, 4, 7)]
        assert [(f.stage, f.task_id) for f in result.failures] == [
            ("spread", "3"),
            ("spread", "4"),
            ("batched", "7.0"),
        ]
        assert "pickle" in result.failures[1].error
        assert result.failed_inputs == [3, 4, 7]

    def test_retries_get_a_fresh_input_and_count_once(self, backend: Any, log: Log) -> None:
        def flaky(task: list[int]) -> list[int]:
            task.append(0)
            count("calls")
            if log.first_time("first") or log.first_time("second"):
                raise OSError("not yet")
            return task

        stages = [stage(lambda n: [n]), stage(flaky, retries=2, retry_backoff_s=0.01)]
        result = Pipeline("p", stages).run([5], backend=backend)
        stats = result.stages["flaky"]
        assert (result.outputs, stats.retries, stats.tasks_in, stats.metrics) == (
            [[5, 0]],
            2,
            1,
            {"calls": 1},
        )

    def test_too_many_skipped_tasks_end_the_run(self, backend: Any) -> None:
        broken = stage(lambda n: n / 0, on_error="skip", max_failures=2, num_workers=1)
        with pytest.raises(StageError, match="max_failures=2"):
            Pipeline("p", [broken]).run(range(10), backend=backend)

    def test_a_timeout_is_retried_and_then_reported(self, backend: Any, log: Log) -> None:
        def stall(n: int) -> int:
            time.sleep(600 if n == 1 or (n == 2 and log.first_time("stall")) else 0)
            return n

        probe = Probe(log, action=stall).with_(timeout_s=1, retries=1, on_error="skip", num_workers=1)
        result = Pipeline("p", [probe]).run(range(4), backend=backend)
        assert result.outputs == [0, 2, 3]
        assert [(f.task_id, "timeout_s=1" in f.error) for f in result.failures] == [("1", True)]
        assert (log.count("call", "task")[1], result.stages["probe"].retries) == (2, 2)

    def test_a_batch_of_the_wrong_length_is_an_error(self, backend: Any) -> None:
        class Short(ProcessingStage[int, int]):
            def process_batch(self, tasks: list[int]) -> list[int]:
                return tasks[1:]

        with pytest.raises(StageError, match="returned 2 slots for 3 tasks"):
            Pipeline("p", [Short().with_(batch_size=3)]).run(range(3), backend=backend)

    def test_a_setup_that_always_fails_ends_the_run(self, backend: Any, log: Log) -> None:
        class Broken(Probe):
            def setup(self, worker: Any) -> None:
                raise OSError("no model")

        with pytest.raises(StageError, match=r"no model \(in setup\)") as caught:
            Pipeline("p", [Broken(log)]).run([1], backend=backend)
        assert (caught.value.task_id, log.of("teardown"), log.of("call")) == (None, [], [])

    def test_setup_is_retried_and_a_teardown_error_fails_the_run(self, backend: Any, log: Log) -> None:
        class Moody(Probe):
            def setup(self, worker: Any) -> None:
                if log.first_time("setup"):
                    raise OSError("not yet")
                super().setup(worker)

            def teardown(self) -> None:
                raise OSError("cannot flush")

        with pytest.raises(StageError, match=r"cannot flush \(in teardown\)"):
            Pipeline("p", [Moody(log)]).run([1], backend=backend)
        assert len(log.of("call")) == 1
