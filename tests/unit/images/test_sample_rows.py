import json
import pickle
import random
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from curator_exec import Pipeline, SpecError, StageError
from curator_exec_stages import (
    DocumentBatch,
    ExactDedup,
    FileReader,
    ImageBatch,
    ImageReader,
    MapRows,
    ParquetReader,
    ParquetWriter,
    Reshard,
    Shuffle,
    WebDatasetReader,
    WebDatasetWriter,
    WordCountFilter,
)

pytestmark = pytest.mark.usefixtures("in_temporary_folder")


@pytest.fixture
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*stages, inputs=None, backend="local", **options):
    return Pipeline("p", stages).run(inputs, backend=backend, **options)


def rows_of(result):
    return [row for batch in result.outputs for row in batch.to_pylist()]


def members(number):
    return {
        f"{number:03d}.jpg": random.Random(number).randbytes(900),
        f"{number:03d}.txt": f"très {'bien ' * (number % 3)}\r\n".encode(),
        f"{number:03d}.json": b'{\n  "width": %d, "score": 1.10\n}' % number,
        f"{number:03d}.cls": b"%d\n" % number,
    }


@pytest.fixture
def shards(pack):
    files = {}
    for shard in range(3):
        own = {name: data for n in range(4 * shard, 4 * shard + 4) for name, data in members(n).items()}
        pack(Path(f"in/{shard:03d}.tar"), own)
        files |= own
    return files


def test_a_sample_is_a_row_with_a_field_for_each_file(shards):
    rows = rows_of(run(WebDatasetReader("in/{001..002}.tar")))
    assert [row["cls"] for row in rows] == list(range(4, 12))
    decoded = {
        "jpg": shards["004.jpg"],
        "txt": "très bien \r\n",
        "json": {"width": 4, "score": 1.1},
        "cls": 4,
    }
    assert rows[0] == {"__key__": "004", **decoded}
    raw = rows_of(run(WebDatasetReader("in/001.tar", decode=False, prefix_keys=True)))[0]
    assert raw == {"__key__": "001/004"} | {field: shards[f"004.{field}"] for field in decoded}
    with pytest.raises(SpecError, match=r"003\.tar does not exist"):
        run(WebDatasetReader("in/{001..003}.tar"))


@pytest.mark.parametrize("reader", [WebDatasetReader, ImageReader])
def test_stages_for_rows_leave_the_files_their_bytes(shards, unpack, reader):
    stages = [
        WordCountFilter(text_field="txt", min_words=2),
        MapRows(lambda row: {**row, "area": row["json"]["width"] ** 2}),
        ExactDedup(text_field=["jpg"]),
        Shuffle(),
        Reshard(rows=3),
    ]
    run(reader("in", batch_bytes=2000), *stages, WebDatasetWriter("out"))
    tars = unpack(Path("out"))
    kept = [n for n in range(12) if n % 3]
    expected = {
        name: data for n in kept for name, data in {**members(n), f"{n:03d}.area": b"%d" % n**2}.items()
    }
    assert {name: data for tar in tars.values() for name, data in tar.items()} == expected
    assert [len(tar) for tar in tars.values()] == [15, 15, 10]


def test_an_edited_value_is_written_and_its_neighbours_stay(shards, unpack):
    run(
        WebDatasetReader("in/000.tar"),
        MapRows(lambda row: {**row, "json": row["json"] | {"width": 7}} if row["cls"] == 1 else row),
        WebDatasetWriter("out"),
    )
    expected = unpack(Path("in"))["000.tar"] | {"001.json": b'{"width":7,"score":1.10}'}
    assert unpack(Path("out")) == {"000.tar": expected}


@pytest.mark.parametrize("reader", [WebDatasetReader, ImageReader])
def test_samples_go_through_parquet_and_back(shards, reader):
    run(reader("in"), ParquetWriter("table"))
    assert pq.read_table("table")["jpg"].to_pylist() == [shards[f"{n:03d}.jpg"] for n in range(12)]
    run(ParquetReader("table"), WebDatasetWriter("out"))
    assert rows_of(run(WebDatasetReader("out"))) == rows_of(run(WebDatasetReader("in")))


