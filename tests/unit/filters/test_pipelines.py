"""Filters between a reader and a writer: counts, empty batches, and dropped rows written aside."""

import json
import os

import pytest

import curator_exec_stages as stages
from curator_exec import CuratorError, Pipeline, SpecError, StageError
from curator_exec_stages import FunctionFilter, FunctionScorer, JsonlReader, JsonlWriter, WordCountFilter


def rows_in(folder):
    lines = [line for path in folder.glob("*.jsonl") for line in path.read_bytes().splitlines()]
    return sorted(map(json.loads, lines), key=lambda row: row["id"])


def ids_in(folder):
    return [row["id"] for row in rows_in(folder)]


def row(n):
    return {"id": n, "text": "word " * n}


@pytest.fixture
def run(tmp_path):
    """Runs stages over ten rows, in which row n has n words, from three files."""
    (tmp_path / "in").mkdir()
    for name, ids in {"a": range(3), "b": range(3, 6), "c": range(6, 10)}.items():
        (tmp_path / "in" / f"{name}.jsonl").write_text("".join(json.dumps(row(n)) + "\n" for n in ids))

    def run(*steps, backend="local", **options):
        reader = JsonlReader(tmp_path / "in", files_per_task=1)
        pipeline = Pipeline("test", stages=[reader, *steps, JsonlWriter(tmp_path / "out")])
        return pipeline.run(backend=backend, **options)

    return run


def test_filter_everything_out_then_score_filter_and_write(run, tmp_path):
    result = run(WordCountFilter(min_words=99), FunctionScorer(len), stages.GopherQualityFilter())
    assert result.stages["WordCountFilter"].drops == {"too_few_words": 10}
    assert result.stages["len"].tasks_in == 3
    assert (result.outputs, rows_in(tmp_path / "out")) == ([], [])


def test_a_wholly_filtered_input_leaves_no_file_and_the_folder_reads_back(run, tmp_path):
    run(WordCountFilter(min_words=3))
    assert len(list((tmp_path / "out").glob("*.jsonl"))) == 2
    back = Pipeline("back", stages=[JsonlReader(tmp_path / "out")]).run(backend="local")
    assert [r for batch in back.outputs for r in batch.to_pylist()] == [row(n) for n in range(3, 10)]


def test_a_retry_counts_and_writes_each_dropped_row_once(run, tmp_path):
    class FailsAfterWriting(WordCountFilter):
        def process(self, task):
            kept, flag = super().process(task), tmp_path / f"tried-{task.column('id')}"
            if not flag.exists():
                flag.touch()
                raise OSError("once")
            return kept

    first = FailsAfterWriting(min_words=3, write_dropped=tmp_path / "short")
    second = WordCountFilter(max_words=7, write_dropped=tmp_path / "long")
    result = run(first.with_(name="first", retries=1, retry_backoff_s=0), second.with_(name="second"))
    counts = [(s.rows_in, s.rows_out, s.drops) for s in (result.stages["first"], result.stages["second"])]
    assert counts == [(10, 7, {"too_few_words": 3}), (7, 5, {"too_many_words": 2})]
    explained = {"drop_stage": "first", "drop_reason": "too_few_words"}
    assert rows_in(tmp_path / "short") == [
        {**row(n), **explained, "drop_value": n, "drop_source": f"{tmp_path}/in/a.jsonl, line {n + 1}"}
        for n in range(3)
    ]
    assert (ids_in(tmp_path / "long"), ids_in(tmp_path / "out")) == ([8, 9], [3, 4, 5, 6, 7])


def test_a_rerun_leaves_no_old_dropped_rows(run, tmp_path):
    for least in (8, 2, 0):
        run(WordCountFilter(min_words=least, write_dropped=tmp_path / "aside"))
        assert ids_in(tmp_path / "aside") == list(range(least))


def fail_on_request(text):
    if os.environ.get("ARMED") and len(text.split()) == 9:
        raise OSError("stop")
    return len(text.split()) % 2


def test_a_resumed_run_keeps_the_rows_that_were_dropped_before_it(run, tmp_path, monkeypatch):
    step = FunctionFilter(fail_on_request, write_dropped=tmp_path / "aside")
    monkeypatch.setenv("ARMED", "1")
    with pytest.raises(StageError):
        run(step, checkpoint_dir=tmp_path / "checkpoint")
    monkeypatch.delenv("ARMED")
    result = run(step, checkpoint_dir=tmp_path / "checkpoint")
    assert result.sources_skipped in (1, 2)
    assert (ids_in(tmp_path / "aside"), ids_in(tmp_path / "out")) == ([0, 2, 4, 6, 8], [1, 3, 5, 7, 9])


def test_dropped_rows_need_a_folder_of_their_own(run, tmp_path):
    with pytest.raises(SpecError, match="give each its own"):
        run(WordCountFilter(min_words=3, write_dropped=tmp_path / "out"))


def test_dropped_rows_can_go_to_any_writer_and_keep_their_text(run, tmp_path):
    import pyarrow.parquet as pq

    run(stages.C4Filter(write_dropped=stages.ParquetWriter(tmp_path / "aside")))
    written = (
        pq.read_table(tmp_path / "aside").sort_by("id").select(["id", "text", "drop_reason"]).to_pylist()
    )
    assert written == [{**row(n), "drop_reason": "too_few_sentences"} for n in range(10)]


def test_filters_on_both_sides_of_dedup_write_aside(run, tmp_path):
    before = WordCountFilter(min_words=2, write_dropped=tmp_path / "short")
    after = WordCountFilter(max_words=7, write_dropped=tmp_path / "long")
    run(before, stages.ExactDedup(), after)
    assert [ids_in(tmp_path / name) for name in ("short", "out", "long")] == [[0, 1], [*range(2, 8)], [8, 9]]


@pytest.mark.parametrize(("least", "function"), [(3, str.strip), (2, str.split)])
def test_a_changed_limit_or_function_is_not_resumed(run, tmp_path, least, function):
    run(WordCountFilter(2), FunctionFilter(str.strip).with_(name="f"), checkpoint_dir=tmp_path / "c")
    with pytest.raises(CuratorError, match="checkpoint"):
        run(WordCountFilter(least), FunctionFilter(function).with_(name="f"), checkpoint_dir=tmp_path / "c")


def test_engines_keep_count_and_write_aside_the_same_rows(run, tmp_path, engine):
    step = WordCountFilter(min_words=2, max_words=7, write_dropped=tmp_path / "aside")
    result = run(step, FunctionScorer(lambda text: len(text), "length"), backend=engine)
    assert result.stages["WordCountFilter"].drops == {"too_few_words": 2, "too_many_words": 2}
    assert rows_in(tmp_path / "out") == [{**row(n), "length": 5 * n} for n in range(2, 8)]
    assert ids_in(tmp_path / "aside") == [0, 1, 8, 9]
