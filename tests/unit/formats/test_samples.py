"""Real files, and other projects' conformance files."""

import csv
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curator_exec_stages import CsvReader, JsonlReader, JsonlWriter, ParquetReader, ParquetWriter, WarcReader


def samples(folder, pattern):
    found = sorted(folder.glob(pattern))
    assert found
    return found


def comparable(table):
    """The values as text, in which NaN equals NaN, any year can appear and inner types have no names."""
    texts = (
        column.combine_chunks().to_string(window=10**6, container_window=10**6) for column in table.columns
    )
    return [re.sub(r"type: .*", "", text) for text in texts]


def test_csv_spectrum(shared_data, batches):
    for path in samples(shared_data / "formats/csv", "*.csv"):
        expected = json.loads(path.with_suffix(".json").read_bytes())
        for size in (4, 1 << 20):
            assert [row for b in batches(CsvReader(path, batch_bytes=size)) for row in b] == expected, path


def test_json_test_suite_as_field_values(shared_data, batches, put, written):
    texts = [path.read_bytes() for path in samples(shared_data / "formats/json", "*.json")]
    (batch,) = batches(
        JsonlReader(put("a.jsonl", b"\n".join(b'{"v": %b}' % t.replace(b"\n", b" ") for t in texts)))
    )
    expected = repr([json.loads(text) for text in texts])
    assert repr(batch.column("v")) == repr([row["v"] for row in batch]) == expected
    JsonlWriter("out").process(batch.with_column("copy", batch.column("v")))
    assert repr([row["v"] for row in written()]) == repr([row["copy"] for row in written()]) == expected


@pytest.mark.slow
def test_parquet_testing(shared_data, run, batches, put, written):
    for path in samples(shared_data / "formats/parquet", "*.parquet"):
        expected = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read()
        found = batches(ParquetReader(path))
        assert sum(len(batch.to_pylist()) for batch in found) == expected.num_rows, path
        if not found:
            continue
        JsonlWriter(f"json/{path.stem}").process(found[0])
        assert [list(row) for row in written(f"json/{path.stem}")] == [expected.schema.names] * len(found[0])
        pq.write_table(pa.table({"unrelated": [1]}), "other.parquet")
        copy, _ = run(ParquetReader([path, "other.parquet"]), ParquetWriter("out", mode="overwrite")).outputs
        assert comparable(pq.read_table(copy).drop_columns("unrelated")) == comparable(expected), path
        assert pq.read_table("out").num_rows == expected.num_rows + 1


def test_parquet_values_match_their_published_reference(shared_data, read):
    folder = shared_data / "formats/parquet"
    rows = read(ParquetReader(folder / "delta_binary_packed.parquet"))
    expected = read(CsvReader(folder / "delta_binary_packed_expect.csv"))
    assert [{field: str(value) for field, value in row.items()} for row in rows] == expected


@pytest.mark.slow
def test_press_releases_copy_byte_for_byte_and_become_one_dataset(shared_data, run, names):
    folder = shared_data / "text/congress-press"
    original = b"".join(path.read_bytes() for path in samples(folder, "*.jsonl"))
    run(JsonlReader(folder, batch_bytes=300_000), JsonlWriter("out"))
    assert b"".join(Path("out", name).read_bytes() for name in names()) == original
    run(JsonlReader(folder, batch_bytes=300_000), ParquetWriter("parquet"))
    table = pq.read_table("parquet")
    blank = dict.fromkeys(table.schema.names)
    assert table.to_pylist() == [blank | json.loads(line) for line in original.splitlines()]


def test_wikinews(shared_data, read):
    path = shared_data / "text/wikinews/wikinews_2019.csv"
    with path.open(newline="", encoding="utf-8") as file:
        assert read(CsvReader(path, batch_bytes=20_000)) == list(csv.DictReader(file))


def test_common_crawl(shared_data, read):
    crawl = shared_data / "text/commoncrawl"
    page, wet = read(WarcReader([crawl / "*.warc.gz", crawl / "*.wet.gz"]))
    assert page["url"] == wet["url"] == "https://an.wikipedia.org/wiki/Escopete"
    assert all("Escopete ye un municipio" in row["text"] for row in (page, wet))
    assert "Menú principal" in wet["text"]
    assert "Menú principal" not in page["text"]
