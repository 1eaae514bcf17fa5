"""Pipeline.preview and its command."""

import itertools
import json
import tempfile
from pathlib import Path

import pytest

from curator_exec import Branch, PathUse, Pipeline, ProcessingStage, SpecError, stage
from curator_exec_stages import (
    DocumentBatch,
    EmailRedactor,
    ExactDedup,
    JsonlReader,
    JsonlWriter,
    WordCountFilter,
)

TEXTS = ["short", "write to ann@example.org now", "the same three", "the same three", "one more row"]


@pytest.fixture
def corpus(write, tmp_path, monkeypatch):
    write("raw/a.jsonl", "".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(TEXTS)))
    write("out/earlier.jsonl", "{}\n")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def previewed(capsys):
    def run(stages, inputs=None, **options):
        result = Pipeline("p", stages).preview(inputs, **options)
        return result, [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run


def test_the_first_rows_are_run_explained_and_not_written(corpus, previewed, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    stages = [
        JsonlReader("raw"),
        WordCountFilter(min_words=2, write_dropped="dropped"),
        ExactDedup(removed_path="removed.jsonl", work_dir="work"),
        EmailRedactor(replacement="<email>"),
        JsonlWriter("out"),
    ]
    result, lines = previewed(stages, rows=4)
    assert [row["text"] for batch in result.outputs for row in batch] == [
        "write to <email> now",
        "the same three",
    ]
    assert list(result.stages) == [spec.name for spec in Pipeline("p", stages).compile().stages]
    assert lines[2:7] == [
        "JsonlReader 0 4 0 0",
        "WordCountFilter 4 3 1 0",
        "ExactDedup 3 2 1 0",
        "EmailRedactor 2 2 0 1",
        "JsonlWriter 2 2 0 0 would be written",
    ]
    assert lines[lines.index("text: 'short'") - 1] == "too_few_words: 1 < min_words=2"
    assert lines[lines.index("text: 'the same three'") - 1].startswith("exact_duplicate")
    assert lines[-2:] == ["- text: 'write to ann@example.org now'", "+ text: 'write to <email> now'"]
    assert sorted(tmp_path.rglob("*")) == before


def test_a_stage_that_rebuilds_its_batch_is_shown_row_by_row(previewed):
    @stage
    def own(batch):
        return DocumentBatch({**row, "size": len(row["text"])} for row in batch if row["text"] != "bb")

    _, lines = previewed([own], [DocumentBatch({"text": text, "lang": "en"} for text in ("a", "bb", "ccc"))])
    assert lines[2] == "own 3 2 1 2"
    assert lines[4:] == [
        *("own dropped 1 row", "no reason given", "text: 'bb'", ""),
        *("own changed 2 rows", "+ size: 1", "+ size: 3"),
    ]


def test_a_change_is_shown_where_it_is_and_cannot_steer_the_terminal(previewed):
    _, lines = previewed([stage(lambda text: text.replace("\x1b", "!"))], ["x" * 5000 + "\x1b[2J"])
    assert lines[-2:] == [f"- ...'{'x' * 30}\\x1b[2J'", f"+ ...'{'x' * 30}![2J'"]


def test_endless_inputs_and_sources_are_stopped(previewed):
    @stage
    def source(_):
        yield from itertools.count()

    @stage
    async def async_source(_):
        for n in itertools.count():
            yield n

    double, inputs = stage(lambda n: 2 * n), itertools.count()
    assert previewed([double], inputs, rows=3)[0].outputs == [0, 2, 4]
    assert next(inputs) == 3
    assert previewed([source, double], rows=3)[0].outputs == [0, 2, 4]
    assert previewed([async_source], rows=3)[0].outputs == [0, 1, 2]


def test_a_stage_of_ones_own_can_say_that_it_writes(previewed):
    class Upload(ProcessingStage):
        def process(self, task):
            raise AssertionError

        def for_preview(self, preview):
            return None

    after = stage(name="notify")(lambda path: 1 / 0)
    result, lines = previewed(
        [Branch({"a": [Upload(), after], "b": [stage(name="neg")(lambda n: -n)]})], [1, 2]
    )
    assert result.outputs == [1, -1, 2, -2]
    assert lines[3:6] == [
        "a.Upload 2 2 0 0 would be written",
        "b.neg 2 2 0 2",
        "Not run, as they follow a writer: a.notify",
    ]


def test_a_stage_that_declares_an_output_and_would_write_it_is_refused(previewed, tmp_path):
    class Save(ProcessingStage):
        def process(self, task):
            raise AssertionError

        def declared_paths(self):
            return [PathUse(tmp_path / "saved", "file")]

    with pytest.raises(SpecError, match=r"'Save' writes .*saved, and a preview must not: define for_preview"):
        previewed([Save()], [1])


def test_a_dropped_row_is_shown_by_the_field_that_was_judged(previewed):
    _, lines = previewed(
        [WordCountFilter(min_words=2)], [DocumentBatch([{"text": "a", "url": "much longer"}])]
    )
    assert lines[-1] == "text: 'a'"


def test_the_command_previews_a_file_with_its_overrides(corpus, write, command, refusal):
    file = write(
        "p.yaml",
        "report: r.json\nstages: [{type: JsonlReader, path: raw}, {type: WordCountFilter, min_words: 1}]",
    )
    done = command("preview", file, "--rows", "5", "--set", "WordCountFilter.min_words=4")
    assert (done.status, done.err) == (0, "")
    assert done.out.splitlines()[3].split() == ["WordCountFilter", "5", "1", "4", "0"]
    assert not Path("r.json").exists()
    assert "rows=0: use a whole number of 1 or more" in refusal("preview", file, "--rows", "0")


@pytest.mark.parametrize("method", ["run", "stream", "preview"])
def test_a_table_as_inputs_points_to_the_table_reader(method):
    import pyarrow as pa

    with pytest.raises(SpecError, match=r"TableReader\(table\)"):
        getattr(Pipeline("p", [stage(str)]), method)(pa.table({"text": ["a"]}))
