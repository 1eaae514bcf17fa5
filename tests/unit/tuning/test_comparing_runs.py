"""Reports of resumed runs, and `curator-exec diff`."""

import json
import os
import re
from pathlib import Path

import pytest

import curator_exec_stages as stages
from curator_exec import Barrier, Pipeline, ProcessingStage, StageError, count, stage
from curator_exec_stages import DocumentBatch

JOB = "stages: [{type: JsonlReader, path: raw}, {type: WordCountFilter, min_words: 2}, %s{type: JsonlWriter, path: out}]"


class Sorted(Barrier):
    def regroup(self, tasks):
        count("tasks", len(tasks))
        return tasks


class Pairs(ProcessingStage):
    batch_size = 2

    def process_batch(self, tasks):
        return tasks


@stage
def fragile(batch):
    if os.environ.get("FAILS") in batch.column("id"):
        raise OSError("the power is cut")
    return batch


def figures(path):
    counts = ("tasks_in", "tasks_out", "rows_in", "rows_out", "drops", "metrics", "distributions")
    found = json.loads(Path(path).read_text())["stages"]
    return {name: [stats[key] for key in counts] for name, stats in found.items()}


@pytest.mark.parametrize("middle", [Pairs(), Sorted()], ids=["one phase", "two phases"])
def test_a_resumed_runs_report_is_that_of_a_clean_run(corpus, middle, monkeypatch):
    steps = [stages.JsonlReader("raw"), stages.WordCountFilter(2), middle, fragile]
    resumed, clean = (Pipeline("p", [*steps, stages.JsonlWriter(out, mode="overwrite")]) for out in "ab")
    corpus(files=5)
    monkeypatch.setenv("FAILS", "3.4")
    with pytest.raises(StageError):
        resumed.run(checkpoint_dir="state")
    monkeypatch.delenv("FAILS")
    edits = [
        tuple,
        tuple,
        Path("raw/001.jsonl").unlink,
        lambda: Path("raw/002.jsonl").write_text('{"id": 1, "text": "a b"}'),
    ]
    for edit in edits:
        edit()
        result = resumed.run(checkpoint_dir="state", report="resumed.json")
        clean.run(report="clean.json")
        assert result.sources_skipped
        assert figures("resumed.json") == figures("clean.json")
    assert (
        result.stages["WordCountFilter"].rows_in,
        result.whole_job().stages["WordCountFilter"].rows_in,
    ) == (1, 61)


def test_small_tasks_are_each_counted_with_their_own_source():
    @stage
    def sift(n):
        count("hundreds", n // 100) if n % 100 == 50 else None
        return None if n % 97 == 96 else DocumentBatch([{}, {}]) if n % 89 == 88 else n

    pipeline = Pipeline("p", [sift, stage(lambda task: (task for _ in "ab") if task == 70 else task)])
    for inputs in (range(400), range(60, 500, 2), range(600)):
        pipeline.run(inputs, collect=False, checkpoint_dir="state", report="resumed.json")
        pipeline.run(inputs, collect=False, report="clean.json")
        assert figures("resumed.json") == figures("clean.json")


def test_diff_shows_changed_arguments_rows_and_drops(corpus, command):
    corpus()
    Path("job.yaml").write_text(JOB % "")
    command("run", "job.yaml", "--report", "a.json")
    Path("job.yaml").write_text(JOB % "{type: LimitPerKey, field: site, n: 5}, ")
    command("run", "job.yaml", "--report", "b.json", "--set", "WordCountFilter.min_words=4")
    status, text = command("diff", "a.json", "b.json")
    changes, table = text.split("\n\n")[1:]
    assert status == 0
    assert changes.splitlines()[1:] == ["  WordCountFilter.min_words: 2 -> 4", "  LimitPerKey was added"]
    assert [re.sub(r"[\d.]+ m?s", "", line).split() for line in table.splitlines()[2:6]] == [
        ["WordCountFilter", "60", "60", "42", "24", "-18"],
        ["dropped:", "too_few_words", "18", "36", "+18"],
        ["LimitPerKey", "-", "24", "-", "10", "-"],
        ["dropped:", "over_limit", "-", "14"],
    ]
    assert "arguments are the same" in command("diff", "a.json", "a.json")[1]


def test_diff_names_a_changed_value_that_it_may_not_show(command):
    class Lookup(ProcessingStage):
        def __init__(self, account, api_key):
            self.account, self.api_key = account, api_key

        def process(self, task):
            return task

    for name, least in (("a", 1), ("b", 2)):
        steps = [Lookup(f"made-up-{name}", f"made-up-key-{name}"), stage(lambda n: n > least, name="large")]  # noqa: B023
        Pipeline("p", steps).run([1], report=f"{name}.json")
    text = command("diff", "a.json", "b.json")[1]
    assert "Lookup.account has changed" in text
    assert "the code of large has changed (least in" in text
    assert "made-up" not in text + Path("a.json").read_text()


def test_diff_reads_an_older_report_and_refuses_other_files(command):
    Pipeline("p", [stage(str)]).run([1], report="new.json")
    Pipeline("p", [stage(str)]).run([1]).save("page.html")
    old = json.loads(Path("new.json").read_text())
    Path("old.json").write_text(json.dumps({key: value for key, value in old.items() if key != "funnel"}))
    Path("later.json").write_text(json.dumps({**old, "format_version": 99}))
    for file, expected, said in (
        ("old.json", 0, "not compared"),
        ("page.html", 2, "no JSON report"),
        ("later.json", 2, "later release"),
        ("absent.json", 2, "cannot be read"),
    ):
        status, text = command("diff", file, "new.json")
        assert (status, said in text) == (expected, True), text
