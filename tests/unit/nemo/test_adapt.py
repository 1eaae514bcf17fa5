"""Curator's stages in our pipelines."""

import datetime

import pyarrow as pa
import pytest

pytest.importorskip("nemo_curator", reason="NeMo Curator is not installed: scripts/setup installs it")

from nemo_curator import tasks as curator
from nemo_curator.stages.base import ProcessingStage
from nemo_curator.stages.text.filters import Score, ScoreFilter
from nemo_curator.stages.text.filters.heuristic import WordCountFilter
from nemo_curator.stages.text.io import reader, writer
from nemo_curator.stages.text.io.reader.jsonl import JsonlReaderStage
from nemo_curator.stages.text.modules import AddId, DocumentSplitter

from curator_exec import Pipeline, SpecError, StageError, stage
from curator_exec_backends.nemo_curator import adapt
from curator_exec_stages import DocumentBatch, ExactDedup, JsonlReader, JsonlWriter


def run(stages, inputs=None, backend="local", **options):
    return Pipeline("p", stages).run(inputs, backend=backend, progress=False, **options)


def ids_of(result):
    return [row["id"] for batch in result.outputs for row in batch]


@pytest.mark.parametrize("backend", ["local", pytest.param("multiprocess", marks=pytest.mark.slow)])
def test_between_our_reader_dedup_and_writer(backend, corpus, rows_in, tmp_path):
    (corpus / "copy.jsonl").write_bytes((corpus / "2.jsonl").read_bytes())
    long = adapt(ScoreFilter(WordCountFilter(min_words=10), score_field="words"))
    stages = [JsonlReader(corpus), long, ExactDedup(), adapt(AddId("id")), JsonlWriter(tmp_path / "out")]
    result = run(stages, backend=backend)
    rows = rows_in(tmp_path / "out")
    assert [(row["n"], row["words"]) for row in rows] == [(n, 2 * n + 3) for n in range(4, 12)]
    assert {tuple(row) for row in rows} == {("n", "text", "words", "id")}
    assert len({row["id"] for row in rows}) == 8
    assert sorted(path.name for path in (tmp_path / "out").glob("*.jsonl")) == ["1.jsonl", "2.jsonl"]
    assert (result.stages["word_count"].rows_in, result.stages["word_count"].rows_out) == (16, 12)


def test_a_composite_source_feeds_our_writer_and_resumes(corpus, rows_in, tmp_path):
    source = adapt(reader.JsonlReader(str(corpus))).with_({"jsonl_reader": {"retries": 1}})
    stages = [source, JsonlWriter(tmp_path / "out")]
    assert [run(stages, checkpoint_dir=tmp_path / "ck").sources_skipped for _ in range(2)] == [0, 3]
    assert rows_in(tmp_path / "out") == rows_in(corpus)


def test_curators_writer_names_its_files_alike_in_every_run(corpus, rows_in, tmp_path):
    stages = [JsonlReader(corpus), adapt(writer.JsonlWriter(str(tmp_path / "out")))]
    first, second = run(stages), run(stages, fuse=False)
    assert [task.data for task in first.outputs] == [task.data for task in second.outputs]
    assert rows_in(tmp_path / "out") == rows_in(corpus)
    assert first.stages["jsonl_writer"].rows_out == 12


@pytest.mark.parametrize("name", [None, "same"])
def test_equal_batches_get_different_ids_whatever_the_batch_size(name):
    @stage
    def twice(batch):
        yield from (batch, batch)

    batches = [DocumentBatch([{"text": "a"}, {"text": "b"}], name=name)] * 3
    ids = [ids_of(run([twice, adapt(AddId("id")).with_(batch_size=size)], batches)) for size in (1, 4)]
    assert len(set(ids[0])) == 12
    assert ids[0] == ids[1]


