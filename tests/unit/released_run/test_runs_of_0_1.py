"""Runs of release 0.1.0, killed in each of their phases, resume on this code."""

import os
import runpy
import shutil
from pathlib import Path

import pytest

job = runpy.run_path(str(Path(__file__).with_name("jobs_0_1.py")))
pytestmark = pytest.mark.skipif(not os.path.isdir(job["HERE"]), reason="the stored paths need Linux's /proc")


def results(folder):
    files = [*folder.glob("*.jsonl"), *folder.glob("output/*.jsonl")]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def released(stored_runs):
    """The output and the two records of the release's own finished run."""
    return results(stored_runs("0_1") / "finished")


def test_a_fresh_run_gives_what_the_release_gave(released, tmp_path, monkeypatch):
    job["write_input"](tmp_path)
    monkeypatch.chdir(tmp_path)
    job["run"]()
    assert len(released) == 8
    assert all(released.values())
    assert results(tmp_path) == released


@pytest.mark.parametrize(
    ("killed", "to_read", "to_index", "to_write"),
    [
        ("reading", 4, 6, 6),
        ("exact-pairing", 0, 6, 6),
        ("indexing", 0, 3, 6),
        ("reference", 0, 0, 6),
        ("fuzzy-pairing", 0, 0, 6),
        ("writing", 0, 0, 5),
        ("finished", 0, 0, 0),
    ],
)
def test_a_killed_run_resumes_and_reuses_its_work(
    stored_runs, released, tmp_path, monkeypatch, killed, to_read, to_index, to_write
):
    folder = shutil.copytree(stored_runs("0_1") / killed, tmp_path / killed)
    monkeypatch.chdir(folder)
    # A file that was written but not yet recorded when the run died is written again.
    recorded = [folder / f"output/{n}.jsonl" for n in range(6 - to_write)]
    written = {file: file.stat().st_mtime_ns for file in recorded}

    stages = job["run"](checkpoint_dir=f"{job['HERE']}/checkpoint").stages

    assert results(folder) == released
    done = [stages[name].tasks_in for name in ("WordCountFilter", "FuzzyDedup.index", "JsonlWriter")]
    assert done == [to_read, to_index, to_write]
    assert {file: file.stat().st_mtime_ns for file in written} == written
