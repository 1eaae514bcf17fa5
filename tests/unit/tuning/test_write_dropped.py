"""The run option write_dropped: kept and dropped rows together are the input."""

import json
import os
import random
import stat
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import curator_exec_stages as stages
from curator_exec import (
    Barrier,
    Branch,
    Pipeline,
    ProcessingStage,
    SpecError,
    StageError,
    count_dropped,
    stage,
)
from curator_exec_stages import DocumentBatch

FIELDS = ("drop_stage", "drop_reason", "drop_value", "drop_source")


def ends_in(row, *digits):
    return row["id"][-1] in digits


@stage
def masked(batch):
    return batch.filter([not ends_in(row, "2") for row in batch.to_pylist()])


@stage
def rebuilt(batch):
    return DocumentBatch([row for row in batch.to_pylist() if not ends_in(row, "3")], name=batch.name)


@stage
def halves(batch):
    yield batch.filter([ends_in(row, "0", "1", "2", "3", "4") for row in batch.to_pylist()])
    yield batch.filter([ends_in(row, "5", "6", "7", "8") for row in batch.to_pylist()])


@stage
async def counted(batch):
    kept = batch.filter([not ends_in(row, "4") for row in batch.to_pylist()])
    count_dropped("four", len(batch) - len(kept))
    return kept


class Together(ProcessingStage):
    batch_size = 2

    def process_batch(self, tasks):
        joined = DocumentBatch.concat(tasks)
        reasons = ["five" if ends_in(row, "5") else None for row in joined.to_pylist()]
        kept = joined.drop_rows(reasons).column("id")
        return [task.filter([each in kept for each in task.column("id")]) for task in tasks]


class Gathered(Barrier):
    def regroup(self, tasks):
        return [task.filter([not ends_in(row, "7") for row in task.to_pylist()]) for task in tasks]


def unless_six(row):
    return None if ends_in(row, "6") else row


def fails_on_eight(row):
    return 1 / 0 if ends_in(row, "8") else row


STEPS = [
    *(masked, rebuilt, halves, counted, Together(), Gathered()),
    *(stages.MapRows(unless_six), stages.MapRows(fails_on_eight).with_(on_error="skip")),
    *(stages.WordCountFilter(min_words=2), stages.ExactDedup(), stages.LimitPerKey("site", 12)),
]


def run(*steps, inputs=None, **options):
    ends = [] if inputs else [stages.JsonlReader("raw"), stages.JsonlWriter("kept")]
    return Pipeline("p", [*ends[:1], *steps, *ends[1:]]).run(inputs, write_dropped="dropped", **options)


def as_they_came(rows):
    return sorted(json.dumps({k: v for k, v in row.items() if k not in FIELDS}) for row in rows)


def test_each_row_says_who_dropped_it_why_and_where_it_was(corpus, rows_in):
    corpus(files=1, rows=7)
    run(stages.WordCountFilter(min_words=2), stages.LimitPerKey("site", 2))
    short, _, excess = (
        rows_in("dropped") if rows_in("dropped")[0]["id"] == "0.1" else rows_in("dropped")[::-1]
    )
    where = os.path.abspath("raw/000.jsonl")
    assert [short[field] for field in FIELDS] == ["WordCountFilter", "too_few_words", 0, f"{where}, line 1"]
    assert [excess[f] for f in ("id", "drop_stage", "drop_source")] == [
        "0.7",
        "LimitPerKey",
        f"{where}, line 7",
    ]
    assert all(stat.S_IMODE(file.stat().st_mode) == 0o600 for file in Path("dropped").glob("*.jsonl"))


@pytest.mark.parametrize("seed", range(6))
def test_kept_and_dropped_rows_are_the_input(corpus, rows_in, seed):
    rng, rows = random.Random(seed), corpus()
    run(*rng.sample(STEPS, 6), fuse=seed % 2 == 0)
    assert as_they_came(rows_in("kept") + rows_in("dropped")) == as_they_came(rows)


