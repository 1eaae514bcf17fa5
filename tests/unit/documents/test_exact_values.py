"""What a stage leaves alone keeps its exact value and type, and what it edits is never lost."""

import decimal
import json
import pickle
import random
from pathlib import Path

import pyarrow as pa
import pytest

from curator_exec import Pipeline, StageError, stage
from curator_exec_stages import (
    DocumentBatch,
    EmailRedactor,
    FunctionScorer,
    JsonlReader,
    JsonlWriter,
    MapRows,
)

LABEL = {"names": ["bad", "good"], "_type": "ClassLabel"}
TIME = pa.timestamp("ns", "UTC")
TABLE = pa.table(
    {
        "text": pa.array(["a", "jo@example.org", None], pa.large_string()),
        "label": pa.array([0, 1, 1], pa.int32()),
        "share": pa.array([0.1, float("nan"), None], pa.float32()),
        "price": pa.array([decimal.Decimal("1.50"), None, 2], pa.decimal128(20, 2)),
        "seen": pa.array([1_700_000_000_123_456_789, 1, None], TIME),
        "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
        "tags": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
        "meta": pa.array(
            [{"at": 1, "n": 1}, None, {"at": 3, "n": 3}], pa.struct([("at", TIME), ("n", pa.uint8())])
        ),
        "turns": pa.array([[{"n": 1}, {"n": 2}], None, []], pa.list_(pa.struct([("n", pa.int16())]))),
    },
    metadata={"huggingface": json.dumps({"info": {"features": {"label": LABEL}}})},
)


def through(*steps, batch):
    (output,) = Pipeline("p", list(steps)).run([batch], backend="local").outputs
    return pickle.loads(pickle.dumps(output))


def features(table):
    return json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")


def mapped_text(tmp_path, text, *functions):
    (tmp_path / "a.jsonl").write_text(text + "\n")
    steps = [JsonlReader(tmp_path / "a.jsonl"), *map(MapRows, functions), JsonlWriter(tmp_path / "out")]
    (path,) = Pipeline("p", steps).run(backend="local").outputs
    return Path(path).read_text().strip()


def test_json_numbers_keep_their_digits_wherever_a_function_moves_them(tmp_path):
    def reshape(row):
        assert type(row["sum"]) is float
        return {
            "total": row["sum"],
            "m": {**row["m"], "new": 0.5},
            "rest": row["list"][1:],
            "twice": 2 * row["x"],
        }

    text = (
        '{"sum":12345678901234567.89,"m":{"a":0.10,"b":0.100000000000000001},"list":[1,1E2,1e999],"x":1.50}'
    )
    assert mapped_text(tmp_path, text, dict, reshape) == (
        '{"total":12345678901234567.89,"m":{"a":0.10,"b":0.100000000000000001,"new":0.5},"rest":[1E2,1e999],"twice":3.0}'
    )


def test_the_rows_that_one_row_gave_share_nothing(tmp_path):
    def words(row):
        for word in row["text"].split():
            row["meta"]["word"] = word
            yield row

    def measure(row):
        row["meta"]["n"] = len(row["meta"]["word"])
        return row["meta"]

    found = mapped_text(tmp_path, '{"text":"a bb","meta":{}}', words, measure)
    assert found.split() == ['{"word":"a","n":1}', '{"word":"bb","n":2}']


