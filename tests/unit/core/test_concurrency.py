import asyncio
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest

from curator_exec import Branch, Pipeline, ProcessingStage, SpecError, StageError, count, stage, task_ids
from curator_exec.backend import Payload, Result
from curator_exec.testing._probes import Log, Probe, wait_until
from curator_exec.toolkit import report_failure
from curator_exec_backends.local.engine import LocalEngine

COUNTS = ("tasks_in", "tasks_out", "rows_in", "rows_out", "dropped", "failed", "retries", "metrics")


@pytest.fixture
def log(tmp_path):
    return Log(str(tmp_path / "events"))


def run(one, inputs=None, backend="local", **options):
    return Pipeline("p", [one]).run(inputs, backend=backend, **options)


def most_at_once(log):
    live = most = 0
    for event in log.of():
        live += {"start": 1, "end": -1}.get(event["kind"], 0)
        most = max(most, live)
    return most


def test_an_async_stage_has_32_calls_in_flight(log):
    async def waits(n):
        log.add("start")
        while len(log.of("start")) < 32:
            await asyncio.sleep(0.01)
        log.add("end")
        return n if n % 2 else None

    assert run(stage(waits), range(70)).outputs == list(range(1, 70, 2))
    assert most_at_once(log) == 32


def test_threads_have_their_own_ids_counts_and_lines(log, capsys):
    def waits(n):
        log.add("start")
        wait_until(lambda: len(log.of("start")) >= 5)
        count("sum", n)
        print("task", n)
        log.add("end")
        yield task_ids()

    result = run(stage(waits, concurrency=5), range(20))
    assert result.outputs == [((n,),) for n in range(20)]
    assert (most_at_once(log), result.stages["waits"].metrics) == (5, {"sum": 190})


def test_a_slow_call_holds_up_no_output(log):
    async def waits(n):
        while n == 0 and not log.of("seen"):
            await asyncio.sleep(0.01)
        return n

    with Pipeline("p", [stage(waits, concurrency=2)]).stream(range(30), backend="local") as outputs:
        assert sorted(next(outputs) for _ in range(29)) == list(range(1, 30))
        log.add("seen")
        assert list(outputs) == [0]


def test_inside_a_running_event_loop():
    async def source(_):
        for n in range(3):
            yield await asyncio.to_thread(abs, -n)

    async def notebook():
        return run(stage(source)).outputs

    assert asyncio.run(notebook()) == [0, 1, 2]


def test_a_plain_stage_may_have_async_hooks(log):
    class Hooks(Probe):
        async def setup_on_node(self, node):
            log.add("node")

        async def setup(self, worker):
            super().setup(worker)

        async def teardown(self):
            super().teardown()

    assert run(Hooks(log), [1]).outputs == [1]
    assert [event["kind"] for event in log.of()] == ["node", "setup", "call", "teardown"]


def test_a_rate_limit_alone_keeps_hooks_and_calls_on_one_thread():
    class Bound(ProcessingStage):
        rate_limit = 500

        def setup(self, worker):
            self.thread = threading.get_ident()

        def process(self, task):
            return threading.get_ident() == self.thread

    assert run(Bound(), range(20)).outputs == [True] * 20


