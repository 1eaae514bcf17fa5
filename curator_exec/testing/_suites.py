"""The two suites, put together from their parts."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pytest

from curator_exec._driver.feeder import Feeder
from curator_exec.backend import PhaseRun
from curator_exec.testing._branching import Branching
from curator_exec.testing._concurrency import Concurrency
from curator_exec.testing._deaths import Deaths
from curator_exec.testing._failures import Failures
from curator_exec.testing._placing import Placing
from curator_exec.testing._probes import Log
from curator_exec.testing._resuming import Resuming
from curator_exec.testing._semantics import Semantics
from curator_exec.testing._workers import Workers


class _Fixtures:
    @pytest.fixture
    def log(self, tmp_path: Path) -> Log:
        return Log(str(tmp_path / "events"))

    @pytest.fixture(autouse=True)
    def handovers(self, monkeypatch: pytest.MonkeyPatch) -> Iterator[list[PhaseRun]]:
        """Fails a test whose engine gave up in mid-run, which would hide a fault. One that expects it clears the list."""
        seen, hand_over = list[PhaseRun](), Feeder._hand_over

        def noting(feeder: Feeder, run: PhaseRun) -> None:
            seen.append(run)
            hand_over(feeder, run)

        monkeypatch.setattr(Feeder, "_hand_over", noting)
        yield seen
        assert not seen, "the engine handed a phase over to the core's scheduler"


class Conformance(_Fixtures, Semantics, Branching, Failures, Resuming, Concurrency, Workers):
    """For every backend. Needs a `backend` fixture, and workers that see the test's temporary folder."""


class ClusterConformance(_Fixtures, Placing, Deaths):
    """For a backend with workers of their own. `cluster` must be like `SimulatedCluster.standard()`."""
