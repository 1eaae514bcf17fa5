"""Field paths, select, drop and concat mean the same in every form that a batch can have."""

import datetime
import json
import pickle

import pandas as pd
import pyarrow as pa
import pytest

from curator_exec_stages import DocumentBatch
from curator_exec_stages._documents.batch import find, from_store, with_values
from curator_exec_stages._documents.convert import json_lines
from curator_exec_stages._documents.origin import Origin
from curator_exec_stages._documents.stores import JsonRows, LooseJsonRows

ROWS = [
    {"id": 1, "meta": {"url": "a", "n": 1}, "chat": [{"role": "u", "say": "hi"}, {"role": "a", "say": "yo"}]},
    {"id": 2, "meta": {"url": None, "n": 2}, "chat": [{"role": "a", "say": None}, {"role": "u", "say": "é"}]},
    {"id": 3, "meta": {"url": "c", "n": 3}, "chat": []},
]


def from_lines(*lines):
    return from_store(JsonRows.of(lines), Origin("a.jsonl"), range(1, len(lines) + 1))


def as_json(rows):
    return from_lines(*(json.dumps(row).encode() for row in rows))


def as_arrow(rows):
    return DocumentBatch(pa.Table.from_pylist(rows))


def as_changes(rows):
    batch = as_json([{}] * len(rows))
    for field in rows[0]:
        batch = batch.with_column(field, [row[field] for row in rows])
    return batch


def as_mixed(rows):
    return DocumentBatch.concat([as_json(rows[:1]), as_arrow(rows[1:2]), as_changes(rows[2:])])


@pytest.fixture(params=[DocumentBatch, as_json, as_arrow, as_changes, as_mixed])
def batch(request):
    batch = request.param(json.loads(json.dumps(ROWS)))
    yield batch
    assert batch.to_pylist() == ROWS


def rows_of(batch):
    rows = pickle.loads(pickle.dumps(batch)).to_pylist()
    assert json.dumps(list(map(json.loads, json_lines(batch)))) == json.dumps(rows)
    return rows


def test_paths_are_read(batch):
    assert batch.column("meta.url") == ["a", None, "c"]
    assert batch.column("chat[0].say") == ["hi", None, None]
    assert batch.column("chat[-1].role") == ["a", "u", None]
    assert batch.column("chat[*].say") == batch.column("chat[].say") == ["hi\nyo", "é", None]
    assert batch.column("chat[*]")[0] == ROWS[0]["chat"]
    for absent in "meta.url.x", "id[0]", "chat.say", "meta[*]", "chat[9].say", "meta..url", "chat[", 'a"\\b':
        assert batch.column(absent) == [None] * 3


def test_values_are_set_and_added_by_path(batch):
    assert batch.column("meta.url")[0] == "a"
    changed = batch.with_column("meta.url", ["A", "B", None]).with_column("meta.q.score", [0.5, None, 2.5])
    assert changed.column("meta.url") == ["A", "B", None]
    assert [row["meta"] for row in rows_of(changed.take([2, 0]))] == [
        {"url": None, "n": 3, "q": {"score": 2.5}},
        {"url": "A", "n": 1, "q": {"score": 0.5}},
    ]
    assert changed.with_column("meta", [{"url": "z"}] * 3).column("meta.url") == ["z"] * 3
    assert rows_of(batch.with_column("new.n", [7, 8, 9]))[0] == {**ROWS[0], "new": {"n": 7}}
    assert batch.with_column("meta.n", [1.0, 2.0, 3.0]).to_arrow()["meta"].type["n"].type == pa.float64()
    assert batch.with_column("meta.n", [1, "two", None]).column("meta.n") == [1, "two", None]
    with pytest.raises(ValueError, match="several values in a row"):
        batch.with_column("chat[*].say", ["a", "b", "c"])


