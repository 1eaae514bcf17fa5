"""What release 0.2.0 stored opens on this code: killed runs, output folders, caches and failed tasks."""

import json
import os
import pickle
import runpy
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import curator_exec  # noqa: F401 (a program imports it before it loads failed tasks)
from curator_exec_stages._base.exchange import rounds

jobs = runpy.run_path(str(Path(__file__).with_name("jobs_0_2.py")))
pytestmark = pytest.mark.skipif(not os.path.isdir(jobs["HERE"]), reason="the stored paths need Linux's /proc")
CHECKPOINT = f"{jobs['HERE']}/checkpoint"


def results(folder):
    """The rows of each output file and record."""
    files = [*folder.glob("*.jsonl"), *folder.glob("output*/**/*.jsonl"), *folder.glob("output/*.parquet")]
    return {
        str(file.relative_to(folder)): pq.read_table(file).to_pylist()
        if file.suffix == ".parquet"
        else file.read_bytes()
        for file in files
        if "/." not in str(file.relative_to(folder))
    }


@pytest.fixture
def stored(stored_runs):
    return stored_runs("0_2")


@pytest.fixture
def enter(stored, tmp_path, monkeypatch):
    """Goes into a copy of a stored run."""

    def enter_copy(name):
        monkeypatch.chdir(shutil.copytree(stored / name, tmp_path / name))
        if name.partition("-")[0] in jobs["IN_SMALL_JOBS"]:
            monkeypatch.setattr(rounds, "JOB_BYTES", jobs["SMALL_JOB_BYTES"])
        return tmp_path / name

    return enter_copy


# For each killed run: a stage, and how many of its tasks are left to do.
LEFT = {
    "plain-writing": ("JsonlWriter", 5),
    "own-before-barrier": ("measure", 5),
    "own-after-barrier": ("store", 5),
    "dedup-indexing": ("WordCountFilter", 3),
    "dedup-exact-pairing": ("WordCountFilter", 0),
    "dedup-fuzzy-indexing": ("FuzzyDedup.index", 4),
    "dedup-fuzzy-pairing": ("FuzzyDedup.index", 0),
    "dedup-writing": ("JsonlWriter", 5),
    "rounds-early": ("FuzzyDedup.index", 0),
    "rounds-late": ("FuzzyDedup.index", 0),
    "limit-indexing": ("LimitPerKey.index", 3),
    "limit-counting": ("LimitPerKey.index", 0),
    "limit-writing": ("JsonlWriter", 5),
    "shuffle-indexing": ("Shuffle.index", 3),
    "shuffle-scattering": ("Shuffle.index", 0),
    "shuffle-writing": ("Shuffle.exchange", 0),
    "reshard-indexing": ("add_length", 5),
    "reshard-writing": ("JsonlWriter", 4),
    "branch-indexing": ("all.JsonlWriter", 3),
    "branch-writing": ("all.JsonlWriter", 0),
    "images-hashing": ("hash_images", 6),  # The stored hashes lack colours, so all are made again.
}


@pytest.mark.parametrize("killed", jobs["KILLED"])
def test_a_killed_run_resumes_and_reuses_its_work(stored, enter, killed):
    folder, job = enter(killed), jobs["KILLED"][killed][0]
    stage, left = LEFT[killed]

    result = jobs["run"](job, checkpoint_dir=CHECKPOINT)

    assert results(folder) == results(stored / job) != {}
    assert result.stages[stage].tasks_in == left


@pytest.mark.parametrize("job", ["plain", "dedup", "shuffle", "branch"])
def test_a_finished_run_is_not_done_again(stored, enter, job):
    folder = enter(job)
    result = jobs["run"](job, checkpoint_dir=CHECKPOINT)
    assert results(folder) == results(stored / job)
    assert not any(stats.tasks_in for name, stats in result.stages.items() if "Writer" in name)


@pytest.mark.parametrize("name", ["folder", "folder-first-run-killed", "folder-second-run-killed"])
def test_a_new_run_replaces_the_output_of_the_same_pipeline(stored, enter, name):
    folder = enter(name)
    jobs["run"]("plain")
    assert results(folder) == results(stored / "plain")


def test_appended_output_stays(enter):
    folder = enter("append")
    before = results(folder)
    jobs["run"]("append")
    after = results(folder)
    assert before.items() <= after.items()
    assert (len(before), len(after)) == (36, 54)


def test_cached_replies_are_not_paid_for_again(stored, enter):
    pytest.importorskip("aiohttp")
    folder = enter("chat")
    shutil.rmtree(folder / "output")
    with jobs["chat_server"]() as prompts:
        jobs["run"]("chat")
    assert prompts == []
    assert results(folder) == results(stored / "chat")


def test_a_cache_of_mapped_rows_gives_right_rows(stored, enter):
    folder = enter("map")
    shutil.rmtree(folder / "output")
    jobs["run"]("map")
    assert results(folder) == results(stored / "map")


def test_a_file_of_failed_tasks_loads(stored):
    [failure] = pickle.loads((stored / "failing/failed.pickle").read_bytes())["failures"]
    lines = (stored / "failing/input/2.jsonl").read_text().splitlines()
    assert (failure["stage"], failure["error"]) == ("refuse_third_file", "ValueError: not this one")
    assert list(failure["task"]) == [json.loads(line) for line in lines]


def test_only_the_source_that_failed_is_tried_again(enter):
    enter("failing")
    result = jobs["run"]("failing", checkpoint_dir=CHECKPOINT)
    assert (result.sources_skipped, len(result.failures)) == (5, 1)
