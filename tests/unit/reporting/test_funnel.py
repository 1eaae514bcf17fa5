"""Counts by the user's own stages, and the warning about a stage that drops every row."""

import json

import pytest

from curator_exec import Branch, Pipeline, SpecError, claim_output, stage
from curator_exec_stages import ExactDedup, JsonlReader, JsonlWriter, WordCountFilter


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.json").write_text("".join(json.dumps({"text": text}) + "\n" for text in "aabbc"))
    return JsonlReader("a.json")


def run(stages, inputs=None, **options):
    return Pipeline("p", stages).run(inputs, backend="local", **options)


def test_a_composite_is_one_line_of_the_table_and_the_reports(reader, tmp_path):
    result = run([reader, ExactDedup(), ExactDedup(), JsonlWriter("out")], report="r.json")
    expected = [("JsonlReader", 0, 5), ("ExactDedup", 5, 3), ("ExactDedup_2", 3, 3), ("JsonlWriter", 3, 3)]
    table = [line.removeprefix("+ ").split() for line in result.summary().splitlines()[2:6]]
    assert [(row[0], int(row[3]), int(row[4])) for row in table] == expected
    assert "ExactDedup dropped exact_duplicate 2" in result.summary()
    report = json.loads((tmp_path / "r.json").read_text())
    assert [(level["stage"], level["rows_in"], level["rows_out"]) for level in report["funnel"]] == expected
    assert [name for level in report["funnel"] for name in level["parts"]] == list(report["stages"])
    assert {"JsonlReader.list", "ExactDedup.index", "ExactDedup"} <= result.stages.keys()
    result.save("r.html")
    funnel = (tmp_path / "r.html").read_text().partition('id="funnel"')[2].partition("<h2>")[0]
    assert (funnel.count('class="label"'), ".index" in funnel) == (4, False)
    assert result.notes == []


@stage
def forgetful(task):
    str(task)


def test_a_stage_that_drops_every_row_is_named_once(reader, capsys):
    result = run([reader, forgetful, ExactDedup(), JsonlWriter("out")], progress=False, collect=False)
    warning = "stage 'forgetful' dropped every row that it was given (5). Is a `return` missing?"
    assert result.notes == [warning]
    assert capsys.readouterr().err == f"curator-exec: {warning}\n"


def test_a_filter_that_drops_every_row_gives_its_reasons(reader):
    (note,) = run([reader, WordCountFilter(min_words=9)], collect=False).notes
    assert note.startswith("stage 'WordCountFilter' dropped every row that it was given (5): ")


def test_a_stage_that_only_writes_gets_no_warning():
    assert run([stage(lambda name: claim_output(name))], ["a"]).notes == []
    assert run([Branch({"a": [forgetful], "b": [forgetful]})], [1], collect=False).notes == []
    assert len(run([forgetful], [1]).notes) == 1


@pytest.mark.parametrize("other", [[], [JsonlReader("absent")]], ids=["refused", "failed before the check"])
def test_a_report_never_replaces_an_input(reader, tmp_path, other):
    before = (tmp_path / "a.json").read_text()
    with pytest.raises(SpecError):
        run([reader, *other, JsonlWriter("out")], report="a.json")
    assert (tmp_path / "a.json").read_text() == before


@pytest.mark.parametrize("name", ["r.json", "r.html"])
def test_a_run_that_is_refused_replaces_the_report_of_an_earlier_one(reader, tmp_path, name):
    run([reader], report=name)
    with pytest.raises(SpecError):
        run([JsonlReader("absent")], report=name)
    assert "absent" in (tmp_path / name).read_text()


def test_a_skipped_task_says_which_files_and_how_many_rows(reader, tmp_path, capsys):
    result = run([reader, stage(name="fussy", on_error="skip")(lambda batch: 1 / 0)], report="r.json")
    file = str(tmp_path / "a.json")
    assert [(failure.rows, failure.files) for failure in result.failures] == [(5, (file,))]
    assert f"1 task failed and was skipped (fussy 1), with 5 rows of {file}. Task" in capsys.readouterr().err
    (reported,) = json.loads((tmp_path / "r.json").read_text())["failures"]
    assert (reported["rows"], reported["files"]) == (5, [file])
    result.save("r.html")
    assert f"held: 5 rows of {file}" in (tmp_path / "r.html").read_text()


def test_a_skipped_file_says_how_many_rows_went_with_its_bad_line(reader, tmp_path, capsys):
    with open("a.json", "a") as file:
        file.write('{"text": "cut\n')
    run([reader.with_({"JsonlReader": {"on_error": "skip"}})])
    said = capsys.readouterr().err
    assert f"with rows of {tmp_path / 'a.json'}. Task" in said
    assert "skips 5 readable rows" in said
