"""Partitions, a user's own format, and Parquet schemas that drift between files."""

import datetime
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from curator_exec import SpecError, StageError
from curator_exec_stages import (
    DocumentBatch,
    DocumentWriter,
    JsonlReader,
    JsonlWriter,
    ParquetReader,
    ParquetWriter,
    WordCountFilter,
)


def tree(folder="out"):
    found = (str(path.relative_to(folder)) for path in Path(folder).rglob("*"))
    return sorted(name for name in found if not name.startswith("."))


def batches(*groups):
    return [DocumentBatch(rows, name=f"b{n}") for n, rows in enumerate(groups)]


def test_partitions_keep_rows_as_they_are_and_stale_ones_go(run, put, read):
    lines = [
        '{"lang":"en", "m":{"y":2024}}\n',
        '{"lang":"de", "m":{"y":1.50}}\n',
        '{"lang":"en", "m":{"y":2024}, "n":2}\n',
    ]
    stages = JsonlReader(put("a.jsonl", "".join(lines))), JsonlWriter("out", partition_by=["lang", "m.y"])
    result = run(*stages)
    files = ["out/lang=de/m.y=1.5/a.jsonl", "out/lang=en/m.y=2024/a.jsonl"]
    assert result.outputs == [os.path.abspath(file) for file in files]
    assert result.stages["JsonlWriter"].rows_out == len(read(JsonlReader("out"))) == 3
    assert [Path(file).read_text() for file in files] == [lines[1], lines[0] + lines[2]]
    put("a.jsonl", lines[0])
    run(*stages)
    assert tree() == ["lang=en", "lang=en/m.y=2024", "lang=en/m.y=2024/a.jsonl"]
    run(stages[0], JsonlWriter("out"))
    assert sorted(os.listdir("out")) == [".curator-exec.json", "a.jsonl"]


def test_any_text_comes_back_from_its_folders_name(run, read):
    values = ["007", "7", "../up", "a/b", "a=b", "100%", "%41", "a b ", "*", "é文", "\n", "..", "NULL", None]
    rows = [{"n": n, "key": value} for n, value in enumerate(values)]
    run(ParquetWriter("out", partition_by="key"), inputs=batches(rows))
    assert (os.listdir(), len(tree())) == (["out"], 2 * len(values))
    assert sorted(read(ParquetReader("out")), key=lambda row: row["n"]) == rows
    assert ds.dataset("out", partitioning="hive").to_table().sort_by("n").to_pylist() == rows
    duckdb = pytest.importorskip("duckdb")
    assert duckdb.sql("SELECT n, key FROM 'out/*/*.parquet' ORDER BY n").fetchall() == list(enumerate(values))


def test_partition_fields_keep_their_names_and_types(run, read):
    rows = [{"n": 0, "_source": "007", "year": 2024, "kept": True, "day": datetime.date(2024, 5, 1)}]
    run(ParquetWriter("out", partition_by=["_source", "year", "kept", "day"]), inputs=batches(rows))
    assert read(ParquetReader("out")) == rows
    assert pq.read_table("out").select(["n", "_source"]).num_rows == 1


def test_an_empty_text_names_no_folder(run, read):
    rows = [{"lang": "", "n": 0}, {"lang": None, "n": 1}]
    with pytest.raises(StageError, match="row 1: 'lang' is an empty text"):
        run(ParquetWriter("out", partition_by="lang"), inputs=batches(rows))
    run(JsonlWriter("out", partition_by="lang"), inputs=batches(rows))
    assert (tree()[0], read(JsonlReader("out"))) == ("lang=__HIVE_DEFAULT_PARTITION__", rows)


def test_timestamps_are_stored_in_nanoseconds_only_where_a_value_needs_that(run):
    def times(*numbers):
        return pa.array(numbers, pa.timestamp("ns", "UTC"))

    tables = [pa.table({"whole": times(1000), "fine": times(n), "asked": times(0)}) for n in (1000, 1001)]
    tables = [table.append_column("category", times(0).dictionary_encode()) for table in tables]
    run(ParquetWriter("out", types={"asked": "timestamp[ns]"}), inputs=batches(*tables))
    table = pq.read_table("out")
    assert [field.type.unit for field in table.schema] == ["us", "ns", "ns", "us"]
    assert table["fine"].cast("int64").to_pylist() == [1000, 1001]


def test_the_name_for_null_is_not_taken_by_text(run, read):
    rows = [{"n": 0, "key": "__HIVE_DEFAULT_PARTITION__"}, {"n": 1, "key": None}, {"n": 2, "key": True}]
    run(JsonlWriter("out", partition_by="key"), inputs=batches(rows))
    assert tree()[::2] == ["key=%5F_HIVE_DEFAULT_PARTITION__", "key=__HIVE_DEFAULT_PARTITION__", "key=true"]