def test_every_kind_of_stage_on_processes(corpus, rows_in):
    rows = corpus()
    run(*STEPS, backend="multiprocess")
    assert as_they_came(rows_in("kept") + rows_in("dropped")) == as_they_came(rows)
    assert {(row["drop_stage"], row["drop_reason"]) for row in rows_in("dropped")} == {
        *((name, "no_reason_given") for name in ("masked", "rebuilt", "halves", "Gathered")),
        *(("counted", "four"), ("Together", "five"), ("unless_six", "no_output")),
        *(("fails_on_eight", "failed"), ("WordCountFilter", "too_few_words")),
    }


def test_on_an_engine(corpus, rows_in, engine):
    rows = corpus()
    run(masked, Together(), stages.WordCountFilter(min_words=2), backend=engine)
    assert as_they_came(rows_in("kept") + rows_in("dropped")) == as_they_came(rows)


@pytest.mark.parametrize(
    "before", [[], [Together()], [stages.Shuffle(), Gathered()]], ids=["plain", "batched", "barrier"]
)
def test_a_resumed_run_keeps_each_row_once(corpus, rows_in, before, monkeypatch):
    @stage
    def fragile(batch):
        if os.environ.get("FAILS") in batch.column("id"):
            raise OSError("the power is cut")
        return batch

    rows, steps = corpus(files=5), [stages.WordCountFilter(min_words=2), *before, masked, fragile]
    monkeypatch.setenv("FAILS", "3.4")
    with pytest.raises(StageError, match="power"):
        run(*steps, checkpoint_dir="state")
    monkeypatch.delenv("FAILS")
    for files in (5, 5, 6):
        rows += corpus(files)[len(rows) :] if files > 5 else []
        run(*steps, checkpoint_dir="state")
        assert as_they_came(rows_in("kept") + rows_in("dropped")) == as_they_came(rows)


def test_work_that_kept_no_dropped_rows_is_not_reused(corpus, rows_in):
    rows = corpus()
    Pipeline("p", [stages.JsonlReader("raw"), masked, stages.JsonlWriter("kept")]).run(checkpoint_dir="state")
    with pytest.raises(SpecError, match=r"write_dropped.*redo"):
        run(masked, checkpoint_dir="state")
    run(masked, checkpoint_dir="state", on_change="redo")
    assert as_they_came(rows_in("kept") + rows_in("dropped")) == as_they_came(rows)


def test_a_call_that_is_tried_again_drops_its_rows_once(corpus, rows_in):
    @stage(retries=1, retry_backoff_s=0)
    def unlucky(batch):
        kept = batch.drop_rows(["first", *[None] * (len(batch) - 1)], range(len(batch)))
        if not os.path.exists("tried"):
            Path("tried").touch()
            raise OSError("try again")
        return kept

    corpus(files=1)
    assert run(unlucky).stages["unlucky"].drops == {"first": 1}
    assert [(row["id"], row["drop_value"]) for row in rows_in("dropped")] == [("0.1", 0)]


def test_the_rows_of_a_skipped_task_and_a_bad_line_are_there_too(corpus, rows_in):
    corpus(files=2, rows=3)
    Path("raw/bad.jsonl").write_text("not JSON\n")
    picky = stage(lambda batch: batch if batch.name == "000" else 1 / 0, name="picky", on_error="skip")
    Pipeline("p", [stages.JsonlReader("raw", on_bad_lines="skip"), picky]).run(write_dropped="dropped")
    assert Counter(row["drop_reason"] for row in rows_in("dropped")) == {"failed": 3, "bad_line": 1}
    assert "ZeroDivisionError" in rows_in("dropped")[0]["drop_value"]
    assert rows_in("dropped")[-1]["drop_source"].endswith("bad.jsonl, line 1")


def test_of_the_parts_of_one_row_the_right_one_is_dropped(rows_in):
    split = stages.MapRows(lambda row: ({"text": word} for word in row["text"].split()))
    sift = stage(lambda batch: batch.filter([text != "b" for text in batch.column("text")]))
    run(split, sift, inputs=[DocumentBatch([{"text": "a b c"}])])
    assert [row["text"] for row in rows_in("dropped")] == ["b"]


def test_rows_that_cannot_be_traced_are_counted_and_named(rows_in):
    merged = stage(lambda batch: DocumentBatch([{"text": "".join(batch.column("text"))}]), name="merged")
    result = run(merged, inputs=[DocumentBatch({"text": text} for text in "abc")])
    assert not rows_in("dropped")
    assert any("'merged' gave 2 fewer rows" in note and "drop_rows" in note for note in result.notes)


