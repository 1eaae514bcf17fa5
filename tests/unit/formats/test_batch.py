import json
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curator_exec.toolkit import describe, digest
from curator_exec_stages import DocumentBatch, JsonlReader, JsonlWriter, ParquetReader

ROWS = [{"id": n, "text": text} for n, text in enumerate(["a", None, "c"])]


@pytest.fixture(params=["dicts", "table", "jsonl", "parquet"])
def batch(request, put, batches):
    if request.param == "jsonl":
        return batches(JsonlReader(put("a.jsonl", ROWS)))[0]
    if request.param == "parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), "a.parquet")
        return batches(ParquetReader("a.parquet"))[0]
    return DocumentBatch(pa.Table.from_pylist(ROWS) if request.param == "table" else ROWS, name="a")


def test_every_form_has_the_same_rows(batch):
    assert (len(batch), batch.num_rows, batch.name) == (3, 3, "a")
    assert list(batch) == batch.to_arrow().to_pylist() == ROWS
    assert batch.column("text") == ["a", None, "c"]
    assert batch.column("absent") == [None] * 3
    assert batch == DocumentBatch(ROWS) == pickle.loads(pickle.dumps(batch))


def test_changes_give_a_new_batch(batch):
    changed = batch.with_column("n", np.arange(3) * 2).with_column("text", ["A", "B", None]).take([2, 0])
    expected = [{"id": 2, "text": None, "n": 4}, {"id": 0, "text": "A", "n": 0}]
    assert changed.to_pylist() == changed.to_arrow().to_pylist() == expected
    assert changed.column("text") == [None, "A"]
    assert pickle.loads(pickle.dumps(changed)).to_pylist() == expected
    assert changed.locate(0).endswith(" 3")
    batch.column("text").clear()
    batch.to_pylist()[0]["text"] = "changed"
    assert batch.to_pylist() == ROWS


def test_an_empty_batch_supports_everything(batch):
    empty = batch.filter([False] * 3).with_column("score", []).filter([]).take([])
    assert (empty.to_pylist(), empty.column("text"), empty.to_arrow().num_rows) == ([], [], 0)
    assert JsonlWriter("out").process(empty) is None


def test_changing_one_text_leaves_the_other_rows_bytes(put, batches):
    lines = [b'{"text": "caf\\u00e9"}', b'{"id": 1}', b'{"n": 1.10, "text": "old", "z": 1E2}']
    (batch,) = batches(JsonlReader(put("a.jsonl", b"\n".join(lines))))
    with open(JsonlWriter("out").process(batch.with_column("text", ["café", None, "new"])), "rb") as file:
        assert file.read().splitlines() == [*lines[:2], b'{"n":1.10,"text":"new","z":1E2}']


def test_a_new_field_may_be_null_everywhere(batch):
    assert [row["lang"] for row in batch.with_column("lang", [None] * 3)] == [None] * 3


def test_numpy_values_and_nan_are_written():
    rows = [{"v": np.array([1, 2]), "s": np.float32(0.5), "b": np.True_, "inf": float("inf"), "none": None}]
    with open(JsonlWriter("out").process(DocumentBatch(rows))) as file:
        assert json.load(file) == {"v": [1, 2], "s": 0.5, "b": True, "inf": None, "none": None}


def test_times_from_numpy_and_pandas_are_written_as_text(written):
    text = "2020-01-02T03:04:05.123456789"
    JsonlWriter("out").process(
        DocumentBatch([{"a": np.datetime64(text), "b": pd.Timestamp(text), "c": pd.NaT}])
    )
    assert written() == [{"a": text, "b": text, "c": None}]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda b: DocumentBatch({"text": "a"}), "list of rows"),
        (lambda b: DocumentBatch(["a"]), "row 1 is a str"),
        (lambda b: b.filter([True]), "1 values, but the batch has 3 rows"),
        (lambda b: b.with_column("x", "abc"), "one value per row"),
        (lambda b: b.take([3]), "outside this batch"),
        (lambda b: b.take([True]), "use filter"),
        (lambda b: b.with_column("x", [1.5, True, 2]).to_arrow(), "row 2: field 'x'.*boolean.*number"),
        (lambda b: JsonlWriter("out").process(b.with_column("x", [1, object(), 3])), "row 2.*no JSON form"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        misuse(DocumentBatch(ROWS))


def test_a_checkpoint_knows_a_batch_as_release_0_2_did(put, batches):
    batch = DocumentBatch([{"a": 1}], name="x")
    assert digest(describe(batch)) == "9ad3577510f978db0a6edc4007004d02"
    assert batch.column("a") == [1]
    assert digest(describe(batch)) == "9ad3577510f978db0a6edc4007004d02"
    assert digest(describe(batch.with_column("c", [2]))) == "c108f99007be6d891260684b807852f6"
    (read,) = batches(JsonlReader(put("a.jsonl", b'{"a": 1}\n')))
    assert describe(read) == (
        f"DocumentBatch{{'_changes': {{}}, '_origins': [Origin{{'offset': 0, 'path': {read.source_files[0]!a}, "
        "'unit': 'line'}], '_places': [1], '_store': JsonRows{'rows': [bytes(6903fb303cd60ccb0a2b9c2592fa773b)]}, "
        "'name': 'a'}"
    )