def test_parquet_partitions_share_one_schema(run):
    run(ParquetWriter("out", partition_by="k"), inputs=batches([{"k": "a", "x": 1}], [{"k": "b", "y": "z"}]))
    assert pq.read_table("out").to_pylist() == [
        {"x": 1, "y": None, "k": "a"},
        {"x": None, "y": "z", "k": "b"},
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"key": ["a"]}, "row 1: partition_by needs text"),
        ({"key": "é" * 200}, "row 1: 'key' is .* too long"),
        ({"kye": "a"}, "no row has the field 'key'"),
    ],
)
def test_what_cannot_name_a_folder(run, row, message):
    with pytest.raises(StageError, match=message):
        run(JsonlWriter("out", partition_by="key"), inputs=batches([row]))


@pytest.mark.parametrize("fields", ["", ["a", "a"], [1], {"a"}, 3])
def test_bad_partition_fields(fields):
    with pytest.raises(SpecError, match="partition_by="):
        JsonlWriter("out", partition_by=fields)


def test_dropped_rows_by_reason(run):
    keep = WordCountFilter(2, write_dropped=JsonlWriter("dropped", partition_by="drop_reason"))
    run(keep, inputs=batches([{"text": "one"}, {"text": None}, {"text": "one two"}]))
    assert len(list(Path("dropped").glob("drop_reason=*/b0.jsonl"))) == 2


class TextWriter(DocumentWriter):
    extension = ".txt"

    def encode(self, batch):
        if os.path.exists(f"fail-{batch.name}"):
            raise RuntimeError("told to")
        return "".join(f"{text}\n" for text in batch.column("text")).encode()


def test_a_format_of_ones_own_resumes(run, put):
    for name in "ab":
        put(f"in/{name}.jsonl", [{"text": name}])
    stages, marker = (JsonlReader("in"), TextWriter("out")), put("fail-b", "")
    with pytest.raises(StageError):
        run(*stages, checkpoint_dir="ck")
    assert tree() == ["a.txt"]
    marker.unlink()
    assert run(*stages, checkpoint_dir="ck").sources_skipped == 1
    assert [Path("out", name).read_text() for name in tree()] == ["a\n", "b\n"]


def test_a_format_of_ones_own_is_told_what_it_lacks(run):
    class Nameless(DocumentWriter):
        def encode(self, batch):
            return "text"

    with pytest.raises(SpecError, match="Nameless: extension='': use an ending"):
        Nameless("out")
    Nameless.extension = ".txt"
    with pytest.raises(StageError, match=r"Nameless\.encode must return bytes, not str"):
        run(Nameless("out"), inputs=batches([{}]))


def test_times_in_different_zones_keep_their_instants(run):
    moment = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)

    def at(*zones):
        kinds = [pa.timestamp(unit, zone) for unit, zone in zip(("ms", "us"), zones, strict=True)]
        return batches(*(pa.table({"at": pa.array([[moment]], pa.list_(kind))}) for kind in kinds))

    run(ParquetWriter("out"), inputs=at("+02:00", "America/Lima"))
    assert pq.read_table("out")["at"].to_pylist() == [[moment], [moment]]
    with pytest.raises(StageError, match="field 'at' is timestamp"):
        run(ParquetWriter("out"), inputs=at("UTC", None))


def test_types_follow_field_paths(run):
    rows = [{"m": [{"v": 1, "n": "2"}, {"v": {"a": 1}}], "a.b": 1}, {"m": None, "a.b": "x"}]
    types = {"m[*].v": "json", "m[*].n": "int8", "a.b": "string"}
    run(ParquetWriter("out", types=types), inputs=batches(rows, [{"m": []}]))
    table = pq.read_table("out")
    assert table.schema.field("m").type.value_type.field("n").type == pa.int8()
    assert table.to_pydict() == {
        "m": [[{"v": "1", "n": 2}, {"v": '{"a":1}', "n": None}], None, []],
        "a.b": ["1", "x", None],
    }


@pytest.mark.parametrize(
    ("nest", "message"), [(True, "field 'links' has so many"), (False, "the input has so many")]
)
def test_keys_that_differ_in_every_file_are_refused(run, monkeypatch, nest, message):
    monkeypatch.setattr("curator_exec_stages._formats.parquet_dataset._MOST_ADDED_COLUMNS", 3)
    rows = [{f"page{n}": 1} for n in range(5)]
    with pytest.raises(StageError, match=message):
        run(ParquetWriter("out"), inputs=batches(*([{"links": row} if nest else row] for row in rows)))
