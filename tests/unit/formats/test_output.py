import gzip
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from curator_exec import CuratorError, Pipeline, ProcessingStage, SpecError, StageError, stage
from curator_exec.toolkit import untracked
from curator_exec_stages import (
    DocumentBatch,
    ExactDedup,
    JsonlReader,
    JsonlWriter,
    ParquetWriter,
    Shuffle,
    TableReader,
    WordCountFilter,
)


def docs(*ids):
    return [{"id": n, "text": "some words"} for n in ids]


@pytest.fixture
def ids(written):
    return lambda folder="out": sorted(row["id"] for row in written(folder))


@stage
def halves(batch):
    yield batch.take(range(len(batch) // 2))
    yield batch.take(range(len(batch) // 2, len(batch)))


@stage
def nameless(batch):
    return DocumentBatch(batch.to_pylist())


@stage
def fails_while_told(batch):
    if os.path.exists(f"fail-{batch.name}"):
        raise RuntimeError("told to")
    return batch


class DiesOnce(JsonlWriter):
    def process(self, task):
        if task.name.endswith("3") and not os.path.exists(marker := f"{self.path}-died"):
            Path(marker).touch()
            super().process(task.take([0]))
            os._exit(1)
        return super().process(task)


def test_running_twice_gives_the_same_files(run, put, names, ids):
    put("in/a.jsonl", docs(1, 2))
    put("in/b.jsonl", docs(3))
    for _ in range(2):
        result = run(JsonlReader("in"), JsonlWriter("out"))
        assert (names(), ids()) == (["a.jsonl", "b.jsonl"], [1, 2, 3])
    assert result.outputs == [os.path.abspath(f"out/{name}") for name in names()]
    assert result.stages["JsonlWriter"].rows_out == 3
    assert sorted(os.listdir("out")) == [".curator-exec.json", "a.jsonl", "b.jsonl"]


@pytest.mark.parametrize("writer", [JsonlWriter, ParquetWriter])
def test_a_changed_pipeline_leaves_no_old_rows(run, put, names, writer):
    put("in/a.jsonl", docs(1, 2))
    run(JsonlReader("in", batch_bytes=20), writer("out", compression="gzip"))
    assert len(names()) == 2
    run(JsonlReader("in"), JsonlWriter("out"))
    assert names() == ["a.jsonl"]


def test_a_wholly_filtered_input_gives_no_file(run, read, put, names):
    put("in/a.jsonl", docs(1))
    put("in/b.jsonl", [{"text": "short"}])
    put("in/c.jsonl", docs(2))
    run(JsonlReader("in"), WordCountFilter(min_words=2), JsonlWriter("out"))
    assert names() == ["a.jsonl", "c.jsonl"]
    assert read(JsonlReader("out")) == docs(1, 2)


@pytest.mark.parametrize("writer", [JsonlWriter, ParquetWriter])
def test_empty_batches_pass_through_and_the_folder_reads_back(run, read, put, names, writer):
    score = stage(lambda batch: batch.with_column("score", [1.0] * len(batch)))
    stages = WordCountFilter(min_words=9), score, WordCountFilter(max_words=1), writer("out")
    result = run(JsonlReader(put("a.jsonl", docs(1))), *stages)
    assert (result.outputs, result.stages[writer.__name__].rows_in, names()) == ([], 0, [])
    assert read(JsonlReader("out")) == []


def test_a_failed_first_run_is_not_read(run, read, put):
    put("in/a.jsonl", docs(1))
    put("in/b.jsonl", docs(2))
    put("fail-b", "")
    with pytest.raises(StageError):
        run(JsonlReader("in"), fails_while_told, JsonlWriter("out"))
    with pytest.raises(SpecError, match="finish"):
        read(JsonlReader("out"))
    os.remove("in/b.jsonl")
    run(JsonlReader("in"), JsonlWriter("out"))
    assert read(JsonlReader("out")) == docs(1)


def test_error_mode_refuses_earlier_output(run, put, ids):
    stages = JsonlReader(put("a.jsonl", docs(1))), JsonlWriter("out", mode="error")
    run(*stages)
    with pytest.raises(SpecError, match=r'already holds a\.jsonl: use mode="overwrite"'):
        run(*stages)
    assert ids() == [1]


def test_append_adds_each_successful_run_once(run, put, ids):
    stages = JsonlReader("in"), fails_while_told, JsonlWriter("out", mode="append")
    put("in/a.jsonl", docs(1))
    run(*stages)
    put("in/a.jsonl", docs(2))
    put("in/b.jsonl", docs(3))
    marker = put("fail-b", "")
    with pytest.raises(StageError):
        run(*stages)
    marker.unlink()
    run(*stages)
    assert ids() == [1, 2, 3]


def test_other_peoples_files_are_never_touched(run, put, names, warnings):
    put("in/a.jsonl", docs(1))
    put("out/README.md", "mine")
    put("out/mine.jsonl", docs(9))
    run(JsonlReader("in"), JsonlWriter("out"))
    assert names() == ["README.md", "a.jsonl", "mine.jsonl"]
    assert "mine.jsonl" in "".join(warnings)
    put("out/a.jsonl", "edited")
    with pytest.raises(StageError, match=r"a\.jsonl is in the way"):
        run(JsonlReader("in"), JsonlWriter("out"))
    assert Path("out/a.jsonl").read_text() == "edited"


def test_output_never_replaces_its_own_input(run, put, ids):
    run(JsonlReader(put("a.jsonl", docs(1))), JsonlWriter("out"))
    with pytest.raises(SpecError, match="holds this run's input"):
        run(JsonlReader("out"), JsonlWriter("out"))
    assert ids() == [1]


def test_output_inside_the_input_folder_is_not_read_again(run, put, ids):
    put("in/a.jsonl", docs(1))
    for _ in range(2):
        run(JsonlReader("in"), JsonlWriter("in/out"))
    assert ids("in/out") == [1]


def test_impossible_outputs_are_refused(run, put):
    reader = JsonlReader(put("a.jsonl", docs(1)))
    with pytest.raises(SpecError, match="is a file, not a folder"):
        run(reader, JsonlWriter("a.jsonl/out"))
    with pytest.raises(SpecError, match="both write to"):
        run(reader, WordCountFilter(min_words=1, write_dropped="out"), JsonlWriter("out"))
    with pytest.raises(StageError, match="writes DocumentBatch tasks, but got a dict"):
        run(JsonlWriter("other"), inputs=docs(1))
    put("new/.curator-exec.json", '{"version": 2}')
    with pytest.raises(SpecError, match="format is version 2"):
        run(reader, JsonlWriter("new"))


def test_inputs_with_like_names_get_files_of_their_own(run, put, ids):
    for n, name in enumerate(["a.jsonl", "a.ndjson", "x/a.jsonl", "y/a.jsonl", "x__a.jsonl"]):
        put(f"in/{name}", docs(n))
    put("in/b.jsonl.gz", gzip.compress(b'{"id": 5}'))
    run(JsonlReader("in"), JsonlWriter("out"))
    assert ids() == list(range(6))


def test_any_name_stays_inside_the_folder(run, ids):
    odd = ["../up", "/root", ".hidden", "_under", "a*b", "a?b", "é" * 300, "line\nbreak", "\ud800"]
    run(JsonlWriter("out"), inputs=[DocumentBatch(docs(n), name=name) for n, name in enumerate(odd)])
    assert (ids(), os.listdir()) == (list(range(len(odd))), ["out"])


def test_two_tasks_that_claim_one_name_fail_the_run(run):
    with pytest.raises(CuratorError, match=r"same\.jsonl"):
        run(JsonlWriter("out"), inputs=[DocumentBatch(docs(n), name="same") for n in range(2)])


@pytest.mark.parametrize("source", ["plain", "packed", "inputs", "nameless"])
def test_split_batches_get_files_that_sort_in_order(run, put, written, source):
    rows = docs(*range(10, 26))
    content = put("a.jsonl", rows).read_bytes()
    if source == "inputs":
        run(halves, halves, JsonlWriter("out"), inputs=[DocumentBatch(rows, name="a")])
    else:
        path = put("a.jsonl.gz", gzip.compress(content)) if source == "packed" else "a.jsonl"
        middle = [nameless] if source == "nameless" else []
        run(JsonlReader(path, batch_bytes=len(content) // 2), halves, *middle, halves, JsonlWriter("out"))
    assert written() == rows


@pytest.mark.slow
def test_a_writer_that_dies_after_a_write_leaves_each_row_once(run, put, ids):
    for n in range(5):
        put(f"in/{n}.jsonl", docs(*range(n * 200, n * 200 + 200)))
    run(JsonlReader("in"), DiesOnce("out").with_(max_calls=100))
    assert os.path.exists("out-died")
    assert ids() == list(range(1000))
    assert not os.path.exists("out/.curator-exec-work")


@pytest.mark.parametrize("mode", ["update", "append", "error"])
def test_a_resumed_run_equals_a_clean_one(run, put, names, written, mode):
    for n in range(6):
        put(f"in/{n}.jsonl", docs(n))
    stages = JsonlReader("in"), fails_while_told, JsonlWriter("out", mode=mode)
    marker = put("fail-3", "")
    with pytest.raises(StageError):
        run(*stages, checkpoint_dir="ck")
    marker.unlink()
    assert run(*stages, checkpoint_dir="ck").sources_skipped > 0
    assert run(*stages, checkpoint_dir="ck").sources_skipped == 6
    run(JsonlReader("in"), JsonlWriter("clean"))
    assert (names(), written()) == (names("clean"), written("clean"))


def test_a_file_that_was_written_but_not_recorded_is_replaced(run, put, ids):
    @stage
    def fails_after_writing(path):
        if os.path.exists("fail") and path.endswith("3.jsonl"):
            raise RuntimeError("told to")
        return path

    for n in range(6):
        put(f"in/{n}.jsonl", docs(n))
    stages = JsonlReader("in"), JsonlWriter("out"), fails_after_writing
    marker = put("fail", "")
    with pytest.raises(StageError):
        run(*stages, checkpoint_dir="ck")
    assert 3 in ids()
    marker.unlink()
    run(*stages, checkpoint_dir="ck")
    assert ids() == list(range(6))


@pytest.mark.parametrize("middle", [[], [nameless], [halves]], ids=["named", "nameless", "split"])
def test_on_resume_changed_input_replaces_its_stale_output(run, put, ids, middle):
    put("in/kept.jsonl", docs(1, 2))
    put("in/removed.jsonl", docs(3))
    put("in/shrunk.jsonl", docs(*range(10, 30)))
    put("in/emptied.jsonl", docs(4))
    stages = JsonlReader("in", batch_bytes=200), *middle, JsonlWriter("out", mode="overwrite")
    run(*stages, checkpoint_dir="ck")
    os.remove("in/removed.jsonl")
    put("in/shrunk.jsonl", docs(50))
    put("in/emptied.jsonl", "")
    put("in/added-1.jsonl", docs(60, 61))
    put("in/added-2.jsonl", docs(62, 63))
    assert run(*stages, checkpoint_dir="ck").sources_skipped == 1
    assert ids() == [1, 2, 50, 60, 61, 62, 63]


@pytest.mark.parametrize("interrupted", [False, True])
def test_an_input_that_is_put_back_never_keeps_its_successors_rows(run, put, ids, interrupted):
    @stage
    def fails_after_writing(path):
        if os.path.exists("fail"):
            raise RuntimeError("told to")
        return path

    stages = JsonlReader(put("a.jsonl", docs(1))), JsonlWriter("out"), fails_after_writing
    run(*stages, checkpoint_dir="ck")
    os.rename("a.jsonl", "first")
    put("a.jsonl", docs(20))
    if interrupted:
        marker = put("fail", "")
        with pytest.raises(StageError):
            run(*stages, checkpoint_dir="ck")
        marker.unlink()
    else:
        run(*stages, checkpoint_dir="ck")
    assert ids() == [1 if interrupted else 20]
    os.replace("first", "a.jsonl")
    run(*stages, checkpoint_dir="ck")
    assert ids() == [1]


def test_resume_redoes_output_that_has_gone(run, put, ids):
    stages = JsonlReader(put("a.jsonl", docs(1))), JsonlWriter("out")
    run(*stages, checkpoint_dir="ck")
    shutil.rmtree("out")
    run(*stages, checkpoint_dir="ck")
    assert ids() == [1]


@pytest.mark.parametrize(("mode", "expected"), [("overwrite", [1]), ("append", [1, 2])])
def test_resume_into_a_folder_that_another_run_has_written_since(run, put, ids, mode, expected):
    stages = JsonlReader(put("a.jsonl", docs(1))), JsonlWriter("out", mode=mode)
    run(*stages, checkpoint_dir="ck")
    run(JsonlReader(put("b/a.jsonl", docs(2))), JsonlWriter("out", mode=mode))
    run(*stages, checkpoint_dir="ck")
    assert ids() == expected


def test_a_moved_folder_loses_no_rows(run, put, ids):
    put("in/a.jsonl", docs(1))
    run(JsonlReader("in"), JsonlWriter("out"), checkpoint_dir="ck")
    os.rename("out", "moved")
    put("in/b.jsonl", docs(2))
    run(JsonlReader("in"), JsonlWriter("moved"), checkpoint_dir="ck", on_change="keep")
    assert ids("moved") == [1, 2]


class Month(ProcessingStage):
    def __init__(self, number):
        self._number = number

    def process(self, task):
        return DocumentBatch(docs(self._number))


def month(put, kind, number):
    """The stages and the inputs of a run whose only row is `number`."""
    if kind == "files":
        return [JsonlReader(put(f"{number}/a.jsonl", docs(number)))], None
    if kind == "table":
        return [TableReader(pa.Table.from_pylist(docs(number)))], None
    if kind == "closure":
        return [stage(lambda _: DocumentBatch(docs(number)))], None
    if kind == "class":
        return [Month(number)], None
    batches = [DocumentBatch(docs(number))]
    return [], batches if kind == "list" else iter(batches)


@pytest.mark.parametrize("kind", ["files", "table", "closure", "class", "list", "iterator"])
def test_a_run_replaces_only_what_its_pipeline_made_of_the_same_sources(put, ids, kind):
    def run(number, *middle, name="clean", **mode):
        first, inputs = month(put, kind, number)
        Pipeline(name, [*first, *middle, JsonlWriter("out", **mode)]).run(inputs, backend="local")

    never_called = stage(lambda batch: 1 / 0)
    run(1)
    run(1, stage(lambda batch: batch.with_column("id", [10])))
    for number, name, held in ((2, "clean", "output that was made from"), (1, "other", "pipeline 'clean'")):
        with pytest.raises(SpecError, match=rf'out holds .*{held}.*mode="append".*mode="overwrite"'):
            run(number, never_called, name=name)
    assert ids() == [10]
    run(2, mode="append")
    with pytest.raises(SpecError, match="holds rows that were appended"):
        run(2, never_called)
    assert ids() == [2, 10]
    run(3, name="other", mode="overwrite")
    assert ids() == [3]


def test_a_source_stage_may_be_edited_and_get_another_key(run, ids):
    def first(_):
        return api_key and DocumentBatch(docs(1))

    def edited(_):
        return api_key and DocumentBatch(docs(2))

    edited.__qualname__ = first.__qualname__
    api_key = "one"
    run(stage(first, name="load"), JsonlWriter("out"))
    api_key = "two"
    run(stage(edited, name="load"), JsonlWriter("out"))
    assert ids() == [2]


def test_a_project_that_was_moved_has_the_same_sources(run, put, ids):
    run(JsonlReader(put("here/in/a.jsonl", docs(1))), JsonlWriter("here/out"))
    os.rename("here", "there")
    run(JsonlReader(put("there/in/a.jsonl", docs(2))), JsonlWriter("there/out"))
    assert ids("there/out") == [2]


@pytest.mark.parametrize("middle", [[], [ExactDedup(text_field="key")]], ids=["plain", "barrier"])
def test_a_daily_job_appends_each_row_once_while_its_inputs_are_archived(run, put, ids, middle):
    def daily(mode="append"):
        run(JsonlReader("inbox"), *middle, JsonlWriter("out", mode=mode), checkpoint_dir="ck")

    for day, archived in enumerate([[], [], [0], [1, 2], []]):
        put(f"inbox/{day}.jsonl", [{"id": day, "key": f"day {day}"}])
        for old in archived:
            os.remove(f"inbox/{old}.jsonl")
        if day == 2:
            with pytest.raises(SpecError, match=r"made from .*0\.jsonl, which this run does not read"):
                daily("update")
        daily("update" if day < 2 else "append")
        assert ids() == list(range(day + 1))
    put("inbox/4.jsonl", [{"id": 40, "key": "another day"}])
    with pytest.raises(SpecError, match=r"4\.jsonl were appended .* has changed since"):
        daily()
    assert ids() == list(range(5))


def test_appended_files_that_mix_archived_and_present_inputs_are_neither_lost_nor_repeated(run, put, ids):
    stages = JsonlReader("inbox"), Shuffle(), JsonlWriter("out", mode="append")
    put("inbox/a.jsonl", docs(*range(10)))
    put("inbox/b.jsonl", docs(*range(10, 20)))
    run(*stages, checkpoint_dir="ck")
    os.remove("inbox/a.jsonl")
    with pytest.raises(StageError, match="so nothing was appended"):
        run(*stages, checkpoint_dir="ck")
    assert ids() == list(range(20))


def test_appended_output_of_a_source_stage_stays(run, put, ids):
    @stage
    def inbox(_):
        yield from (DocumentBatch(docs(day), name=str(day)) for day in days)

    days = untracked([])
    for days[:] in ([1], [1, 2], [3]):
        run(inbox, JsonlWriter("out", mode="append"), checkpoint_dir="ck")
    assert ids() == [1, 2, 3]


def test_dropped_rows_are_private_and_may_become_none(run, put, ids):
    reader = JsonlReader(put("a.jsonl", [*docs(1), {"id": 2, "text": "jo@example.org"}]))
    run(reader, WordCountFilter(min_words=2, write_dropped="dropped"), JsonlWriter("out"))
    assert [os.stat(path).st_mode & 0o077 for path in ("dropped", "dropped/a.jsonl")] == [0, 0]
    run(reader, WordCountFilter(min_words=1, write_dropped="dropped"), JsonlWriter("out"))
    assert (ids(), ids("dropped")) == ([1, 2], [])


def test_every_engine_writes_the_same_files(run, put, names, written, engine):
    content = put("in/a.jsonl", docs(*range(300))).read_bytes()
    put("in/b.jsonl.gz", gzip.compress(content))
    for backend, folder in ((engine, "out"), ("local", "reference")):
        run(JsonlReader("in", batch_bytes=1000), halves, JsonlWriter(folder), backend=backend)
    assert names() == names("reference")
    assert written() == docs(*range(300)) * 2