def test_select_and_drop(batch):
    assert (
        json.dumps(rows_of(batch.select(["meta", "id", "absent"]))[2])
        == '{"meta": {"url": "c", "n": 3}, "id": 3}'
    )
    assert list(rows_of(batch.with_column("s", [1, 2, 3]).select(["s", "id"]))[0]) == ["s", "id"]
    assert rows_of(batch.select(["chat[*].say", "meta.n"]))[0] == {
        "chat": [{"say": "hi"}, {"say": "yo"}],
        "meta": {"n": 1},
    }
    assert rows_of(batch.select(["meta.n", "meta"])) == [{"meta": row["meta"]} for row in ROWS]
    assert rows_of(batch.drop(["chat[*].role", "meta.url", "id", "absent"]))[1] == {
        "meta": {"n": 2},
        "chat": [{"say": None}, {"say": "é"}],
    }
    assert batch.drop("chat[0]").column("chat[*].role") == ["a", "u", None]
    assert batch.drop("chat[0].role").column("chat[*].role") == ["a", "u", None]
    assert rows_of(batch.select([]).take([1, 2])) == rows_of(batch.drop(ROWS[0]).take([0, 1])) == [{}, {}]
    assert batch.column("id") != batch.drop("id").column("id") == [None] * 3


def test_the_ways_back(batch):
    assert pa.table(batch).to_pylist() == ROWS
    frame = batch.with_column("big", [2**60 + 1, None, 0]).with_column("any", [1, "a", None]).to_pandas()
    assert list(frame.columns) == ["id", "meta", "chat", "big", "any"]
    assert (frame["id"].dtype, frame["big"][0], frame["any"].tolist()) == ("int64", 2**60 + 1, [1, "a", None])
    assert batch.with_column("big", [2**60 + 1, None, 0]).to_pandas()["big"][0] == 2**60 + 1
    assert batch.take([]).to_pandas().empty


@pytest.mark.parametrize("form", [DocumentBatch, as_json])
def test_a_literal_name_wins_in_each_row(form):
    batch = form([{"a.b": "flat", "a": {"b": "no"}}, {"a": {"b": "deep"}}, {"a.b": None, "a": {"b": "no"}}])
    assert batch.column("a.b") == ["flat", "deep", None]
    assert rows_of(batch.with_column("a.b", [1, 2, 3]))[:2] == [{"a.b": 1, "a": {"b": "no"}}, {"a": {"b": 2}}]
    assert rows_of(batch.drop("a.b")) == [{"a": {"b": "no"}}, {"a": {}}, {"a": {"b": "no"}}]
    assert form([{"m": {"og.title": "t"}, "x[*]": [1]}]).column("m.og.title") == ["t"]
    assert form([{"x[*]": 1, "x": [2]}]).column("x[*]") == [1]


def test_a_value_in_the_way_is_not_overwritten():
    assert rows_of(as_json([{"text": "a"}]).with_column("text.length", [1])) == [
        {"text": "a", "text.length": 1}
    ]


@pytest.mark.parametrize("odd", [b"1.10", b'"\\ud800"', b"1e999"])
def test_untouched_json_keeps_its_bytes(odd):
    line = b'{"z":[1, 2],"m":[{"t":"caf\\u00e9", "v":%b},{"t":"old","v":%b}]}' % (odd, odd)
    batch = from_lines(line, line)
    changed = with_values(batch, {0: [(find(batch, "m[*].t")[0][1][0], "new")]})
    assert json_lines(changed) == [line.replace(b"old", b"new"), line]
    assert json_lines(batch.select(["m[1].v", "z"]))[0] == b'{"m":[{"v":%b}],"z":[1, 2]}' % odd
    assert json_lines(DocumentBatch.concat([as_arrow([{"a": 1}]), batch]).take([2, 0])) == [line, b'{"a":1}']


