import decimal
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curator_exec import Barrier, Pipeline, SpecError, StageError, count, stage
from curator_exec._reporting import formatting

COUNTS = ("tasks_in", "tasks_out", "rows_in", "rows_out", "dropped", "failed", "retries", "drops", "metrics")
FUNNEL = {
    "first": [10, 7, 10, 7, 3, 0, 0, {"small": 3}, {"seen": 10}],
    "second": [7, 5, 7, 5, 2, 0, 1, {"large": 2}, {}],
}


@stage
def same(n):
    return n


@stage
def fussy(n):
    if n % 5 == 3:
        raise ValueError(f"cannot take {n}")
    return n


def read(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def counts_in(report):
    return {name: [stats[field] for field in COUNTS] for name, stats in report["stages"].items()}


@pytest.mark.parametrize("fuse", [True, False])
def test_the_report_follows_the_rows_and_counts_a_retry_once(funnel, tmp_path, fuse):
    result = funnel.run(range(10), backend="local", fuse=fuse, report=tmp_path / "r.json")
    report = read(tmp_path / "r.json")
    assert counts_in(report) == FUNNEL
    assert (report["format_version"], report["status"], report["run_id"]) == (1, "finished", result.run_id)
    assert [stats["step"] for stats in report["stages"].values()] == [0, 0 if fuse else 1]
    assert report["stages"]["second"]["busy_s"] >= 0.08
    assert report["stages"]["second"]["peak_memory"] > 2**20
    assert report["bottleneck"]["stage"] == "second"
    assert [worker["tasks"] for worker in report["workers"]] == ([10] if fuse else [10, 7])


def test_every_engine_gives_the_same_counts_and_few_lines(funnel, tmp_path, engine, capfd):
    funnel.stages = [one.with_(num_workers=1) for one in funnel.stages]
    funnel.run(range(10), backend=engine, report=tmp_path / "r.json", progress=True)
    report = read(tmp_path / "r.json")
    assert counts_in(report) == FUNNEL
    assert list(report["stages"]["second"]["workers_per_node"].values()) == [1]
    assert all(w["asked_s"] <= w["ready_s"] <= w["ended_s"] <= report["seconds"] for w in report["workers"])
    printed = "".join(capfd.readouterr())
    assert "funnel finished in" in printed
    assert len(printed.splitlines()) <= 15


def test_the_closing_table(funnel, capsys):
    result = funnel.run(range(10), backend="local", progress=True)
    assert capsys.readouterr() == ("", result.summary() + "\n")
    title, headings, first, second, *remarks, slowest = result.summary().splitlines()
    assert title.startswith("funnel finished in ")
    assert " ".join(headings.split()) == (
        "stage tasks in out rows in out failed retries restarts set-up busy memory workers"
    )
    assert first.split()[:8] == ["first", "10", "7", "10", "7", "0", "0", "0"]
    assert second.split()[:9] == ["+", "second", "7", "5", "7", "5", "0", "1", "0"]
    assert remarks == ["first dropped small 3; counted seen 10", "second dropped large 2"]
    assert slowest.startswith("Bottleneck: second")


def test_ten_stages_print_15_lines_at_most(capsys):
    Pipeline("ten", [same] * 10).run(range(100), backend="local", progress=True)
    assert 12 <= len(capsys.readouterr().err.splitlines()) <= 15


@pytest.mark.parametrize("progress", [None, False])
def test_a_short_clean_run_is_silent_and_leaves_no_thread(funnel, capsys, progress):
    funnel.run(range(10), backend="local", progress=progress)
    assert capsys.readouterr() == ("", "")
    assert not [thread for thread in threading.enumerate() if "progress" in thread.name]


@pytest.mark.parametrize("progress", [None, False, True])
def test_a_run_that_skipped_tasks_says_so_once(capsys, progress):
    Pipeline("p", [fussy.with_(on_error="skip")]).run(range(10), backend="local", progress=progress)
    said = "2 tasks failed and were skipped (fussy 2). Task 3: ValueError: cannot take 3"
    assert capsys.readouterr().err.count(said) == 1


def test_a_failed_run_has_a_report(tmp_path, capsys):
    with pytest.raises(StageError):
        Pipeline("p", [same, fussy]).run(range(10), backend="local", report=tmp_path / "r.json")
    report = read(tmp_path / "r.json")
    assert report["status"] == "failed"
    assert "cannot take 3" in report["error"]
    [failure] = report["failures"]
    assert failure.keys() == {"stage", "task_id", "error", "traceback", "input", "rows", "files"}
    assert (failure["stage"], failure["task_id"], failure["input"]) == ("fussy", "3", "3")
    assert "skipped" not in capsys.readouterr().err


def test_a_closed_stream_has_a_report(tmp_path):
    with Pipeline("p", [same]).stream(range(10**6), backend="local", report=tmp_path / "r.json") as outputs:
        next(outputs)
    assert read(tmp_path / "r.json")["status"] == "stopped"


def test_an_interrupted_run_has_a_report(tmp_path):
    @stage
    def interrupted(n):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Pipeline("p", [interrupted]).run([1], backend="local", report=tmp_path / "r.json")
    assert read(tmp_path / "r.json")["status"] == "stopped"


@pytest.mark.slow
def test_a_stream_left_open_at_exit_has_a_report(tmp_path):
    code = (
        "from curator_exec import *\n"
        "s = Pipeline('p', [stage(lambda n: n)]).stream(range(10**6), backend='local', report='r.html')\n"
        "next(s)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "<title>p: stopped</title>" in (tmp_path / "r.html").read_text()


def test_a_resumed_run_says_what_was_done_earlier(tmp_path):
    pipeline = Pipeline("p", [same])
    pipeline.run(range(4), backend="local", checkpoint_dir=tmp_path)
    result = pipeline.run(range(5), backend="local", checkpoint_dir=tmp_path)
    assert result.summary().splitlines()[0].endswith("4 sources done earlier")


@pytest.mark.parametrize("inputs", [[], [1]])
@pytest.mark.parametrize("name", ["r.json", "R.HTML", "new/folder/100% 'é' {x}.html"])
def test_runs_without_workers_can_be_saved(tmp_path, inputs, name):
    class Keep(Barrier):
        def regroup(self, tasks):
            return tasks

    Pipeline("p", [Keep()]).run(inputs, backend="local").save(tmp_path / name)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / name]
    assert "Keep" in (tmp_path / name).read_text()


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("report.txt", r"ends in \.json or \.html"),
        ("report", r"ends in \.json or \.html"),
        ("other.json/", r"ends in \.json or \.html"),
        ("folder.html", "is a folder"),
        ("file/sub/r.json", "file is a file, not a folder"),
        ("x" * 300 + ".json", "cannot be written: File name too long"),
        ("a\0b.json", "use a path or a URL"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_report_path_is_refused_before_the_run(tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.html").mkdir()
    (tmp_path / "file").touch()
    inputs = iter([1])
    with pytest.raises(SpecError, match=message):
        Pipeline("p", [same]).run(inputs, backend="local", report=path)
    assert list(inputs) == [1]
    assert sorted(os.listdir()) == ["file", "folder.html"]


def test_a_report_that_cannot_be_written_at_the_end_costs_no_outputs(tmp_path, capsys):
    @stage
    def block(n):
        (tmp_path / "r.json").mkdir()
        return n

    result = Pipeline("p", [block]).run([7], backend="local", report=tmp_path / "r.json")
    assert result.outputs == [7]
    assert "the report could not be written" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["r.json"]


def test_a_relative_path_means_the_folder_in_which_the_run_began(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    for _ in Pipeline("p", [same]).stream([1], backend="local", report="r.json"):
        os.chdir("elsewhere")
    assert read(tmp_path / "r.json")["status"] == "finished"


def test_any_number_that_a_stage_counts_can_be_reported(tmp_path):
    amounts = {"i": np.int64(2**60 + 1), "f": np.float32(0.5), "d": decimal.Decimal("1.25"), "nan": np.nan}

    @stage
    def counts(n):
        for name, amount in amounts.items():
            count(name, amount)

    result = Pipeline("p", [counts]).run([1], backend="local", report=tmp_path / "r.json")
    result.save(tmp_path / "r.html")
    metrics = read(tmp_path / "r.json")["stages"]["counts"]["metrics"]
    assert metrics == {"i": 2**60 + 1, "f": 0.5, "d": 1.25, "nan": None}
    assert "counted i 1,152,921,504,606,846,977, d 1.25, f 0.5, nan nan" in result.summary()


def test_names_and_errors_cannot_steer_the_terminal(capsys):
    @stage(name="[red]\x1b[2J\n", on_error="skip")
    def odd(n):
        print("hello")
        raise ValueError("\x1b]0;title\x07 \udc80 [/bold]")

    Pipeline("a\rb", [odd]).run([1], backend="local", progress=True)
    out, err = capsys.readouterr()
    assert out == "[[red]\\x1b[2J\\n] hello\n"
    assert err.startswith("a\\rb finished")
    assert r"ValueError: \x1b]0;title\x07 \udc80 [/bold]" in err
    assert err.replace("\n", "").isprintable()


@pytest.mark.slow
def test_a_short_run_loads_no_renderer_or_parser():
    code = (
        "import sys, curator_exec as c\n"
        "c.Pipeline('p', [c.stage(abs)]).run([1], backend='local')\n"
        "print(*sorted({'rich', 'jinja2', 'loguru', 'yaml', 'difflib'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


@pytest.mark.parametrize(
    ("function", "cases"),
    [
        (
            formatting.duration,
            {0.0004: "0 ms", 0.9999: "1.0 s", 9.96: "10 s", 59.7: "1m 00s", 7322: "2h 02m"},
        ),
        (formatting.rate, {0.0123: "0.012", 9.97: "10", 999.7: "1k", 12_345: "12k", 2.5e6: "2.5M"}),
        (formatting.size, {0: "-", 50 * 2**20: "50 MB", 3 * 2**29: "1.5 GB"}),
    ],
)
def test_figures_round_into_the_next_unit(function, cases):
    assert {value: function(value) for value in cases} == cases


def test_workers_per_node_stay_short():
    assert formatting.spread({"a": 2, "b": 4}) == "4+2"
    assert formatting.spread({str(n): 8 for n in range(50)}) == "8 on 50 nodes"
    assert formatting.spread({str(n): 6 + n % 3 for n in range(50)}) == "6-8 on 50 nodes"


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.text(st.characters(exclude_categories=())))
@pytest.mark.slow
def test_printable_text_is_one_encodable_line(text):
    shown = formatting.printable(text)
    assert len(shown.encode().decode().splitlines()) <= 1
    assert "\x1b" not in shown
    assert shown == text or not text.isprintable()
