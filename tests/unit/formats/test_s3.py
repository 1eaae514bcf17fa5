"""Against an S3 server on loopback."""

import gzip
import json
import uuid

import fsspec
import pyarrow.parquet as pq
import pytest

from curator_exec import CuratorError, SpecError, StageError
from curator_exec_stages import CsvReader, JsonlReader, JsonlWriter, ParquetReader, ParquetWriter

pytestmark = pytest.mark.slow

ROWS = [{"id": n, "text": f"café {n}"} for n in range(100)]
CONTENT = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


@pytest.fixture
def options(s3_options):
    return s3_options


@pytest.fixture
def s3(options):
    return fsspec.filesystem("s3", use_listings_cache=False, **options)


@pytest.fixture
def bucket():
    return f"s3://tests/{uuid.uuid4().hex}"


@pytest.fixture
def on_s3(bucket, options):
    return lambda kind, path, **more: kind(f"{bucket}/{path}", storage_options=options, **more)


def test_folders_globs_splits_and_compression(s3, bucket, on_s3, read):
    s3.pipe(f"{bucket}/in/a.jsonl", CONTENT)
    s3.pipe(f"{bucket}/in/sub/b c.jsonl.gz", gzip.compress(CONTENT))
    s3.pipe(f"{bucket}/tables/c.csv", b"n,text\n" + b'1,"a\nb"\n' * 50)
    s3.pipe(f"{bucket}/input-of-another.jsonl", CONTENT)
    assert read(on_s3(JsonlReader, "in", batch_bytes=1000)) == ROWS * 2
    assert read(on_s3(JsonlReader, "in/*.jsonl")) == read(on_s3(JsonlReader, "in/a.jsonl")) == ROWS
    assert read(on_s3(CsvReader, "tables", batch_bytes=150)) == [{"n": "1", "text": "a\nb"}] * 50


def test_a_rerun_replaces_the_output(s3, bucket, on_s3, run, put):
    put("a.jsonl", CONTENT)
    assert len(run(JsonlReader("a.jsonl", batch_bytes=1500), on_s3(JsonlWriter, "out")).outputs) == 3
    assert run(JsonlReader("a.jsonl"), on_s3(JsonlWriter, "out")).outputs == [f"{bucket}/out/a.jsonl"]
    assert [key.split("/", 2)[2] for key in s3.find(bucket)] == ["out/.curator-exec.json", "out/a.jsonl"]
    assert s3.cat(f"{bucket}/out/a.jsonl") == CONTENT
    with pytest.raises(SpecError, match="already holds"):
        run(JsonlReader("a.jsonl"), on_s3(JsonlWriter, "out", mode="error"))


def test_resume_into_one_parquet_dataset(s3, bucket, on_s3, run, read, tmp_path):
    s3.pipe({f"{bucket}/in/{name}.jsonl": b'{"id": %d}' % n for n, name in enumerate("abc")})
    stages = on_s3(JsonlReader, "in"), on_s3(ParquetWriter, "out", mode="overwrite")
    run(*stages, checkpoint_dir="ck")
    s3.rm(f"{bucket}/in/c.jsonl")
    s3.pipe(f"{bucket}/in/b.jsonl", b'{"no": 1}')  # Of the same size: only the ETag tells.
    assert run(*stages, checkpoint_dir="ck").sources_skipped == 1
    expected = [{"id": 0, "no": None}, {"id": None, "no": 1}]
    assert pq.read_table(f"{bucket[5:]}/out", filesystem=s3).to_pylist() == expected
    assert read(on_s3(ParquetReader, "out")) == expected
    assert not any(b"dummy-secret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_faults_are_named(s3, bucket, on_s3, options, read, run, put):
    s3.pipe(f"{bucket}/a.jsonl", CONTENT + b"{oops\n")
    with pytest.raises(StageError, match=rf"{bucket}/a\.jsonl, line 101: malformed"):
        read(on_s3(JsonlReader, "a.jsonl", batch_bytes=2000))
    with pytest.raises(SpecError, match=f"{bucket}/missing does not exist"):
        read(on_s3(JsonlReader, "missing"))
    writer = JsonlWriter("s3://no-such-bucket/out", storage_options={**options, "secret": "wrong"})
    with pytest.raises(CuratorError, match="s3://no-such-bucket/out"):
        run(JsonlReader(put("a.jsonl", CONTENT)), writer)
