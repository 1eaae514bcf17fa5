"""Previews across files, and what a notebook shows."""

import inspect
import os
from collections import Counter
from pathlib import Path

import pytest

import curator_exec_stages as stages
from curator_exec import CompositeStage, CuratorError, Pipeline, ProcessingStage, SpecError, stage
from curator_exec_stages import DocumentBatch

JOB = """
report: report.json
stages: [{type: JsonlReader, path: raw}, {type: WordCountFilter, min_words: 2}, {type: "beside:same"}]
"""


@pytest.fixture
def job(corpus):
    corpus()
    Path("jobs").mkdir()
    Path("jobs/beside.py").write_text("from curator_exec import stage\n@stage\ndef same(batch): return batch")
    Path("jobs/job.yaml").write_text(JOB)
    return "jobs/job.yaml"


@pytest.mark.parametrize(
    ("files", "rows", "wanted", "taken"),
    [(4, 50, 20, 4), (200, 30, 100, 20), (200, 1, 50, 50), (3, 5, 99, 3)],
)
def test_a_preview_takes_rows_from_across_the_files(corpus, files, rows, wanted, taken):
    corpus(files, rows)
    ids = Pipeline("p", [stages.JsonlReader("raw")]).preview(rows=wanted).to_pandas()["id"]
    places = [tuple(map(int, each.split("."))) for each in ids]
    by_file = Counter(file for file, _ in places)
    assert (len(places), len(by_file), len(set(by_file.values()))) == (min(wanted, files * rows), taken, 1)
    assert places == sorted(set(places))
    assert {4 * file // files for file in by_file} >= {0, 1, 2}


def test_a_large_file_makes_up_for_small_ones(corpus):
    corpus(1, 100)
    Path("raw/small.jsonl").write_text('{"id": "small"}')
    ids = list(Pipeline("p", [stages.JsonlReader("raw")]).preview(rows=30).to_pandas()["id"])
    assert ids == [*(f"0.{n}" for n in range(1, 30)), "small"]


def test_a_yaml_file_runs_with_its_own_options_unless_they_are_given(job):
    pipeline = Pipeline.from_yaml(job)
    assert len(pipeline.run(report=None, backend="multiprocess").to_pandas()) == 42
    assert not os.path.exists("report.json")
    pipeline.stages[1].min_words = 6
    assert len(pipeline.add_stage(stages.LimitPerKey("site", 1)).run().to_pandas()) == 2
    assert os.path.exists("report.json")
    assert sum(map(len, pipeline.stream())) == len(pipeline.preview().to_pandas()) == 2
    with pytest.raises(SpecError, match=r"absent\.yaml"):
        Pipeline.from_yaml("absent.yaml")


def test_outputs_of_any_kind_become_a_frame(corpus):
    def frame(*outputs):
        return Pipeline("p", [stage(lambda task: task)]).run(outputs).to_pandas().to_dict("list")

    assert (
        frame({"a": 1}, {"a": 2})
        == frame(DocumentBatch([{"a": 1}]), DocumentBatch([{"a": 2}]))
        == {"a": [1, 2]}
    )
    assert (frame(1, 2), frame()) == ({"output": [1, 2]}, {})
    corpus()
    with pytest.raises(CuratorError, match="leave the writer out"):
        Pipeline("p", [stages.JsonlReader("raw"), stages.JsonlWriter("out")]).run().to_pandas()


def test_a_batch_shows_its_first_rows_as_text():
    shown = DocumentBatch([{"<b>": "<script>" + "x" * 9000, "jpg": b"123"}] * 500)._repr_html_()
    assert ("<script>" in shown, "<b>" in shown, shown.count("3 bytes")) == (False, False, 10)
    assert len(shown) < 10_000


def test_every_stage_has_its_own_signature():
    classes = [getattr(stages, name) for name in stages.__all__]
    for cls in (
        c for c in classes if isinstance(c, type) and issubclass(c, ProcessingStage | CompositeStage)
    ):
        assert not {"args", "kwargs", "self"} & set(inspect.signature(cls).parameters), cls
    assert inspect.signature(stages.FuzzyDedup).parameters["threshold"].default == 0.8
    assert next(iter(inspect.signature(stages.WordCountFilter).parameters)) == "min_words"


@pytest.mark.slow
def test_a_notebook_runs(job, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, os.path.abspath("jupyter"))
    cells = [
        f"from curator_exec import Pipeline, observe, stage\npipeline = Pipeline.from_yaml({job!r})",
        "@stage\ndef letters(batch):\n    observe('letters', map(len, batch.column('text')))\n    return batch",
        "result = pipeline.add_stage(letters).run(backend='multiprocess', write_dropped='dropped')\nresult",
        "result.outputs[0]",
        "result.to_pandas().shape",
        "pipeline.run(backend='local').stages['letters'].distributions['letters'].count",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=120).execute()
    page, batch, shape, count = (cell.outputs[-1].data for cell in notebook.cells[2:])
    assert "Histogram of letters" in page["text/html"]
    assert "w0-2 w0-2" in batch["text/html"]
    assert (shape["text/plain"], count["text/plain"]) == ("(42, 3)", "42")