def test_ids_stay_unique_when_a_new_input_shifts_the_others(corpus, rows_in, tmp_path):
    stages = [JsonlReader(corpus), adapt(AddId("id")), JsonlWriter(tmp_path / "out")]
    run(stages, checkpoint_dir=tmp_path / "ck")
    (corpus / "+first.jsonl").write_text('{"n": 20, "text": "new"}\n')
    assert run(stages, checkpoint_dir=tmp_path / "ck").sources_skipped == 3
    assert len({row["id"] for row in rows_in(tmp_path / "out")}) == 13


def test_untouched_values_survive_pandas():
    table = pa.table(
        {
            "text": ["a", "b"],
            "big": [2**62 + 1, None],
            "hash": pa.array([2**64 - 1, None], pa.uint64()),
            "meta": [{"id": 2**62 + 1, "tags": ["x"]}, {"id": None, "tags": []}],
            "list": [[2**62 + 1, None], None],
            "flag": [True, None],
            "when": [datetime.datetime(2020, 1, 2, 3, 4, 5, 6), None],
            "map": pa.array([[("k", "v")], []], pa.map_(pa.string(), pa.string())),
            "nothing": [None, None],
        }
    )
    (batch,) = run([adapt(Score(len, "length"))], [DocumentBatch(table)]).outputs
    assert batch.to_arrow().to_pylist() == [{**row, "length": 1} for row in table.to_pylist()]


def test_a_stage_that_fans_out_gives_one_file_for_each_part(corpus, rows_in, tmp_path):
    class Rows(ProcessingStage):
        def process(self, task):
            table = task.to_pyarrow()
            return [curator.DocumentBatch("d", table.slice(n, 1), _metadata=task._metadata) for n in range(4)]

    run([JsonlReader(corpus), adapt(Rows()), JsonlWriter(tmp_path / "out")])
    assert len(list((tmp_path / "out").glob("*.jsonl"))) == 12
    assert rows_in(tmp_path / "out") == rows_in(corpus)


def test_empty_batches_paths_and_repeated_names(corpus):
    splitters = [adapt(DocumentSplitter(separator)) for separator in ("\n\n", " http")]
    assert run(splitters, [DocumentBatch([])]).outputs == []
    result = run([adapt(JsonlReaderStage()), *splitters], [corpus / "0.jsonl"])
    assert [stats.rows_out for stats in result.stages.values()] == [4, 8, 12]


def test_other_tasks_pass_as_they_are():
    class Clips(ProcessingStage):
        def process(self, task):
            return [curator.AudioTask(data={"n": n}) for n in range(2)]

    assert run([adapt(Clips()), stage(lambda task: task.data["n"] + 1)]).outputs == [1, 2]


def test_what_cannot_be_adapted_or_converted_is_named():
    with pytest.raises(SpecError, match="AddId is a class"):
        adapt(AddId)
    with pytest.raises(SpecError, match="ScoreFilter"):
        adapt(WordCountFilter())
    with pytest.raises(SpecError, match="stage 'add_id': is_raft_actor"):
        adapt(AddId("id").with_(ray_stage_spec={"is_raft_actor": True}))
    with pytest.raises(StageError, match=r"'add_id' failed .*not a dict"):
        run([adapt(AddId("id"))], [{"text": "a"}])
    with pytest.raises(StageError, match="column 'score' does not fit one Arrow type"):
        run([adapt(Score({"a": 1, "b": "x"}.get, "score"))], [DocumentBatch([{"text": "a"}, {"text": "b"}])])


def test_a_reader_in_a_slurm_array_is_divided_once(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "2")
    for task in "01":
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
        stages = [
            adapt(reader.JsonlReader(str(corpus), files_per_partition=1)),
            JsonlWriter(tmp_path / "out"),
        ]
        with pytest.raises(SpecError, match="--shard slurm"):
            run(stages)
        run(stages, shard="slurm")
    rows = [row["n"] for batch in run([JsonlReader(tmp_path / "out")]).outputs for row in batch]
    assert sorted(rows) == list(range(12))
