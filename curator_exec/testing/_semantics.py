"""Conformance tests of what a pipeline returns and reports."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from curator_exec import Barrier, Pipeline, ProcessingStage, count, count_dropped, observe, stage, task_ids
from curator_exec.testing._probes import BatchProbe, Log, Probe, after, is_alive, wait_until


class Semantics:
    def test_fan_out_drops_and_order(self, backend: Any) -> None:
        def spread(n: int) -> Iterator[tuple[int, int]]:
            time.sleep(0.2 if n == 1 else 0)
            yield from ((n, k) for k in range(n % 4))

        def sift(pair: tuple[int, int]) -> list[Any] | None:
            count("seen")
            if pair[1] == 1:
                count_dropped("second")
                return None
            return [*pair, task_ids()]

        result = Pipeline("p", [stage(spread), stage(sift)]).run(iter(range(400)), backend=backend)
        assert result.outputs == [[n, k, ((n, k),)] for n in range(400) for k in range(n % 4) if k != 1]
        first, second = result.stages["spread"], result.stages["sift"]
        assert (first.tasks_in, first.tasks_out, first.dropped) == (400, 600, 100)
        assert (second.tasks_in, second.tasks_out, second.rows_out) == (600, 400, 400)
        assert (second.drops, second.metrics) == ({"second": 200}, {"seen": 600})

    def test_dropped_rows_are_kept_and_numbers_observed(self, backend: Any, tmp_path: Path) -> None:
        def sift(start: int) -> int:
            observe("n", range(start, start + 500), minimum=1000)
            count_dropped("odd", [{"start": start}] * (start % 1000 > 0), values=[start] * (start % 1000 > 0))
            return start

        pipeline = Pipeline("p", [stage(sift)])
        result = pipeline.run(range(0, 5000, 500), backend=backend, write_dropped=tmp_path / "dropped")
        found = result.stages["sift"].distributions["n"]
        assert (found.count, found.min, found.max, found.below_minimum) == (5000, 0, 4999, 1000)
        assert abs(found.quantile(0.5) - 2500) <= 50
        rows = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("dropped/*.jsonl"))]
        assert [(row["drop_stage"], row["drop_value"]) for row in rows] == [
            ("sift", n) for n in range(500, 5000, 1000)
        ]

    def test_payloads_arrive_equal_and_writable(self, backend: Any) -> None:
        np = pytest.importorskip("numpy")
        odd = [0, "", False, (), (1, 2), {"a": 1}, {"b": None}, [1, 2.5], 2**70, b"\0", "\ud800", {3}]

        def make(_: None) -> Iterator[Any]:
            yield from odd
            yield from (np.zeros(size, np.uint8) for size in (8, 100_000, 100 * 2**20))

        def touch(task: Any) -> Any:
            if isinstance(task, np.ndarray):
                task[0] = 7
                return task if len(task) < 2**20 else (len(task), int(task.sum()))
            return task

        *same, small, medium, large = Pipeline("p", [stage(make), stage(touch)]).run(backend=backend).outputs
        assert repr(same) == repr(odd)
        assert (small[0], len(medium), medium.flags.writeable, large) == (7, 100_000, True, (100 * 2**20, 7))

    def test_one_stored_fan_out_feeds_many_calls(self, backend: Any) -> None:
        def make(_: None) -> Iterator[bytes]:
            yield from (bytes([n]) * 50_000 for n in range(12))

        stages = [stage(make), stage(lambda data: after(0.07, data[0]), num_workers=1)]
        assert Pipeline("p", stages).run(backend=backend).outputs == list(range(12))

    def test_batches_are_full(self, backend: Any, log: Log) -> None:
        odd = stage(lambda n: n if n % 2 else None)
        batched = BatchProbe(log, action=lambda n: None if n == 5 else -n).with_(batch_size=8, num_workers=1)
        result = Pipeline("p", [odd.with_(num_workers=1), batched]).run(range(100), backend=backend)
        assert result.outputs == [-n for n in range(1, 100, 2) if n != 5]
        assert log.count("batch", "size") == {8: 6, 2: 1}

    def test_empty_input_is_no_work(self, backend: Any, log: Log) -> None:
        result = Pipeline("p", [Probe(log)]).run(iter(()), backend=backend)
        assert (result.outputs, result.stages["probe"].tasks_in, log.of()) == ([], 0, [])

    def test_everything_filtered(self, backend: Any, log: Log) -> None:
        result = Pipeline("p", [stage(lambda _: None), Probe(log)]).run([1], backend=backend)
        assert (result.outputs, result.failures, result.stages["lambda"].dropped) == ([], [], 1)
        assert not log.of("call")

    def test_hooks_run_in_order_and_once(self, backend: Any, log: Log) -> None:
        probe = Probe(log).with_(num_workers=3)
        assert Pipeline("p", [probe]).run(range(9), backend=backend, collect=False).outputs == []
        assert log.count("call", "task") == dict.fromkeys(range(9), 1)
        assert log.count("node", "node") == dict.fromkeys(log.count("setup", "node"), 1)
        for setup in log.of("setup"):
            kinds = [event["kind"] for event in log.of(pid=setup["pid"]) if event["kind"] != "node"]
            assert kinds == ["setup", *["call"] * (len(kinds) - 2), "teardown"]
            assert log.of("node", node=setup["node"])[0]["at"] <= setup["at"]
            assert not setup["stray"]

    def test_barrier_sees_all_tasks_in_order(self, backend: Any) -> None:
        class Pairs(Barrier[int, list[int]]):
            def regroup(self, tasks: list[int]) -> list[list[int]]:
                return [tasks[n : n + 2] for n in range(0, len(tasks), 2)]

        one = {"num_workers": 1}
        stages = [stage(lambda n: n * n, **one), Pairs(), stage(sum, **one)]
        assert Pipeline("p", stages).run(range(5), backend=backend).outputs == [1, 13, 16]

    def test_ten_default_stages(self, backend: Any) -> None:
        class Add(ProcessingStage[int, int]):
            def process(self, task: int) -> int:
                return task + 1

        result = Pipeline("p", [Add() for _ in range(10)]).run([0, 1], backend=backend)
        assert result.outputs == [10, 11]
        assert [stats.tasks_out for stats in result.stages.values()] == [2] * 10

    def test_max_calls_is_exact_for_each_process(self, backend: Any, log: Log) -> None:
        single = Probe(log, "single").with_(max_calls=3, num_workers=1)
        batched = BatchProbe(log, "batched").with_(max_calls=2, batch_size=2, num_workers=1)
        assert Pipeline("p", [single, batched]).run(range(7), backend=backend).outputs == list(range(7))
        assert list(log.count("call", "pid", stage="single").values()) == [3, 3, 1]
        assert list(log.count("batch", "pid").values()) == [2, 2]
        assert log.count("call", "task") == dict.fromkeys(range(7), 2)
        assert log.count("teardown", "pid") == log.count("setup", "pid")
        wait_until(lambda: not any(map(is_alive, log.count("setup", "pid"))), 10)

    def test_a_stalled_stream_holds_its_input_back(self, backend: Any, log: Log) -> None:
        drawn = itertools.count()
        slow = Probe(log, action=lambda n: after(0.05, n)).with_(num_workers=1)
        with Pipeline("p", [slow]).stream(drawn, backend=backend) as outputs:
            assert set(itertools.islice(outputs, 3)) <= set(range(50))
            time.sleep(0.5)
        assert next(drawn) < 100
        assert (len(log.of("teardown")), outputs.result.status) == (1, "stopped")

    def test_a_fast_producer_waits_for_a_slow_consumer(self, backend: Any, log: Log) -> None:
        make = Probe(log, "make", lambda _: bytes(5 * 2**20)).with_(num_workers=1)
        use = Probe(log, "use", lambda data: after(0.03, len(data))).with_(num_workers=1)
        assert Pipeline("p", [make, use]).run(range(100), backend=backend).outputs == [5 * 2**20] * 100
        ahead = itertools.accumulate(1 if event["stage"] == "make" else -1 for event in log.of("call"))
        assert max(ahead) <= 50

    def test_prints_reach_the_user(self, backend: Any, capsys: pytest.CaptureFixture[str]) -> None:
        Pipeline("p", [stage(print, name="talker")]).run(["hello"], backend=backend)
        assert "[talker] hello" in capsys.readouterr().out