EDITS = [
    lambda row: row.update(flagged=True),
    lambda row: row.update(mixed=row["label"] or "none"),
    lambda row: row.update(label=1 - row["label"]),
    lambda row: row.update(seen=None, kind="z"),
    lambda row: row.update(tags=[("j", 2)]),
    lambda row: row["meta"] and row["meta"].update(n=7),
    lambda row: row["turns"] and row["turns"].pop(),
    lambda row: row["turns"] and row["turns"][0].update(n=9),
    lambda row: row.pop("price", None),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_edits_to_some_rows_keep_every_type(seed):
    generator = random.Random(seed)
    chosen = {text: generator.sample(EDITS, generator.randrange(4)) for text in TABLE["text"].to_pylist()}

    def edit(row):
        for change in chosen[row["text"]]:
            change(row)
        return row

    result = through(MapRows(edit), MapRows(dict), batch=DocumentBatch(TABLE))
    expected = list(map(edit, TABLE.to_pylist()))
    assert repr([sorted(row.items()) for row in result]) == repr([sorted(row.items()) for row in expected])
    table = result.drop("mixed").to_arrow()
    for field in set(table.schema.names) - {"flagged"}:
        assert table[field].type == TABLE[field].type
    assert features(table) == {"label": LABEL}


def test_types_follow_a_renamed_column_and_the_neighbours_of_a_new_member():
    def reshape(row):
        return {"class": row["label"], "meta": {**(row["meta"] or {}), "new": "x"}, "share": 0.1}

    table = through(MapRows(reshape), batch=DocumentBatch(TABLE)).to_arrow()
    assert table.schema.types == [
        pa.int32(),
        pa.struct([*TABLE["meta"].type, ("new", pa.string())]),
        pa.float64(),
    ]
    assert features(table) == {"class": LABEL}


def test_nanoseconds_and_narrow_types_survive_being_moved():
    def reshape(row):
        turns = [{**turn, "new": 1} for turn in (row["turns"] or [])[1:]]
        return {"copy": [{"at": row["seen"]}], "seen": row["seen"], "turns": turns}

    table = through(MapRows(reshape), batch=DocumentBatch(TABLE)).to_arrow()
    assert table["copy"].combine_chunks().flatten().field("at") == TABLE["seen"].combine_chunks()
    assert table["turns"].type.value_type == pa.struct([("n", pa.int16()), ("new", pa.int64())])


def test_features_outlive_other_columns_and_not_their_own():
    batch = through(
        EmailRedactor(), FunctionScorer(len, "meta.size"), FunctionScorer(len), batch=DocumentBatch(TABLE)
    )
    whole = DocumentBatch.concat([batch.drop("tags"), batch.select(["label", "text"])]).to_arrow()
    assert (features(whole), whole["text"].type) == ({"label": LABEL}, pa.large_string())
    assert features(batch.with_column("label", [5, 6, 7]).to_arrow()) is None
    other = {"huggingface": json.dumps({"info": {"features": {"label": {**LABEL, "names": ["no", "yes"]}}}})}
    unlike = DocumentBatch.concat(map(DocumentBatch, [TABLE, TABLE.replace_schema_metadata(other)]))
    assert features(unlike.to_arrow()) is None


def test_arrows_json_type_is_values_and_stays_json(tmp_path):
    texts = ['{"say":"jo@example.org","n":1.10}', '{"call":{"port":7}}']
    items = pa.array(texts).cast(pa.json_())
    table = pa.table({"chat": pa.ListArray.from_arrays([0, 2], items), "any": items[:1]})
    batch = through(EmailRedactor(text_field="chat[*].say"), batch=DocumentBatch(table))
    assert batch.column("chat[1].call.port") == [7]
    assert batch.to_pandas()["any"][0] == {"say": "jo@example.org", "n": 1.1}
    shorter = through(
        MapRows(lambda row: {"chat": [*row["chat"][1:], "bye"], "any": row["any"]}), batch=batch
    )
    assert shorter.column("chat") == [[{"call": {"port": 7}}, "bye"]]
    for changed in batch, shorter, batch.with_column("any", [[1, "a"]]):
        assert changed.to_arrow().schema == table.schema
    (path,) = Pipeline("p", [JsonlWriter(tmp_path / "out")]).run([batch], backend="local").outputs
    redacted = texts[0].replace("jo@example.org", "<EMAIL>")
    assert Path(path).read_text() == f'{{"chat":[{redacted},{texts[1]}],"any":{texts[0]}}}\n'


def editing(finish):
    @stage
    def edit(batch):
        assert all(row["meta"] for _ in range(3) for row in batch)
        rows = list(batch)
        rows[-1]["meta"]["n"] = 0
        return finish(batch, rows)

    return through(edit, batch=DocumentBatch({"meta": {"n": 1}} for _ in range(20)))


@pytest.mark.parametrize(
    "finish",
    [
        lambda batch, rows: DocumentBatch(rows),
        lambda batch, rows: batch.with_column("meta.n", [row["meta"]["n"] for row in rows]),
        lambda batch, rows: DocumentBatch.concat([batch, DocumentBatch(rows)]),
    ],
)
def test_a_loop_may_edit_the_rows_that_it_passes_on(finish):
    assert editing(finish).column("meta.n")[-2:] == [1, 0]


@pytest.mark.parametrize(
    "finish",
    [
        lambda batch, rows: batch,
        lambda batch, rows: batch.filter(row["meta"] for row in rows),
        lambda batch, rows: batch.with_column("other", range(20)).drop("absent"),
        lambda batch, rows: (part for part in [batch.take([0]), batch.take(range(1, 20))]),
    ],
)
def test_an_edit_that_the_returned_batch_lacks_is_an_error(finish):
    with pytest.raises(StageError, match="a loop changed the field 'meta'"):
        editing(finish)


@pytest.mark.parametrize("backend", ["local", "multiprocess"])
def test_a_lost_edit_is_found_between_fused_stages_and_is_not_skipped(backend):
    @stage(on_error="skip", retries=1)
    def hide(batch):
        for row in batch:
            row["text"] = "hidden"
        return batch

    with pytest.raises(StageError, match=r"'hide'.*a loop changed the field 'text'"):
        Pipeline("p", [hide, stage(len)]).run([DocumentBatch([{"text": "a"}])], backend=backend)