def test_plain_tasks_are_rows_but_a_last_stage_need_not_return_any(rows_in):
    odd = stage(lambda task: task if task["n"] % 2 else None, name="odd")
    run(odd, stage(lambda task: None, name="sink"), inputs=[{"n": n} for n in range(3)], collect=False)
    assert [(row["n"], row["drop_stage"]) for row in rows_in("dropped")] == [(0, "odd"), (2, "odd")]


def test_a_field_that_the_row_came_with_is_not_lost(rows_in):
    run(stages.WordCountFilter(2), inputs=[DocumentBatch([{"text": "a", "drop_reason": "spam"}])])
    (row,) = rows_in("dropped")
    assert (row["earlier_drop_reason"], row["drop_reason"]) == ("spam", "too_few_words")


def test_each_branch_drops_its_own_copy(corpus, rows_in):
    corpus(files=1, rows=3)
    run(Branch({"a": [masked], "b": [masked]}))
    assert sorted(row["drop_stage"] for row in rows_in("dropped")) == ["a.masked", "b.masked"]


def test_a_rerun_replaces_them_and_a_reader_passes_over_them(corpus, rows_in):
    corpus(files=1, rows=7)
    for least, dropped in ((3, 3), (0, 0), (1, 1)):
        steps = [stages.JsonlReader("raw"), stages.WordCountFilter(least), stages.JsonlWriter("out/kept")]
        Pipeline("p", steps).run(write_dropped="out/dropped")
        assert len(rows_in("out/dropped")) == dropped
    assert len(Pipeline("read", [stages.JsonlReader("out")]).run().to_pandas()) == 6


def test_a_writer_may_take_them_and_the_output_folder_may_not(corpus):
    corpus(files=1, rows=3)
    pipeline = Pipeline(
        "p", [stages.JsonlReader("raw"), stages.WordCountFilter(2), stages.JsonlWriter("kept")]
    )
    pipeline.run(write_dropped=stages.ParquetWriter("dropped"))
    assert pq.read_table("dropped").column("drop_value").to_pylist() == ["0", "1"]
    with pytest.raises(SpecError, match="write_dropped"):
        pipeline.run(write_dropped="kept")
    with pytest.raises(SpecError, match="a writer such as JsonlWriter"):
        pipeline.run(write_dropped=masked)


def test_lines_are_right_in_the_middle_of_a_large_file(corpus, rows_in):
    corpus(files=1, rows=400)
    Pipeline("p", [stages.JsonlReader("raw", batch_bytes=2048), masked]).run(write_dropped="dropped")
    assert len(rows_in("dropped")) == 40
    assert all(row["drop_source"].endswith(f"line {row['id'][2:]}") for row in rows_in("dropped"))


def test_why_names_the_stage_the_reason_and_the_line(corpus, command):
    corpus()
    Path("job.yaml").write_text(
        "stages: [{type: JsonlReader, path: raw}, {type: WordCountFilter, min_words: 2}]"
    )
    assert command("run", "job.yaml", "--write-dropped", "dropped")[0] == 0
    status, text = command("why", "dropped", "id=1.9")
    assert (status, text.splitlines()[0]) == (0, "WordCountFilter dropped it for too_few_words: 1")
    assert "raw/001.jsonl, line 9" in text
    assert (
        "3 rows with site=s0 and text~=-8: WordCountFilter (too_few_words) 3."
        in command("why", "dropped", "site=s0", "text~=-8")[1]
    )
    assert "9 rows with drop_value=0" in command("why", "dropped", "drop_value=0")[1]
    for words, expected, said in (
        (("dropped", "id=1.3"), 1, "No stage dropped a row with id=1.3"),
        (("dropped", "ID=1.9"), 1, "Did you mean 'id'"),
        (("dropped", "1.9"), 2, "use FIELD=VALUE"),
        (("raw", "id=1.9"), 2, "holds no dropped rows"),
        (("absent", "id=1.9"), 2, "no such folder"),
    ):
        status, text = command("why", *words)
        assert (status, said in text) == (expected, True), text
