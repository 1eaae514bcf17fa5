"""Folders that say more than their files do: `key=value` partitions, and tables with a log."""

import datetime
import json
import os
import struct
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curator_exec import SpecError
from curator_exec_stages import (
    CsvReader,
    DocumentBatch,
    JsonlReader,
    JsonlWriter,
    ParquetReader,
    ParquetWriter,
)


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("reader", "name", "content"),
    [
        (JsonlReader, "a.jsonl", [{"text": "a"}]),
        (CsvReader, "a.csv", "text\na\n"),
        (ParquetReader, "a.parquet", parquet(text=["a"])),
    ],
    ids=["jsonl", "csv", "parquet"],
)
def test_folders_give_their_fields_in_every_format(read, put, reader, name, content):
    put(f"in/year=2024/zip=00123/at=a%2Fb/{name}", content)
    put(f"in/year=__HIVE_DEFAULT_PARTITION__/zip=10115/at=c/{name}", content)
    assert read(reader("in", files_per_task=2)) == [
        {"text": "a", "year": 2024, "zip": "00123", "at": "a/b"},
        {"text": "a", "year": None, "zip": "10115", "at": "c"},
    ]


def test_a_row_keeps_its_own_value(read, put):
    put("in/lang=en/a.jsonl", [{"lang": "en-GB"}, {"lang": None}, {}])
    assert [row["lang"] for row in read(JsonlReader("in"))] == ["en-GB", None, "en"]


@pytest.mark.parametrize(("writer", "reader"), [(JsonlWriter, JsonlReader), (ParquetWriter, ParquetReader)])
def test_partitions_that_a_pipeline_wrote_come_back_with_their_types(run, read, writer, reader):
    rows = [{"text": "a", "n": 7, "zip": "10115", "ok": True, "score": 0.5}]
    run(writer("out", partition_by=["n", "zip", "ok", "score"]), inputs=[DocumentBatch(rows)])
    assert repr(read(reader("out"))) == repr(read(reader("out/n=*"))) == repr(rows)


@pytest.mark.parametrize(("nanoseconds", "unit"), [(1000, "us"), (1001, "ns")])
def test_sparks_timestamps_have_nanoseconds_only_if_they_need_them(batches, nanoseconds, unit):
    times = pa.array([nanoseconds], pa.timestamp("ns"))
    pq.write_table(pa.table({"at": times}), "a.parquet", use_deprecated_int96_timestamps=True)
    (batch,) = batches(ParquetReader("a.parquet"))
    assert batch.to_arrow()["at"].chunk(0) == times.cast(pa.timestamp(unit))


@pytest.mark.parametrize(
    ("mark", "kind"),
    [
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("snapshot/snapshot-1", "Paimon"),
        ("delta_0000001_0000001_0000/bucket_00000", "Hive"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
def test_other_table_formats_are_refused_by_name(batches, put, mark, kind):
    file = put("lake/table/data/day=1/a.parquet", parquet(text=["a"]))
    put(f"lake/table/{mark}", "{}")
    for path in ("lake", "lake/table/data/day=1", "lake/**/*.parquet"):
        with pytest.raises(SpecError, match=f"lake/table is .*{kind}"):
            batches(ParquetReader(path))
    assert len(batches(ParquetReader(file))) == 1


@pytest.fixture
def delta():
    """A table whose folder also holds a deleted row, and a file from before a column was added."""
    deltalake = pytest.importorskip("deltalake")
    days = [datetime.date(2024, 5, 1)] * 2
    deltalake.write_deltalake("lake/t", pa.table({"text": ["a", "gone"], "day": days}), partition_by=["day"])
    table = deltalake.DeltaTable("lake/t")
    table.delete("text = 'gone'")
    table.create_checkpoint()
    later = pa.table({"text": ["b"], "day": [datetime.date(2024, 5, 2)], "n": [1]})
    deltalake.write_deltalake("lake/t", later, mode="append", schema_mode="merge")
    return [{"text": "a", "day": days[0], "n": None}, *later.to_pylist()]


def test_a_delta_table_gives_the_rows_of_its_latest_version(read, delta, store):
    for file in filter(Path.is_file, Path("lake").rglob("*")):
        (store / str(file)).write(file.read_bytes())
    for path in ("lake", "lake/t/**/*.parquet"):
        assert read(ParquetReader((store / path).path, storage_options=store.options)) == delta
    assert read(ParquetReader("lake/t/day=2024-05-01")) == delta[:1]


def test_a_delta_table_that_lacks_a_live_file_is_refused(read, delta):
    os.remove(next(Path("lake/t/day=2024-05-02").iterdir()))
    with pytest.raises(SpecError, match="lacks a file that its log lists"):
        read(ParquetReader("lake/t"))


def save_log(put, content, features, configuration, **added):
    field = {"name": "n", "type": "long", "nullable": True, "metadata": {}}
    table = {"id": "t", "format": {"provider": "parquet", "options": {}}, "partitionColumns": []}
    table |= {
        "schemaString": json.dumps({"type": "struct", "fields": [field]}),
        "configuration": configuration,
    }
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    protocol |= {"readerFeatures": features, "writerFeatures": features}
    file = {"path": "a%20b.parquet", "size": len(content), "partitionValues": {}, "modificationTime": 0}
    file |= {"dataChange": True, **added}
    put("t/a b.parquet", content)
    put(f"t/_delta_log/{0:020}.json", [{"protocol": protocol}, {"metaData": table}, {"add": file}])


@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
def test_rows_in_a_deletion_vector_are_not_read(read, put, batch_bytes):
    pytest.importorskip("deltalake")
    # The rows 1 and 8 as a 64-bit Roaring bitmap, in the file that the all-zero id names.
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + struct.pack("<IIHHIHH", 12346, 1, 0, 1, 16, 1, 8)
    stored = b"\x01" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    put("t/deletion_vector_00000000-0000-0000-0000-000000000000.bin", stored)
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": 2}
    stats = json.dumps({"numRecords": 20})
    save_log(put, parquet(n=range(20)), ["deletionVectors"], {}, deletionVector=vector, stats=stats)
    rows = read(ParquetReader("t", batch_bytes=batch_bytes))
    assert [row["n"] for row in rows] == [n for n in range(20) if n not in (1, 8)]


def test_a_delta_table_with_an_unknown_feature_is_refused(read, put):
    pytest.importorskip("deltalake")
    save_log(put, parquet(n=[1]), ["somethingNew"], {})
    with pytest.raises(SpecError, match=r"Delta table.*somethingNew"):
        read(ParquetReader("t"))
