"""The HTML report, as headless Chromium lays it out."""

import html
import itertools
import json
import os
import re
import shutil
import subprocess

import pytest

from curator_exec import Pipeline, RunResult, StageError, StageStats, count, count_dropped, observe, stage
from curator_exec._reporting import timeline
from curator_exec._reporting.funnel import Level, levels
from curator_exec._reporting.result import Failure, WorkerRecord

MARKUP = "</title></style>\"'><img src=x><script>document.title='run'</script>{{ 7*7 }}&amp;"
# The page allows no script, so it is measured from a page around it.
PROBE = """<meta charset="utf-8"><pre id="found"></pre><script>
function probe(frame) {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const boxes = selector => all(selector).map(element => element.getBoundingClientRect());
  const texts = selector => all(selector).map(element => element.textContent.trim());
  found.textContent = JSON.stringify({
    title: page.title, text: page.body.textContent, tags: all("*").map(element => element.localName),
    links: all("[href], [src]").map(element => element.getAttribute("href") ?? element.src),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    table: all("#stages tbody tr").map(row => [...row.cells].map(cell => cell.textContent)),
    kept: boxes(".kept"), lost: boxes(".lost"), workers: boxes(".worker"), lanes: boxes(".lane"),
    bars: boxes(".bar"), out: boxes(".bar.out"), thresholds: boxes(".threshold"), captions: texts("figcaption"),
    ticks: boxes(".scale span"),
    nodes: texts(".node h3"), died: all(".died").length, failures: texts("#failures summary"),
  });
}
</script><iframe width="WIDTH" height="800" src="report.html" onload="probe(this)"></iframe>"""


