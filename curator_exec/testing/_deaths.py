"""Conformance tests of workers and nodes that die."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from curator_exec import Pipeline, Placement, StageError, stage
from curator_exec.testing._probes import BatchProbe, Log, Probe, after, wait_until


class Deaths:
    def test_each_kind_of_death_is_survived(self, backend: Any, log: Log) -> None:
        def segfault() -> None:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)

        deaths: dict[int, Callable[[], object]] = {
            3: lambda: os._exit(1),
            40: lambda: sys.exit(2),
            41: segfault,
            90: lambda: os.kill(os.getpid(), signal.SIGKILL),  # As the kernel does when memory runs out.
        }

        def die_once(n: int) -> int:
            if n in deaths and log.first_time(str(n)):
                deaths[n]()
            return n

        result = Pipeline("p", [stage(die_once, num_workers=1)]).run(range(100), backend=backend)
        stats = result.stages["die_once"]
        assert (result.outputs, result.failures) == (list(range(100)), [])
        assert (stats.restarts, stats.tasks_in) == (4, 100)

    def test_two_attempts_at_one_task_are_never_mixed(self, backend: Any, log: Log) -> None:
        """The worker dies while its outputs are leaving, and the next attempt cuts the same rows differently."""

        def die_after_the_first_output() -> None:
            wait_until(lambda: log.of("call"))
            os._exit(1)

        def cut(_: int) -> Iterator[tuple[range, bytes]]:
            size = 2
            if log.first_time("cut"):
                size = 1
                threading.Thread(target=die_after_the_first_output, daemon=True).start()
            yield from ((range(at, at + size), bytes(4 * 2**20)) for at in range(0, 16, size))

        stages = [stage(cut, num_workers=1), Probe(log, action=lambda task: task[0]).with_(num_workers=1)]
        result = Pipeline("p", stages).run([0], backend=backend)
        assert [row for rows in result.outputs for row in rows] == list(range(16))
        assert result.stages["cut"].tasks_out == result.stages["probe"].tasks_in == len(result.outputs)

    def test_a_poison_task_is_named_and_its_neighbours_are_not(self, backend: Any, log: Log) -> None:
        poisoned = BatchProbe(log, action=lambda n: os._exit(1) if n == 13 else n)
        pipeline = Pipeline("p", [poisoned.with_(batch_size=4, on_error="skip", num_workers=1)])
        result = pipeline.run(range(20), backend=backend)
        assert result.outputs == [n for n in range(20) if n != 13]
        assert [(f.task_id, "worker died 4 times" in f.error) for f in result.failures] == [("13", True)]
        assert log.count("call", "task")[13] == 5  # Once in its batch, and then alone.

    def test_a_poison_task_fails_the_run_by_default(self, backend: Any) -> None:
        poisoned = stage(lambda n: os._exit(7) if n == 3 else n, max_calls=100, timeout_s=100, num_workers=1)
        with pytest.raises(StageError, match=r"died 4 times.*status 7") as caught:
            Pipeline("p", [poisoned]).run(range(10), backend=backend)
        assert (caught.value.task_id, caught.value.input) == ("3", "3")

    def test_a_poison_task_is_found_among_concurrent_calls(self, backend: Any) -> None:
        def call(n: int) -> Any:
            if n == 5 and not os.fork():
                time.sleep(600)  # This child holds all that its parent has open.
            return os._exit(1) if n == 5 else after(0.02, n)

        result = Pipeline("p", [stage(call, concurrency=4, on_error="skip", num_workers=1)]).run(
            range(12), backend=backend
        )
        assert (result.outputs, [f.task_id for f in result.failures]) == (
            [n for n in range(12) if n != 5],
            ["5"],
        )

    def test_a_lost_node_loses_no_task(self, backend: Any, cluster: Any, log: Log) -> None:
        doomed = cluster.add_node("doomed", cpus=1)

        def make(n: int) -> Iterator[bytes]:
            yield from (bytes([n, k]) * 200_000 for k in range(3))

        def use(data: bytes) -> tuple[int, int]:
            log.add("use")
            wait_until(lambda: log.of("killed"))
            return data[0], data[1]

        stages = [
            stage(make, num_workers=1, placement=Placement(node=doomed, soft=True)),
            stage(use, num_workers=1, labels={"zone": "b"}),
        ]
        with ThreadPoolExecutor(1) as thread:
            try:
                running = thread.submit(Pipeline("p", stages).run, range(12), backend=backend)
                wait_until(lambda: log.of("use") or running.done())
                cluster.kill_node("doomed", wait=False)
            finally:
                log.add("killed")
                cluster.kill_node("doomed")
        result = running.result()
        assert result.outputs == [(n, k) for n in range(12) for k in range(3)]
        assert doomed in result.stages["make"].workers_per_node
        assert (result.stages["make"].tasks_out, result.stages["use"].tasks_in) == (36, 36)

    def test_a_node_that_joins_is_set_up_and_used(self, backend: Any, cluster: Any, log: Log) -> None:
        def until_it_has_worked() -> Iterator[int]:
            for n in range(3000):
                if len(log.count("call", "node")) == 2:
                    return
                yield n

        probe = Probe(log, action=lambda n: after(0.05, n)).with_(
            num_workers_per_node=1, labels={"zone": "b"}
        )
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(Pipeline("p", [probe]).run, until_it_has_worked(), backend=backend)
            wait_until(lambda: log.of("call") or running.done())
            try:
                late = cluster.add_node("late", cpus=2, labels={"zone": "b"})
                outputs = running.result().outputs
            finally:
                cluster.remove_node("late")
        assert outputs == list(range(len(outputs)))
        assert [event["kind"] for event in log.of(node=late)][:3] == ["node", "setup", "call"]
        # An engine may start its workers again to take the node in. It never has two there, or prepares one twice.
        assert log.count("node", "node") == {cluster.ids["small"]: 1, late: 1}
        assert [log.most_at_once(node=node) for node in (cluster.ids["small"], late)] == [1, 1]
