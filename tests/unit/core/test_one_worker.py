"""Rules that hold for every kind of call, and what a run leaves of the caller's process."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest

from curator_exec import Pipeline, ProcessingStage, StageError, stage
from curator_exec.testing._probes import Log, Probe
from curator_exec_backends._ray.environment import borrowed_environment
from curator_exec_backends.local import LocalBackend


def test_a_stage_that_reads_its_limits_is_still_held_to_them():
    class Fetch(ProcessingStage):
        rate_limit, concurrency = 5, 3

        def process(self, task):
            return self.rate_limit, self.concurrency

    settings = Pipeline("p", [Fetch()]).compile().steps[0].settings
    assert (settings.rate_limit, settings.concurrency) == (5, 3)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_retries_are_never_ignored_for_want_of_a_copy(on_error):
    stages = [stage(lambda _: threading.Lock()), stage(lambda _: 1 / 0, retries=2, on_error=on_error)]
    with pytest.raises(StageError, match=r"ZeroDivisionError.*retries=2 needs a copy of the input"):
        Pipeline("p", stages).run([1], backend="local")


@pytest.mark.parametrize(
    "settings", [{"batch_size": 1}, {"batch_size": 3}, {"batch_size": 3, "concurrency": 2}]
)
def test_a_batch_of_the_wrong_length_ends_the_run_even_if_failures_are_skipped(settings):
    class Long(ProcessingStage):
        def process_batch(self, tasks):
            return [*tasks, 0]

    with pytest.raises(StageError, match=r"returned \d slots"):
        Pipeline("p", [Long().with_(on_error="skip", **settings)]).run(range(3), backend="local")


def test_local_follows_the_worker_count_of_its_plan(tmp_path):
    class Edited(LocalBackend):
        def translate(self, spec, cluster):
            plan = super().translate(spec, cluster)
            return attrs.evolve(plan, steps=[attrs.evolve(plan.steps[0], workers=3)])

    log = Log(str(tmp_path / "events"))
    Pipeline("p", [Probe(log)]).run(range(3), backend=Edited())
    assert log.most_at_once() == 3


ENTERED, LEFT = threading.Barrier(2), threading.Event()


def test_runs_that_overlap_leave_the_streams_as_they_were():
    def meet(is_first):
        this = sys.modules[__name__]
        this.ENTERED.wait(60)
        return is_first or this.LEFT.wait(60)

    def run(is_first):
        Pipeline("p", [stage(meet)]).run([is_first], backend="local")
        LEFT.set()

    streams = sys.stdout, sys.stderr
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run, [True, False]))
    assert (sys.stdout, sys.stderr) == streams


def test_starting_an_engine_keeps_what_other_threads_set_meanwhile(monkeypatch):
    monkeypatch.setenv("CHANGED_BY_ANOTHER_THREAD", "before")
    monkeypatch.delenv("RAY_SET_BY_RAY", raising=False)
    with borrowed_environment(BORROWED="1"):
        monkeypatch.setenv("SET_BY_ANOTHER_THREAD", "1")
        os.environ.update(CHANGED_BY_ANOTHER_THREAD="after", RAY_SET_BY_RAY="1")
    names = ("SET_BY_ANOTHER_THREAD", "CHANGED_BY_ANOTHER_THREAD", "RAY_SET_BY_RAY", "BORROWED")
    assert list(map(os.environ.get, names)) == ["1", "after", None, None]


@pytest.mark.slow
def test_multiprocess_is_immune_to_a_default_timeout():
    socket.setdefaulttimeout(0.001)
    try:
        assert Pipeline("p", [stage(abs)]).run([-1, -2], backend="multiprocess").outputs == [1, 2]
    finally:
        socket.setdefaulttimeout(None)


FORKS_AND_DIES = """
import os, time
from curator_exec._worker.forks import end_forks_with_this_process

os.register_at_fork(after_in_child=lambda: time.sleep({delay_s}))
end_forks_with_this_process()
if not os.fork():
    time.sleep(600)
time.sleep(0.2)
os._exit(0)
"""


@pytest.mark.parametrize("delay_s", [0, 0.5], ids=["the child runs first", "the parent dies first"])
def test_a_forked_child_never_outlives_its_worker(delay_s):
    command = [sys.executable, "-c", FORKS_AND_DIES.format(delay_s=delay_s)]
    # The pipe ends only when the child has ended too.
    assert subprocess.run(command, stdout=subprocess.PIPE, timeout=60, check=True).stdout == b""
