import json
import pickle
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from curator_exec import Pipeline
from curator_exec_stages import DocumentBatch, JsonlReader, JsonlWriter, MapRows, Shuffle
from curator_exec_stages._documents.arrays import list_array, list_items
from curator_exec_stages._documents.arrow import table_of
from curator_exec_stages._documents.json_table import json_table

VECTORS = pa.array([[0.5, 1], None, [], [2]], pa.list_(pa.float32()))


def run(*stages, inputs=None):
    return DocumentBatch.concat(Pipeline("arrays", list(stages)).run(inputs, backend="local").outputs)


@pytest.fixture(params=["dicts", "arrow", "json", "mixed"])
def batch(request, tmp_path):
    rows = [{"id": n} for n in range(4)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    forms = {"dicts": DocumentBatch(rows), "arrow": DocumentBatch(pa.Table.from_pylist(rows))}
    forms["json"] = run(JsonlReader(tmp_path / "a.jsonl"))
    forms = {name: form.with_column("v", VECTORS) for name, form in forms.items()}
    forms["mixed"] = DocumentBatch.concat([forms["json"].take([0, 1]), forms["arrow"].take([2, 3])])
    return forms[request.param]


def test_an_arrow_column_keeps_its_type_through_every_operation(batch):
    for changed in (
        pickle.loads(pickle.dumps(batch)),
        DocumentBatch.concat([batch.take([3, 2]), batch.filter([1, 1, 0, 0])]),
        batch.with_column("a.b", range(4)).select(["v", "id", "a"]).drop("a"),
        run(MapRows(lambda row: {**row, "n": 1}), Shuffle(), inputs=[batch]),
    ):
        expected = VECTORS.take(changed.column("id"))
        assert changed.array("v") == changed.to_arrow()["v"].combine_chunks() == expected
        assert changed.column("v") == [row["v"] for row in changed] == expected.to_pylist()


def test_an_arrow_column_can_be_changed_and_written_as_json(batch, tmp_path):
    assert run(MapRows(lambda row: {**row, "v": [0.1]}), inputs=[batch]).column("v") == [[0.1]] * 4
    assert batch.drop("v[0]").column("v") == [[1], None, [], []]
    (path,) = Pipeline("json", [JsonlWriter(tmp_path / "out")]).run([batch], backend="local").outputs
    assert run(JsonlReader(path)) == batch
    with pytest.raises(ValueError, match="has 1 values, but the batch has 4 rows"):
        batch.with_column("v", VECTORS[:1])


def test_any_field_can_be_had_as_an_array(batch):
    assert batch.array("id").to_pylist() == [0, 1, 2, 3]
    assert batch.array("v[0]").to_pylist() == [0.5, None, None, 2]
    assert batch.array("absent").to_pylist() == [None] * 4
    assert len(batch.take([]).array("id")) == 0


def test_lists_go_to_numpy_and_back():
    items, lengths = list_items(VECTORS[1:], "v", str)
    assert (items.tolist(), items.dtype, lengths.tolist()) == ([2], np.float32, [0, 0, 1])
    assert list_array(items, lengths, [False, True, True]) == VECTORS[1:]
    assert list_items(pa.array([[1, 2], None], pa.list_(pa.int8(), 2)), "v", str)[1].tolist() == [2, 0]
    for bad in ([None, 3], [[1], [None]], [[1], [0.5]], [[], ["1"]], [None, "ab"]):
        with pytest.raises(ValueError, match=r"^1: the field 'v' must hold a list of whole numbers"):
            list_items(pa.array(bad), "v", str, whole=True)


SCALARS = [
    ["true", "false"],
    ["0", "-7", str(2**63 - 1)],
    ["1", "2.5", "1e3", "0.1234567890123456789", "5e-324", "NaN"],
    ['"2013-01-01"', '"2013-01-01 10:00:00"', '"12"', '""', r'"\u00e9\ud83d\ude00\u0000\n"'],
    [str(2**64 - 1), str(2**53 + 1), "0.5", "1", "1e999", "-Infinity", r'"\udc00"', r'"\ud800"'],
]


def json_maker(rng, depth=0):
    """A function that gives JSON texts of one shape, with now and then a null, a gap or another shape."""
    form = (
        rng.choice(["scalar", "scalar", "list", "object"] if depth < 3 else ["scalar"]) if depth else "object"
    )
    if form == "scalar":
        (texts,) = rng.choices(SCALARS, [5, 5, 5, 5, 1])
    else:
        members = {
            key: json_maker(rng, depth + 1) for key in rng.sample(["a", "b", "é", ""], rng.randint(1, 3))
        }
    nulls, gaps = rng.choice([0, 0.3, 0.98]), rng.choice([0, 0.3, 0.98])

    def make():
        if depth and rng.random() < nulls:
            return rng.choice(rng.choice(SCALARS)) if rng.random() < 0.001 else "null"
        if form == "scalar":
            return rng.choice(texts)
        if form == "list":
            return f"[{','.join(next(iter(members.values()))() for _ in range(3) if rng.random() >= gaps)}]"
        return (
            "{" + ", ".join(f'"{key}": {one()}' for key, one in members.items() if rng.random() >= gaps) + "}"
        )

    return make


def test_arrows_parser_gives_the_table_that_python_values_give(monkeypatch):
    monkeypatch.setattr("curator_exec_stages._documents.json_table._STRETCH_BYTES", 500)
    parsed = 0
    for seed in range(200):
        make = json_maker(random.Random(seed))
        lines = [make().encode() for _ in range(100)]
        if (table := json_table(b"\n".join(lines))) is not None:
            expected = table_of(list(map(json.loads, lines)), str)
            assert (table.schema, repr(table.to_pylist())) == (expected.schema, repr(expected.to_pylist())), (
                seed
            )
            parsed += 1
    assert parsed > 100


def test_jsonl_becomes_parquet_without_pandas(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": null}\n{"a": [1.5], "b": "x"}\n')
    program = (
        "import sys, curator_exec as c, curator_exec_stages as s;"
        "c.Pipeline('p', [s.JsonlReader('a.jsonl'), s.ParquetWriter('out')]).run(backend='local');"
        "sys.exit('pandas' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
