"""Conformance tests of what a stage can count on in its worker, and that a run follows its plan."""

from __future__ import annotations

import asyncio
import copy
import os
import signal
import sys
from typing import Any

import pytest

from curator_exec import Pipeline, Resources, StageError, stage
from curator_exec._planning.registry import find_backend
from curator_exec.testing._probes import Log, Probe, after


class Workers:
    def test_the_run_follows_the_plan_and_not_the_stage(self, backend: Any, log: Log) -> None:
        probe = Probe(log, action=lambda n: after(0.05, n))
        planned = Pipeline(
            "p", [probe.with_(num_workers=2, resources=Resources(cpus=2), max_calls=3)]
        ).compile()
        usual = find_backend(backend)
        edits = {"translate": lambda _, spec, cluster: usual.translate(planned, cluster), "__slots__": ()}
        edited = copy.copy(usual)
        object.__setattr__(edited, "__class__", type("Edited", (type(usual),), edits))
        result = Pipeline("p", [probe.with_(num_workers=3)]).run(range(8), backend=edited)
        assert result.outputs == list(range(8))
        assert max(log.count("call", "pid").values()) == 3
        if not usual.single_process:
            assert (log.most_at_once(), set(log.count("setup", "OMP_NUM_THREADS"))) == (2, {"2"})

    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    def test_a_stage_can_do_what_a_script_can(self, backend: Any) -> None:
        def with_a_loop(n: int) -> int:
            return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, n))

        def with_a_signal(n: int) -> int:
            signal.signal(signal.SIGUSR2, signal.signal(signal.SIGUSR2, signal.SIG_IGN))
            return n

        def with_a_fork(n: int) -> int:
            if not (child := os.fork()):
                sys.exit(n)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        asyncio.set_event_loop_policy(None)  # An earlier test may have left this thread without a loop.
        stages = [stage(with_a_loop), stage(with_a_fork), stage(with_a_signal)]
        assert Pipeline("p", stages).run(range(1, 4), backend=backend).outputs == [1, 2, 3]

    def test_a_death_in_teardown_fails_the_run(self, backend: Any, log: Log) -> None:
        class Dies(Probe):
            def teardown(self) -> None:
                os._exit(1)

        dies = Dies(log).with_(num_workers=1, max_calls=9 if find_backend(backend).single_process else None)
        with pytest.raises(StageError, match="died in teardown"):
            Pipeline("p", [dies]).run([1], backend=backend)
