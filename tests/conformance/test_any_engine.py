"""The driver needs no scheduler: it is right on an engine that delivers at least once, in any order."""

import random

import pytest
from shuffling_engine import ShufflingBackend

from curator_exec import Pipeline, ProcessingStage, stage
from curator_exec.testing import Conformance
from curator_exec.testing._probes import Log


@pytest.mark.slow
class TestShuffling(Conformance):
    @pytest.fixture
    def backend(self, request):
        # The case of a stopped run has inputs that never end, and this engine has one thread.
        return ShufflingBackend(splices=0, window=1 if "how" in request.fixturenames else 8)


class Pairs(ProcessingStage):
    batch_size = 2

    def process_batch(self, tasks):
        return [None if task[0] % 7 == 3 else task for task in tasks]


@pytest.mark.parametrize("seed", range(8))
def test_spliced_and_repeated_attempts_give_each_row_once(seed, tmp_path, monkeypatch):
    """The stage cuts its rows differently at each attempt, so a mixed set would lose or repeat some."""
    monkeypatch.setattr("curator_exec._worker.outbox._PART_TASKS", 2)
    cuts = random.Random(seed)

    def source(_):
        yield from range(30)

    def cut(n):
        size = cuts.choice([1, 2, 3, 5])
        yield from ((n, list(range(7))[at : at + size]) for at in range(0, 7, size))

    pipeline = Pipeline("p", [stage(source), stage(cut), Pairs()])
    options = {"backend": ShufflingBackend(seed, splices=0.3), "checkpoint_dir": tmp_path}
    result = pipeline.run(**options)
    assert [(n, k) for n, rows in result.outputs for k in rows] == [
        (n, k) for n in range(30) if n % 7 != 3 for k in range(7)
    ]
    assert (result.stages["cut"].tasks_in, result.stages["Pairs"].tasks_out) == (30, len(result.outputs))
    assert pipeline.run(**options, on_change="keep").sources_skipped == 30


@pytest.mark.parametrize("seed", range(4))
def test_outputs_that_leave_before_their_count_is_known_come_once(seed, monkeypatch, tmp_path):
    monkeypatch.setattr("curator_exec._worker.pausing.PART_BYTES", 1)
    log = Log(str(tmp_path / "events"))

    class Reader(ProcessingStage):
        _can_pause = True

        def process(self, n):
            for k in range(5):
                if (n, k) in {(0, 3), (2, 0), (2, 4)} and log.first_time(f"{n}-{k}"):
                    raise SystemExit
                yield n, k

    result = Pipeline("p", [Reader(), stage(list, num_workers=1)]).run(
        range(30), backend=ShufflingBackend(seed)
    )
    assert result.outputs == [[n, k] for n in range(30) for k in range(5)]
    assert (result.stages["Reader"].tasks_in, result.stages["list"].tasks_in) == (30, 150)
