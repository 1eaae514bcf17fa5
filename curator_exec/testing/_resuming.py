"""Conformance tests of stopping a run and resuming it."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from curator_exec import Barrier, Pipeline, stage
from curator_exec.testing._probes import Log, Probe, is_alive, wait_until

_DRIVER = """
import pickle, sys, time
from curator_exec import Pipeline
from curator_exec.testing._probes import Log, Probe

def act(n):
    time.sleep(0.3 if n < 4 else 600)
    return n

backend, log, folder = pickle.load(sys.stdin.buffer)
Pipeline("p", [Probe(log, action=act).with_(num_workers=1)]).run(range(8), backend=backend, checkpoint_dir=folder)
"""


class Resuming:
    @pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
    def test_a_stopped_run_resumes(self, backend: Any, log: Log, tmp_path: Path, how: signal.Signals) -> None:
        folder = tmp_path / "checkpoint"
        driver = subprocess.Popen(
            [sys.executable, "-c", _DRIVER],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        with driver:
            try:
                assert driver.stdin is not None
                assert driver.stderr is not None
                with driver.stdin:
                    pickle.dump((backend, log, folder), driver.stdin)
                wait_until(lambda: log.of("call", task=4) or driver.poll() is not None)
                driver.send_signal(how)
                said = driver.stderr.read().decode()
                assert driver.wait() in (-how, 128 + how), said
            finally:
                driver.kill()
        if how != signal.SIGKILL:
            assert f"Finished work is kept in {folder}" in said
            assert len(log.of("teardown")) == 1
        wait_until(lambda: not any(map(is_alive, log.count("setup", "pid"))), 60)

        result = Pipeline("p", [Probe(log)]).run(range(8), backend="local", checkpoint_dir=folder)
        assert result.sources_skipped >= 1
        assert result.outputs == list(range(8))

    def test_resume_across_a_barrier_redoes_only_what_failed(
        self, backend: Any, log: Log, tmp_path: Path
    ) -> None:
        class Total(Barrier[int, int]):
            def regroup(self, tasks: list[int]) -> list[int]:
                return [sum(tasks)]

        def source(_: None) -> Iterator[int]:
            yield from range(5)

        def fail_once(n: int) -> int:
            if n == 2 and log.first_time("fail"):
                raise OSError("not now")
            return n

        first = Probe(log, "first", fail_once).with_(on_error="skip", num_workers=1)
        pipeline = Pipeline("p", [stage(source), first, Total(), Probe(log, "last")])
        runs = [
            pipeline.run(backend=on, checkpoint_dir=tmp_path / "state") for on in ("local", backend, backend)
        ]
        assert [(run.outputs, run.sources_skipped) for run in runs] == [([8], 0), ([10], 4), ([10], 5)]
        assert log.count("call", "task", stage="first") == {0: 1, 1: 1, 2: 2, 3: 1, 4: 1}
        assert log.count("setup", "stage") == {"first": 2, "last": 2}

    def test_a_shard_does_its_share_of_the_sources(self, backend: Any, tmp_path: Path) -> None:
        def source(_: None) -> Iterator[int]:
            yield from range(7)

        pipeline = Pipeline("p", [stage(source), stage(str)])
        assert pipeline.run(backend=backend, shard=(1, 3)).outputs == ["1", "4"]
        runs = [pipeline.run(backend=on, shard=(0, 3), checkpoint_dir=tmp_path) for on in ("local", backend)]
        assert [(run.outputs, run.sources_skipped) for run in runs] == [(["0", "3", "6"], n) for n in (0, 3)]