def test_untouched_arrow_values_keep_their_types():
    item = pa.struct([("t", pa.large_string()), ("at", pa.timestamp("ns", "UTC")), ("n", pa.int8())])
    values = [[{"t": "skip"}], None, [{"t": "a", "at": 1, "n": 1}, None, {"t": "b", "at": 2, "n": 2}]]
    tags = pa.array([[], [("k", "v")], [("k", "w")]], pa.map_(pa.string(), pa.string()))
    table = pa.table({"m": pa.array(values, pa.large_list(item)), "tags": tags}).slice(1)
    batch = DocumentBatch(table)
    changed = with_values(batch, {1: [(("m", 2, "t"), "B")]}).with_column("tags.k", ["V", "w"])
    assert (changed.column("m[*].t"), changed.column("tags.k")) == ([None, "a\nB"], ["V", "w"])
    assert changed.to_arrow().schema == table.schema
    assert changed.drop(["m[*].t", "tags"]).to_arrow() == batch.drop(["m[*].t", "tags"]).to_arrow()


def test_concat_keeps_each_rows_fields_types_and_place():
    day = datetime.date(2020, 1, 2)
    first, second = (
        DocumentBatch(pa.table({"n": pa.array([1], pa.int8())}), name="x"),
        as_arrow([{"day": day}]),
    )
    assert DocumentBatch.concat(iter([first, second])).to_arrow().schema.types == [pa.int8(), pa.date32()]
    whole = DocumentBatch.concat([first, DocumentBatch([]), second, as_json([{}, {"n": "one"}])])
    assert (whole.name, whole.to_pylist()) == ("x", [{"n": 1}, {"day": day}, {}, {"n": "one"}])
    assert DocumentBatch.concat([second, whole]).take([4, 1]).locate(0) == "a.jsonl, line 2"
    assert DocumentBatch.concat([]).to_pandas().equals(pd.DataFrame())
    with pytest.raises(TypeError, match="outputs are paths"):
        DocumentBatch.concat(["out/a.jsonl"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (lambda n: {"links": {f"p{n}": 1}}, "'links' has 4,000 different keys.*types="),
        (lambda n: {"m": [{"links": {f"p{n}": 1}}]}, r"'m\[\].links' has 4,000 different keys"),
        (lambda n: {f"p{n}": 1}, "the batch has 4,000 different keys"),
    ],
)
def test_rows_with_ever_new_keys_are_refused_as_columns(row, message):
    with pytest.raises(ValueError, match=message):
        DocumentBatch(map(row, range(4000))).to_arrow()


def test_a_batch_names_the_files_of_the_rows_that_it_has():
    a, b = (from_store(JsonRows.of([b"{}"]), Origin(path), [1]) for path in ("a.jsonl", "b.jsonl"))
    batch = DocumentBatch.concat([b, DocumentBatch([{}], name="made"), a, b])
    assert batch.source_files == ("b.jsonl", "a.jsonl")
    assert batch.take([1]).source_files == ()


def test_nan_is_read_as_a_number_and_written_as_null():
    line = b'{"a":NaN,"b":[-Infinity,1.10],"NaN":"\\"NaN\\\\","c":Infinity}'
    batch = DocumentBatch.concat(
        [from_lines(b"{}"), from_store(LooseJsonRows.of([line]), Origin("b.jsonl"), [1])]
    )
    assert batch.column("c") == [None, float("inf")]
    strict = b'{"a":null,"b":[null,1.10],"NaN":"\\"NaN\\\\","c":null}'
    assert json_lines(batch) == [b"{}", strict]
    assert json_lines(batch.with_column("c", [1, float("nan")])) == [b'{"c":1}', strict]
    assert json_lines(DocumentBatch([{"\ud800": ["\udc00é", float("nan")]}])) == [
        '{"\\ud800":["\\udc00é",null]}'.encode()
    ]
    assert json_lines(as_arrow([{"a": [float("inf")]}])) == [b'{"a":[null]}']


def test_a_batch_shares_no_object_with_its_maker_or_its_readers(batch):
    shared = {"n": [0]}
    for made in batch.with_column("s", [shared] * 3).take([0, 0]), DocumentBatch([{"s": shared}] * 2):
        shared["n"].append(1)
        first, second = made.to_pylist()
        first["s"]["n"].clear()
        made.column("s")[0].clear()
        made.column("s.n")[0].clear()
        assert [second["s"], *made.column("s")] == [{"n": [0]}] * 3
