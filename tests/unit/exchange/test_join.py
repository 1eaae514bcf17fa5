import datetime
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curator_exec import Pipeline, StageError
from curator_exec_stages import DocumentBatch, Join, JsonlReader, JsonlWriter
from curator_exec_stages._sampling import joining


def run(*stages, inputs=None, **options):
    return Pipeline("test", stages).run(inputs, backend="local", **options)


def joined(rows, stage):
    return DocumentBatch.concat(run(stage, inputs=[DocumentBatch(rows)]).outputs).to_pylist()


@pytest.mark.parametrize("seed", range(12))
def test_a_join_equals_two_loops(through, jsonl, monkeypatch, seed):
    rng, how = random.Random(seed), ["left", "inner", "anti"][seed % 3]
    monkeypatch.setattr(joining, "_LARGEST_BATCH", rng.choice([2000, 10**7]))

    def keys(size, hot):
        return ["hot" if rng.random() < hot else rng.choice([None, *range(40)]) for _ in range(size)]

    our_hot, other_hot = rng.choice([(0.5, 0.03), (0.02, 0.5), (0, 0)])
    rows = [{"id": n, "k": key} for n, key in enumerate(keys(90, our_hot))]
    others = [{"k": key, "label": n} for n, key in enumerate(keys(60, other_hot))]
    expected, unmatched = [], 0
    for row in rows:
        matches = [row | other for other in others if other["k"] == row["k"] is not None]
        alone = {"left": [row | {"label": None}], "inner": [], "anti": [row]}[how]
        expected += alone if not matches else [] if how == "anti" else matches
        unmatched += not matches
    found = through(Join(JsonlReader(jsonl("b.jsonl", *others), batch_bytes=200), "k", how), rows, rng)
    assert found.rows == expected
    counts = {**found.drops, **found.metrics}
    reason = {"left": "rows_without_match", "inner": "no_match", "anti": "has_match"}[how]
    assert counts == {reason: len(rows) - unmatched if how == "anti" else unmatched}


def test_a_row_with_many_matches_comes_out_in_several_named_batches(jsonl, monkeypatch):
    monkeypatch.setattr(joining, "_LARGEST_BATCH", 2000)
    other = jsonl("b.jsonl", *({"k": 1, "n": n} for n in range(40)))
    outputs = run(JsonlReader(jsonl("a.jsonl", {"k": 0}, {"k": 1}, {"k": 2})), Join(other, "k")).outputs
    assert [batch.name for batch in outputs] == [f"a.batch-0000{n}" for n in range(6)]
    assert DocumentBatch.concat(outputs).column("n") == [None, *range(40), None]


def test_keys_may_be_paths_several_fields_or_named_otherwise(jsonl):
    rows = [{"m": {"url": "a", "x": 1}, "n": 1}, {"m": {"url": "a"}, "n": None}]
    other = jsonl("b.jsonl", {"m": {"url": "a"}, "n": 1.0, "v": 1}, {"m": {"url": "a"}, "n": None, "v": 2})
    assert joined(rows, Join(other, ["m.url", "n"])) == [rows[0] | {"v": 1}, rows[1] | {"v": None}]
    other = jsonl("c.csv", "link,v", "a,yes")
    assert joined(rows, Join(other, "m.url", other_on="link")) == [row | {"v": "yes"} for row in rows]


def test_a_field_that_both_sides_have_needs_a_prefix(jsonl):
    reader = JsonlReader(jsonl("a.jsonl", {"k": 1}, {"k": 2, "text": "ours"}))
    other = jsonl("b.jsonl", {"k": 2, "text": "theirs", "label": 1})
    with pytest.raises(StageError, match=r"a\.jsonl, line 2: the row has the field 'text'.*prefix="):
        run(reader, Join(other, "k"))
    assert run(reader, Join(other, "k", "inner", prefix="b_")).outputs[0].to_pylist() == [
        {"k": 2, "text": "ours", "b_text": "theirs", "b_label": 1}
    ]
    assert run(reader, Join(other, "k", "anti")).outputs[0].to_pylist() == [{"k": 1}]


def test_both_sides_keep_their_digits_and_their_types(jsonl, tmp_path):
    reader = JsonlReader(jsonl("a.jsonl", '{"k":1,"x":1.10}', '{"k":2,"x":1e2}'))
    run(reader, Join(jsonl("b.jsonl", '{"k":1,"y":[2.50]}'), "k"), JsonlWriter(tmp_path / "out"))
    assert (tmp_path / "out/a.jsonl").read_text() == '{"k":1,"x":1.10,"y":[2.50]}\n{"k":2,"x":1e2,"y":null}\n'
    other = pa.table({"k": pa.array([2], pa.int8()), "day": [datetime.date(2020, 1, 1)], "blob": [b"\xff"]})
    pq.write_table(other.append_column("n", pa.array([7], pa.int16())), tmp_path / "b.parquet")
    table = run(reader, Join(tmp_path / "b.parquet", "k")).outputs[0].to_arrow()
    assert table.schema.types[2:] == [pa.date32(), pa.binary(), pa.int16()]
    assert table["blob"].to_pylist() == [None, b"\xff"]


def test_keys_that_could_never_match_are_an_error(jsonl):
    with pytest.raises(
        StageError, match=r"a\.jsonl, line 1: .*'k' holds numbers.* holds text \(.*b\.csv, line 2\)"
    ):
        run(JsonlReader(jsonl("a.jsonl", {"k": 1})), Join(jsonl("b.csv", "k,v", "one,2"), "k"))


@pytest.mark.parametrize("bad", ["a", "b"])
def test_a_row_without_the_key_is_named(jsonl, bad):
    ours, other = (jsonl(f"{name}.jsonl", {"k": 1}, {"K" if name == bad else "k": 2}) for name in "ab")
    with pytest.raises(StageError, match=rf"{bad}\.jsonl, line 2: the row lacks the field 'k'"):
        run(JsonlReader(ours), Join(other, "k"))


def test_a_resumed_run_does_not_go_on_with_an_older_table(jsonl, tmp_path):
    def labels(label, **options):
        stage = Join(jsonl("b.jsonl", {"k": 1, "label": label}), "k")
        result = run(stage, inputs=[DocumentBatch([{"k": 1}])], checkpoint_dir=tmp_path / "state", **options)
        return result.outputs[0].column("label")

    assert labels("old") == ["old"]
    assert labels("newer", on_change="redo") == ["newer"]