@pytest.fixture
def look(tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")

    def look(width=1000):
        (tmp_path / "probe.html").write_text(PROBE.replace("WIDTH", str(width)))
        command = [
            *(browser, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
            *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
            *("--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"),
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
            *(f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", (tmp_path / "probe.html").as_uri()),
        ]
        dom = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True).stdout
        return json.loads(html.unescape(re.search(r'<pre id="found">(.*?)</pre>', dom, re.DOTALL)[1]))

    return look


@pytest.mark.slow
def test_a_histogram_marks_its_threshold_and_fits_a_phone(look, tmp_path):
    measure = stage(lambda _: observe(MARKUP, range(10_000), minimum=2500))
    Pipeline("p", [measure]).run([0], backend="local", report=tmp_path / "report.html")
    page = look(width=360)
    (line,), left, right = page["thresholds"], page["bars"][0]["left"], page["bars"][-1]["right"]
    assert (line["left"] - left) / (right - left) == pytest.approx(0.25, abs=0.01)
    assert (page["out"][0]["left"], page["out"][-1]["right"]) == pytest.approx((left, line["left"]), abs=2)
    assert page["captions"][0].startswith(MARKUP)
    assert "2,500 under 2,500 (25%)" in page["captions"][0]
    assert page["overflow"] == 0
    assert all(a["right"] <= b["left"] for a, b in itertools.pairwise(page["ticks"]))


def worker(node, asked, ended, **more):
    return WorkerRecord(id="w", step=0, node_id=node, asked_s=asked, ready_s=asked, ended_s=ended, **more)


@pytest.mark.slow
def test_the_table_the_funnel_and_the_timeline_are_to_scale(funnel, tmp_path, look):
    result = funnel.run(range(10), backend="local")
    result.seconds = 10
    result._workers[:] = [
        worker("a", 0, 5, died=True),
        worker("a", 5, None),
        worker("a", 2, 4),
        worker("b", 1, 10),
    ]
    result.save(tmp_path / "report.html")
    page = look()
    assert [row[:8] for row in page["table"]] == [
        ["first", "10", "7", "10", "7", "0", "0", "0"],
        ["+ second", "7", "5", "7", "5", "0", "1", "0"],
    ]
    row = (page["kept"][0]["width"] + page["lost"][0]["width"]) / 10
    assert row > 20
    assert [box["width"] / row for box in page["kept"] + page["lost"]] == pytest.approx(
        [7, 5, 3, 2], abs=0.05
    )
    assert (page["nodes"], len(page["lanes"]), page["died"]) == (["node a", "node b"], 3, 1)
    start, second = page["lanes"][0]["left"], page["lanes"][0]["width"] / 10
    boxes = sorted(page["workers"][:3], key=lambda box: box["left"]) + page["workers"][3:]
    edges = [(box[side] - start) / second for box in boxes for side in ("left", "right")]
    assert edges == pytest.approx([0, 5, 2, 4, 5, 10, 1, 10], abs=0.05)
    assert "Bottleneck: second" in page["text"]
    assert (page["links"], page["overflow"]) == ([], 0)


@pytest.mark.slow
def test_names_and_errors_stay_text_in_a_failed_runs_page(tmp_path, look):
    @stage(name=MARKUP)
    def odd(task):
        count(MARKUP + "x" * 500)
        count_dropped(MARKUP)
        if task:
            raise ValueError(f"{MARKUP} \udc80 日本語")

    with pytest.raises(StageError):
        Pipeline(MARKUP, [odd]).run(["", MARKUP], backend="local", report=tmp_path / "report.html")
    page = look()
    assert page["title"] == f"{MARKUP}: failed"
    assert page["table"][0][0] == MARKUP
    assert page["failures"] == [f"{MARKUP}, task 1: ValueError: {MARKUP} \\udc80 日本語"]
    assert f"dropped: {MARKUP}" in page["text"]
    assert not {"img", "script"} & set(page["tags"])
    assert (page["links"], page["overflow"]) == (["#failures"], 0)


def test_rows_that_were_written_or_indexed_are_not_shown_as_removed():
    def stats(tasks_in, tasks_out, rows_in, rows_out, **drops):
        return StageStats(
            tasks_in=tasks_in, tasks_out=tasks_out, rows_in=rows_in, rows_out=rows_out, drops=drops
        )

    stages = {
        "list": stats(1, 4, 0, 4),
        "read": stats(4, 4, 4, 100),
        "filter": stats(4, 4, 100, 80),
        "index": stats(4, 4, 80, 4),
        "barrier": stats(4, 2, 4, 2),
        "to plans": stats(4, 1, 80, 0),
        "from plans": stats(1, 4, 0, 80),
        "strict": stats(4, 4, 80, 4, short=76),
    }
    assert levels(RunResult(name="", backend="", run_id="", stages=stages)) == {
        "read": Level(100, 0),
        "filter": Level(80, 20),
        "index": Level(80, 0, stored=True),
        "strict": Level(4, 76),
    }


@pytest.mark.slow
def test_a_large_run_gives_a_small_page_that_loses_no_worker(funnel, tmp_path):
    result = funnel.run(range(10), backend="local")
    result.seconds = 5000
    result._workers[:] = [worker(f"n{n % 10}", n // 10, n // 10 + 1, tasks=2) for n in range(50_000)]
    result.failures = [Failure(stage="first", task_id=str(n), error="no") for n in range(20_000)]
    bars = [bar for steps in timeline.lay_out(result).values() for lane in steps[0] for bar in lane]
    assert (sum(bar.workers for bar in bars), sum(bar.tasks for bar in bars)) == (50_000, 100_000)
    result.save(tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 2**20
    assert "the first 100 of 20,000" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("seconds", "labels"),
    [
        (0.35, ["0.05 s", "0.3 s"]),
        (42, ["5 s", "40 s"]),
        (600, ["2 min", "8 min"]),
        (86_400, ["5 h", "20 h"]),
    ],
)
def test_the_axis_has_round_times(seconds, labels):
    ticks = timeline.ticks(seconds)
    assert [ticks[1][1], ticks[-1][1]] == labels
