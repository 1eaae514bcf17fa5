import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from curator_exec import PathUse, Pipeline, ProcessingStage, SpecError, StageError
from curator_exec._cli.main import main

JSONL = {"extensions": (".jsonl",)}
OUT = PathUse("out", "folder", **JSONL)


class Uses(ProcessingStage):
    def __init__(self, use):
        self._use = use

    def declared_paths(self):
        return [self._use]

    def process(self, task):
        return 1 / task


@pytest.fixture(autouse=True)
def _in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.symlink("out", "link")
    os.symlink("out/a.jsonl", "link.jsonl")


def run(*uses, task=1, **options):
    return Pipeline("paths", [Uses(use) for use in uses]).run([task], backend="local", **options)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (OUT, PathUse("./link/", "folder"), "both write to"),
        (OUT, PathUse("out", "shared", **JSONL), "both write to"),
        (PathUse("s3://b/o", "folder"), PathUse("s3a://b/o/", "folder"), "both write to"),
        (PathUse("out/a.jsonl", "file"), PathUse("link.jsonl", "file"), "both write to"),
        (OUT, PathUse("link/sub/dropped", "folder", **JSONL), "lies inside"),
        (OUT, PathUse("out/_day=1", "folder", **JSONL), "lies inside"),
        (OUT, PathUse("out/_REMOVED.JSONL", "file"), "lies inside"),
        (PathUse("a", "file"), PathUse("a/b", "shared"), "needs it as a folder"),
        (OUT, PathUse("link.jsonl", "input"), "holds this run's input"),
        (OUT, PathUse("link", "input", files=["link/b.jsonl"]), "holds this run's input"),
        (PathUse("out/a.jsonl", "file"), PathUse("link.jsonl", "input"), "is among this run's input"),
    ],
)
def test_collisions_are_refused_in_either_order(first, second, words):
    for uses in ((first, second), (second, first)):
        with pytest.raises(SpecError, match=words):
            run(*uses)
    assert sorted(os.listdir()) == ["link", "link.jsonl"]


@pytest.mark.parametrize(
    "other",
    [
        PathUse("out-2", "folder", **JSONL),
        PathUse("out/_dropped", "folder", **JSONL),
        PathUse("out/.removed.jsonl", "file"),
        PathUse("out/images", "folder", extensions=(".tar",)),
        PathUse("out/report.html", "file"),
        PathUse("out/state", "shared"),
        PathUse("out", "input", files=["out/a.csv", "out/raw/a.jsonl"]),
    ],
)
def test_what_cannot_be_mistaken_for_output_is_allowed(other):
    assert run(OUT, other).outputs == [1]
    assert sorted(os.listdir()) == ["link", "link.jsonl"]


def test_the_report_is_checked_too():
    Path("a.json").touch()
    with pytest.raises(SpecError, match=r"report=.* is among this run's input"):
        run(PathUse("a.json", "input"), report="a.json")
    Path("b.json").write_text("mine")
    with pytest.raises(SpecError, match=r"report='b\.json' would replace a file that holds other data"):
        run(OUT, report="b.json")
    assert Path("b.json").read_text() == "mine"


def test_a_failed_run_lets_go():
    with pytest.raises(StageError):
        run(OUT, task=0)
    assert run(OUT).outputs == [1]


HOLDER = """
import os, sys
from curator_exec import PathUse, Pipeline, ProcessingStage

class Holds(ProcessingStage):
    def declared_paths(self):
        return [PathUse("out", "folder"), PathUse("removed.jsonl", "file")]

    def process(self, task):
        if os.fork():  # The child outlives the kill, as a worker may.
            print(flush=True)
        sys.stdin.read()
        os._exit(0)

Pipeline("holder", [Holds()]).run([1], backend="local")
"""


@pytest.mark.slow
def test_another_process_is_kept_out_until_it_is_killed():
    uses = PathUse("link", "folder"), PathUse("removed.jsonl", "file")
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        for use in uses:
            with pytest.raises(SpecError, match="another run is writing to"):
                run(use)
        holder.kill()
        holder.wait()
        assert run(*uses).outputs == [1]
    assert os.listdir("out") == []


def test_output_in_the_cache_of_a_ray_job_is_refused_with_a_command_that_works(tmp_path, monkeypatch, capsys):
    job = tmp_path / "ray/session_1/runtime_resources/working_dir_files/_ray_pkg_1"
    job.mkdir(parents=True)
    monkeypatch.chdir(job)
    Path("a.jsonl").write_text('{"text": "ferry"}\n')
    Path("pipeline.yaml").write_text(
        "backend: local\ncheckpoint_dir: state\nstages:\n- {type: JsonlReader, path: a.jsonl}\n"
        "- {type: ExactDedup, work_dir: work}\n- {type: JsonlWriter, path: my rows}\n"
    )
    assert main(["run", "pipeline.yaml"]) == 2
    command = capsys.readouterr().err.partition("-- curator-exec")[2]
    assert main(shlex.split(command.replace("/mnt/shared", str(tmp_path)))) == 0
    assert (tmp_path / "my rows/a.jsonl").exists()
    assert sorted(os.listdir()) == ["a.jsonl", "pipeline.yaml"]