def test_any_values_come_back_from_a_tar():
    rng = random.Random(0)
    values = [
        "",
        "7",
        "é\n",
        "\ufeffa",
        "\ud800",
        7,
        -1,
        10**30,
        0.5,
        True,
        [],
        [1.5, None],
        {"a": {"b": "c"}},
    ]
    fields = ["txt", "json", "cls", "caption", "seg.json", "embedding", "jpg"]
    rows = [
        {
            "__key__": f"dir.1/{n}",
            **{field: rng.choice(values) for field in rng.sample(fields, 4)},
            "bin": b"\xff",
        }
        for n in range(200)
    ]
    run(WebDatasetWriter("out"), inputs=[DocumentBatch(rows)])
    assert repr(rows_of(run(WebDatasetReader("out")))) == repr(rows)


@pytest.mark.slow
def test_the_tars_open_in_the_webdataset_package(shards):
    webdataset = pytest.importorskip("webdataset")
    paths = run(
        WebDatasetReader("in"), MapRows(lambda row: {**row, "embedding": [0.5, 1]}), WebDatasetWriter("out")
    ).outputs
    samples = list(webdataset.WebDataset(list(map(str, paths)), shardshuffle=False))
    assert [sample["__key__"] for sample in samples] == [f"{n:03d}" for n in range(12)]
    assert all(sample["jpg"] == shards[sample["__key__"] + ".jpg"] for sample in samples)
    assert json.loads(samples[0]["embedding"]) == [0.5, 1]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("reader", [WebDatasetReader, ImageReader])
def test_a_large_tar_in_any_order_is_cut_by_bytes(pack, reader, mode):
    files = [item for n in range(20) for item in members(n).items()]
    random.Random(0).shuffle(files)
    batches = run(reader(pack(Path("a.tar"), files, mode), batch_bytes=2500)).outputs
    assert [len(batch) for batch in batches] == [3] * 6 + [2]
    assert len({batch.name for batch in batches}) == 7
    found = {
        f"{s.key}.{field}": data
        for batch in batches
        for s in ImageBatch(batch)
        for field, data in s.files.items()
    }
    assert found == dict(files)


def test_a_broken_tar_or_sample_costs_only_itself(shards, pack):
    Path("in/001.tar").write_bytes(Path("in/001.tar").read_bytes()[:9000])
    bad = {"a.txt": b"caf\xe9", "b.json": b"{", "c.jpg": bytes(1001), "d.json": b"[" * 500 + b"]" * 500}
    pack(Path("in/003.tar"), {**bad, "e.txt": b"fine"})
    reader = WebDatasetReader("in", max_file_bytes=1000, batch_bytes=1)
    result = run(reader)
    assert [row["__key__"] for row in rows_of(result)] == [f"{n:03d}" for n in (0, 1, 2, 3, 8, 9, 10, 11)] + [
        "e"
    ]
    causes = [
        "001.tar is cut short",
        "003.tar, sample 'a': its file .txt is not UTF-8",
        "sample 'b': its file .json is not JSON",
        "sample 'c': its file .jpg is larger than max_file_bytes=1,000",
        "sample 'd': its file .json is JSON whose values nest",
    ]
    assert all(cause in failure.error for cause, failure in zip(causes, result.failures, strict=True))
    with pytest.raises(StageError, match="sample 'a'"):
        run(WebDatasetReader("in/003.tar").with_({"WebDatasetReader": {"on_error": "raise"}}))


def test_rows_need_keys_that_differ(pack, unpack):
    for name in "ab":
        pack(Path(f"in/{name}.tar"), {"0.txt": name.encode()})
    with pytest.raises(
        StageError, match=r"b\.tar, sample 1: its key '0' is also that of \S+a\.tar.*prefix_keys"
    ):
        run(WebDatasetReader("in"), Reshard(rows=2), WebDatasetWriter("out"))
    with pytest.raises(StageError, match=r"no row has the field '__key__'.*Set key_field"):
        run(FileReader("in"), WebDatasetWriter("out"))
    run(FileReader("in"), WebDatasetWriter("by-path", key_field="path"))
    copies = [
        {k: v for k, v in row.items() if k != "__key__"} for row in rows_of(run(WebDatasetReader("by-path")))
    ]
    assert copies == rows_of(run(FileReader("in")))


def test_a_batch_of_images_stays_one_when_it_is_stored_or_filtered(shards):
    batch = run(ImageReader("in")).outputs[0]
    again = pickle.loads(pickle.dumps(batch.filter([0, 1, 0, 1])))
    assert [(sample.id, sample.files["json"]) for sample in again] == [
        (k, shards[f"{k}.json"]) for k in ("001", "003")
    ]
    assert (again.name, again.source_files) == ("000", (str(Path("in/000.tar").absolute()),))
    assert ImageBatch(again.samples).source_files == again.source_files