@pytest.mark.parametrize("is_async", [False, True])
def test_a_failed_batch_costs_only_its_bad_task(is_async):
    class Plain(ProcessingStage):
        def process_batch(self, tasks):
            return [] if 99 in tasks else [(len(tasks), 1 // (n - 5)) for n in tasks]

    class Async(Plain):
        async def process_batch(self, tasks):
            return super().process_batch(tasks)

    batched = (Async() if is_async else Plain()).with_(batch_size=4, concurrency=3, on_error="skip")
    result = run(batched, range(10))
    assert [size for size, _ in result.outputs] == [4, 4, 4, 4, 1, 1, 1, 2, 2]
    assert [failure.task_id for failure in result.failures] == ["5"]
    with pytest.raises(StageError, match="returned 0 slots for 2 tasks"):
        run(batched, [1, 99])


@pytest.mark.parametrize(
    ("error", "ends_as"), [(ValueError, StageError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_a_stop_cancels_the_calls_in_flight_before_teardown(log, error, ends_as):
    class Waits(Probe):
        async def process(self, task):
            log.add("start")
            if task == 3:
                raise error
            try:
                await asyncio.sleep(60)
            finally:
                log.add("end")

    with pytest.raises(ends_as):
        run(Waits(log).with_(concurrency=4), range(99))
    assert [event["kind"] for event in log.of()][2:] == [*["start"] * 4, *["end"] * 3, "teardown"]


def test_a_stray_cancellation_is_a_failure_like_any_other():
    async def cancelled(n):
        raise asyncio.CancelledError

    assert len(run(stage(cancelled, on_error="skip"), range(3)).failures) == 3


def test_a_stage_that_cancels_the_workers_own_tasks_ends_the_run():
    async def cancels(n):
        await asyncio.sleep(0)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()

    with pytest.raises(StageError, match="cancelled an asyncio task that it had not started"):
        run(stage(cancels, concurrency=1, on_error="skip"), range(50))


def test_a_large_task_that_fails_is_shown():
    async def fails(text):
        raise ValueError

    assert run(stage(fails, on_error="skip"), ["x" * 5000]).failures[0].input.startswith("'xxx")


def test_sys_exit_is_a_death_of_that_task_alone():
    async def exits(n):
        await asyncio.sleep(0.001)
        return sys.exit(3) if n == 2 else n

    result = run(stage(exits, on_error="skip"), range(6))
    assert result.outputs == [0, 1, 3, 4, 5]
    assert "sys.exit(3)" in result.failures[0].error


def test_concurrency_and_rate_limit_leave_a_checkpoint_valid(tmp_path):
    async def source(_):
        for n in range(4):
            yield n

    run(stage(source), checkpoint_dir=tmp_path)
    result = run(stage(source, concurrency=2, rate_limit=9), checkpoint_dir=tmp_path)
    assert (result.outputs, result.sources_skipped) == ([0, 1, 2, 3], 4)


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_call_may_report_a_failure_and_go_on(concurrency, tmp_path):
    def partly(n):
        if n == 1:
            report_failure("half of it")
        return n

    result = run(stage(partly, concurrency=concurrency), range(3), checkpoint_dir=tmp_path)
    assert result.outputs == [0, 1, 2]
    assert [(f.task_id, f.error) for f in result.failures] == [("1", "half of it")]
    assert run(stage(partly), range(3), checkpoint_dir=tmp_path).stages["partly"].tasks_in == 1


def test_a_concurrent_stage_in_a_branch_takes_only_its_own_tasks():
    class Pairs(ProcessingStage):
        batch_size = 2

        async def process_batch(self, tasks):
            return [(-task, task_id) for task, task_id in zip(tasks, task_ids(), strict=True)]

    result = run(Branch({"a": [Pairs()], "b": [stage(str, concurrency=3)]}), range(5))
    assert result.outputs == [output for n in range(5) for output in ((-n, (n,)), str(n))]
    assert result.stages["a.Pairs"].tasks_in == 5


def test_large_and_small_outputs_reach_the_next_step():
    async def grow(n):
        for size in (n, 70_000 * (n % 3), 30_000):
            yield bytes([n]) * size

    stages = [stage(grow), stage(lambda data: (data[:1], len(data)), concurrency=2)]
    outputs = Pipeline("p", stages).run(range(1, 13), backend="local").outputs
    assert outputs == [
        (bytes([n])[:size], size) for n in range(1, 13) for size in (n, 70_000 * (n % 3), 30_000)
    ]


def test_lost_outputs_are_computed_again_through_concurrent_steps(monkeypatch):
    async def halves(n):
        await asyncio.sleep(0.01 * n)
        yield bytes([n]) * 2**22
        yield bytes([n])

    losses = iter([False, True, False, True])

    class Stored(Payload):
        node_id = "this-machine"

        def load(self):
            if next(losses, False):
                raise LookupError
            return Payload(self.items)

    def poll(engine, timeout_s, usual=LocalEngine.poll):
        for message in (messages := usual(engine, timeout_s)):
            if isinstance(message, Result):
                message.replace_large(lambda payload: Stored(payload.items))
        return messages

    monkeypatch.setattr(LocalEngine, "poll", poll)
    result = Pipeline("p", [stage(abs, concurrency=2), stage(halves)]).run(range(5), backend="local")
    assert [(data[0], len(data)) for data in result.outputs] == [
        (n, size) for n in range(5) for size in (2**22, 1)
    ]
    assert (next(losses, None), result.stages["halves"].tasks_in) == (None, 5)


def test_an_async_hook_on_the_driver_is_refused():
    class Early(Probe):
        async def before_run(self, run):
            pass

    with pytest.raises(SpecError, match="before_run is async, but runs on the driver"):
        Early(None)


@pytest.mark.slow
def test_a_plain_run_does_not_import_asyncio():
    code = """
import sys
from curator_exec import Pipeline, stage
seen = stage(lambda _: "asyncio" in sys.modules)
assert Pipeline("p", [seen]).run([1], backend="multiprocess").outputs == [False]
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_a_timeout_cancels_an_async_call_and_keeps_the_worker(log):
    class Waits(Probe):
        async def process(self, task):
            try:
                await asyncio.sleep(60 * (task == 1))
            except asyncio.CancelledError:
                log.add("cancelled")
                raise
            return task

    result = run(Waits(log).with_(timeout_s=0.5, retries=1, on_error="skip"), range(4))
    assert result.outputs == [0, 2, 3]
    assert [failure.error for failure in result.failures] == ["TimeoutError: it ran past timeout_s=0.5"]
    assert [len(log.of(kind)) for kind in ("setup", "cancelled", "teardown")] == [1, 2, 1]


@pytest.mark.slow
def test_a_call_that_blocks_the_loop_is_still_timed_out():
    async def blocks(n):
        time.sleep(60 * (n == 1))
        return n

    result = run(stage(blocks, timeout_s=0.5, on_error="skip"), range(3))
    assert (result.outputs, [failure.task_id for failure in result.failures]) == ([0, 2], ["1"])


@pytest.mark.slow
def test_a_thread_that_times_out_costs_its_neighbours_nothing(log):
    hangs = Probe(log, action=lambda n: time.sleep(60 * (n == 1)) or n)
    result = run(hangs.with_(concurrency=3, timeout_s=0.5, on_error="skip"), range(8))
    assert [failure.task_id for failure in result.failures] == ["1"]
    assert log.count("call", "task") == dict.fromkeys(range(8), 1)


@pytest.mark.slow
def test_max_calls_is_exact(log):
    result = run(Probe(log).with_(concurrency=4, max_calls=5), range(12))
    assert result.outputs == list(range(12))
    assert sorted(log.count("call", "pid").values()) == [2, 5, 5]
    assert len(log.of("teardown")) == 3


@pytest.mark.slow
def test_a_death_is_charged_to_its_cause(log):
    async def dies(n):
        log.add("call", task=n)
        await asyncio.sleep(0.01)
        return os.kill(os.getpid(), signal.SIGKILL) if n == 3 else n

    result = run(stage(dies, concurrency=8, num_workers=1, on_error="skip"), range(20), "multiprocess")
    assert result.outputs == [n for n in range(20) if n != 3]
    assert [failure.task_id for failure in result.failures] == ["3"]
    assert log.count("call", "task")[3] <= 6


@pytest.mark.parametrize("seed", range(6))
def test_concurrency_changes_no_result_and_no_count(seed, tmp_path):
    noise = random.Random(seed)
    fates = [
        noise.choice(["keep", "keep", "drop", "several", "flaky", "bad"]) for _ in range(noise.randint(1, 60))
    ]
    settings = {"batch_size": noise.choice([1, 4]), "retries": 1, "retry_backoff_s": 0, "on_error": "skip"}

    class Plain(ProcessingStage):
        def __init__(self, label):
            self._log = Log(str(tmp_path / label))

        def process_batch(self, tasks):
            for n in tasks:
                count(fates[n])
                if fates[n] == "bad" or (fates[n] == "flaky" and (tasks[1:] or self._log.first_time(str(n)))):
                    raise ValueError(n)
            return [{"drop": None, "several": (x for x in (n, None, -n))}.get(fates[n], n) for n in tasks]

    class Async(Plain):
        async def process_batch(self, tasks):
            await asyncio.sleep(0.001 * (tasks[0] % 3))
            return super().process_batch(tasks)

    def outcome(one, **more):
        stages = [one.with_(name="s", **settings, **more), stage(lambda n: (n, task_ids()))]
        result = Pipeline("p", stages).run(range(len(fates)), backend="local")
        counts = [getattr(result.stages["s"], name) for name in COUNTS]
        return result.outputs, [(f.task_id, f.error, f.input) for f in result.failures], counts

    expected = outcome(Plain("in turn"))
    assert outcome(Plain("threads"), concurrency=noise.randint(2, 9)) == expected
    assert outcome(Async("async"), concurrency=noise.randint(1, 9)) == expected
