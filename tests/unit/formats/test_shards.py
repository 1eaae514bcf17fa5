"""The shards of a job array, which write one folder."""

import contextlib
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from curator_exec import Branch, CuratorError, SpecError, StageError, stage, storage
from curator_exec._cli.main import main
from curator_exec_stages import (
    DocumentBatch,
    ExactDedup,
    HuggingFaceWriter,
    JsonlReader,
    JsonlWriter,
    ParquetWriter,
    WordCountFilter,
)

MANIFEST = ".curator-exec.json"


@stage
def fails_while_told(batch):
    if os.path.exists(f"fail-{batch.name}"):
        raise RuntimeError("told to")
    return batch


@pytest.fixture
def inputs(put):
    def inputs(**ids):
        for name, n in ids.items():
            put(f"in/{name}.jsonl", [{"id": n, "text": "some words"}])
            os.utime(f"in/{name}.jsonl", (n, n))
        return JsonlReader("in")

    return inputs


def ids(folder):
    """What another program finds."""
    files = [entry.path for entry in folder.walk() if entry.path.endswith(".jsonl")]
    return sorted(json.loads(line)["id"] for file in files for line in folder.at(file).read().splitlines())


def hidden(folder):
    names = (entry.path[len(folder.path) + 1 :] for entry in folder.walk())
    return {name for name in names if name.startswith(".")}


def plus(amount):
    return stage(lambda batch: batch.with_column("id", [n + amount for n in batch.column("id")]))


@pytest.fixture
def out(tmp_path):
    return storage.locate(tmp_path / "out")


@pytest.mark.parametrize("checkpoint", [None, "ck"])
@pytest.mark.parametrize("kind", ["list", "iterator", "stage"])
def test_the_shares_are_even_and_together_whole(run, kind, checkpoint):
    @stage
    def numbers(_):
        yield from (n // 2 for n in range(10))

    def share(number):
        given = {"list": [n // 2 for n in range(10)], "iterator": (n // 2 for n in range(10))}.get(kind)
        stages = [numbers] * (kind == "stage") + [stage(str)]
        return run(*stages, inputs=given, shard=(number, 3), checkpoint_dir=checkpoint).outputs

    for _ in range(2):
        assert ["".join(share(number)) for number in range(3)] == ["0134", "023", "124"]


def test_shards_give_the_files_of_a_whole_run(run, put):
    put("in/a.jsonl", [{"id": n, "text": "word " * (n % 3)} for n in range(60)])

    def job(folder, **options):
        nameless = stage(lambda batch: DocumentBatch(batch.to_pylist()))
        short = WordCountFilter(1, write_dropped=f"{folder}/dropped")
        run(
            JsonlReader("in", batch_bytes=300),
            short,
            nameless,
            JsonlWriter(f"{folder}/kept"),
            write_dropped=f"{folder}/all",
            **options,
        )
        files = Path(folder).rglob("*")
        return {
            str(p.relative_to(folder)): p.name != MANIFEST and p.is_file() and p.read_bytes() for p in files
        }

    assert [job("parts", shard=f"{number}/9") for number in range(9)][-1] == job("whole")


def test_each_reader_in_a_branch_is_divided(run, inputs, put, out):
    news = JsonlReader([put(f"news/{name}.jsonl", [{"id": n}]) for n, name in enumerate("xy")])
    for number, expected in enumerate(([0, 11, 13], [0, 1, 11, 12, 13])):
        run(
            Branch({"web": [inputs(a=11, b=12, c=13)], "news": [news]}), JsonlWriter("out"), shard=(number, 2)
        )
        assert ids(out) == expected


def test_shards_overlap_in_time(run, read, inputs, store):
    url = store.path

    def meet(path):
        Path(f"at-work-{os.path.basename(path)}").touch()
        deadline = time.monotonic() + 60
        while len(list(Path().glob("at-work-*"))) < 3:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return path

    for first in (1, 11):
        stages = inputs(a=first, b=first + 1, c=first + 2), JsonlWriter(url), stage(meet)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda number, stages=stages: run(*stages, shard=(number, 3)), range(3)))
        assert [row["id"] for row in read(JsonlReader(url))] == ids(store) == [first, first + 1, first + 2]
        assert hidden(store) == {MANIFEST}
        for marker in Path().glob("at-work-*"):
            marker.unlink()


@pytest.mark.parametrize(
    ("first", "second"), [((0, 2), (0, 2)), ((0, 2), (1, 3)), ((0, 2), None), (None, (0, 2))]
)
def test_runs_that_are_not_of_one_array_keep_each_other_out(run, inputs, first, second):
    def meanwhile(path):
        with pytest.raises(SpecError, match="another run is writing to"):
            run(JsonlReader("in"), JsonlWriter("out"), shard=second)
        return path

    assert len(run(inputs(a=1), JsonlWriter("out"), stage(meanwhile), shard=first).outputs) == 1


@pytest.mark.parametrize("mode", ["update", "overwrite", "append", "error"])
def test_the_folder_is_read_once_every_shard_has_finished(run, read, put, inputs, mode):
    stages = inputs(a=1, b=2, c=3, d=4, e=5, f=6), fails_while_told, JsonlWriter("out", mode=mode)
    marker = put("fail-e", "")
    run(*stages, shard=(2, 3), checkpoint_dir="ck")
    with pytest.raises(StageError, match="told to"):
        run(*stages, shard=(1, 3), checkpoint_dir="ck")
    with pytest.raises(SpecError, match="these of the 3 shards that write there have not finished: 0, 1"):
        read(JsonlReader("out"))
    run(*stages, shard=(0, 3), checkpoint_dir="ck")
    marker.unlink()
    assert run(*stages, shard=(1, 3), checkpoint_dir="ck").sources_skipped == 1
    assert [row["id"] for row in read(JsonlReader("out"))] == [1, 2, 3, 4, 5, 6]


def test_shards_may_have_folders_of_their_own(run, read, inputs):
    for number in range(2):
        run(inputs(a=1, b=2), JsonlWriter(f"out/{number}"), shard=(number, 2))
    assert [row["id"] for row in read(JsonlReader("out"))] == [1, 2]


def test_a_shard_that_is_run_again_replaces_only_its_own_rows(run, inputs, out):
    reader, writer = inputs(a=1, b=2, c=3), JsonlWriter("out")
    for number, amount, expected in (
        (0, 0, [1, 3]),
        (0, 10, [11, 13]),
        (1, 0, [2, 11, 13]),
        (1, 20, [11, 13, 22]),
    ):
        run(reader, plus(amount), writer, shard=(number, 2))
        assert ids(out) == expected
    run(inputs(b=4), writer, shard=(1, 2))
    with pytest.raises(StageError, match="no row got this far"):
        run(reader, stage(lambda batch: None), writer, shard=(1, 2))
    assert ids(out) == [4, 11, 13]


def test_earlier_output_stays_until_the_last_shard_of_a_new_division(run, inputs, store, warnings):
    run(inputs(b=2, c=3), JsonlWriter(store.path))
    for amount, total, added in ((10, 3, {}), (20, 2, {}), (30, 2, {"a": 1})):
        before = ids(store)
        for number in range(total):
            assert ids(store) == before
            run(inputs(**added), plus(amount), JsonlWriter(store.path), shard=(number, total))
        assert ids(store) == [amount + n for n in (*added.values(), 2, 3)]
    assert warnings[0].endswith("keeps its earlier output until these shards have run too: 1, 2")
    assert hidden(store) == {MANIFEST}


def test_shards_that_saw_different_sources_do_not_finish_the_folder(run, read, inputs, out):
    run(inputs(b=2, c=3), JsonlWriter("out"), shard=(0, 2))
    with pytest.raises(CuratorError, match="these shards had other sources or have lost files: 0"):
        run(inputs(a=1), JsonlWriter("out"), shard=(1, 2))
    with pytest.raises(SpecError, match="finished"):
        read(JsonlReader("out"))
    run(inputs(), JsonlWriter("out"), shard=(0, 2))
    assert [row["id"] for row in read(JsonlReader("out"))] == ids(out) == [1, 2, 3]


def test_an_array_appends_once(run, put, out):
    def month(number, *shards, mode="append"):
        reader = JsonlReader([f"{number}/a.jsonl", f"{number}/b.jsonl"])
        for shard in shards:
            run(reader, JsonlWriter("out", mode=mode), shard=(shard, 2), checkpoint_dir=f"ck{number}")

    for n in range(4):
        put(f"{n // 2}/{'ab'[n % 2]}.jsonl", [{"id": n}])
    month(0, 0)
    with pytest.raises(SpecError, match="what some shards of an unfinished array made"):
        month(1, 0)
    month(0, 1)
    with pytest.raises(SpecError, match="which this run does not read"):
        month(1, 0, mode="update")
    month(1, 1, 1)
    assert ids(out) == [0, 1]
    month(1, 0)
    with pytest.raises(SpecError, match=r"were appended to .* already"):
        month(1, 0)
    assert ids(out) == [0, 1, 2, 3]


def test_two_shards_cannot_write_one_name(run):
    batches = [DocumentBatch([{"id": n}], name="same") for n in range(2)]
    run(JsonlWriter("out"), inputs=batches, shard=(0, 2))
    with pytest.raises(StageError, match=r"two shards have written .*same\.jsonl"):
        run(JsonlWriter("out"), inputs=batches, shard=(1, 2))


@pytest.mark.parametrize("writer", [ParquetWriter, HuggingFaceWriter])
def test_the_last_shard_gives_all_parquet_files_one_schema(run, put, writer):
    put("in/a.jsonl", [{"x": 1}])
    put("in/b.jsonl", [{"y": 2}])
    for number in (0, 1, 0, 1):
        result = run(JsonlReader("in"), writer("out"), shard=(number, 2), checkpoint_dir="ck")
    files = sorted(Path("out").glob("*.parquet"))
    assert [pq.read_table(file).to_pylist() for file in files] == [
        [{"x": 1, "y": None}],
        [{"x": None, "y": 2}],
    ]
    assert (result.sources_skipped, os.path.exists("out/README.md")) == (1, writer is HuggingFaceWriter)


@pytest.mark.parametrize("seed", range(2))
def test_after_any_series_of_runs_a_folder_that_is_read_has_each_source_once(
    run, batches, put, inputs, out, seed
):
    rng, names = random.Random(seed), {"m": 1, "p": 2}
    total, sizes = 2, {2}
    checkpoint = "ck" if seed % 2 else None

    def job(shard):
        run(inputs(**names), fails_while_told, JsonlWriter("out"), shard=shard, checkpoint_dir=checkpoint)

    was_read = False
    for _ in range(20):
        if rng.random() < 0.2:
            names.setdefault(rng.choice("abcnoxyz"), len(names) + 1)
            sizes.add(len(names))
        total = rng.randint(1, 3) if rng.random() < 0.15 else total
        marker = put(f"fail-{rng.choice(list(names)) if rng.random() < 0.2 else ''}", "")
        with contextlib.suppress(CuratorError):
            job((rng.randrange(total), total) if rng.random() < 0.9 else None)
        marker.unlink()
        try:
            found = sorted(row["id"] for batch in batches(JsonlReader("out")) for row in batch)
        except SpecError:
            assert not was_read
        else:
            was_read = True
            assert found == ids(out) == list(range(1, len(found) + 1))
            assert len(found) in sizes
    for number in range(total):
        with contextlib.suppress(CuratorError):
            job((number, total))
    assert sorted(row["id"] for batch in batches(JsonlReader("out")) for row in batch) == sorted(
        names.values()
    )


@pytest.mark.parametrize(
    "shard", [(2, 2), (-1, 2), (0, 0), (0.5, 2), (True, 2), "2", "1/0", "one/2", 1, (0, 1, 2)]
)
def test_a_wrong_shard_is_refused(run, shard):
    with pytest.raises(SpecError, match="with i from 0 to n - 1"):
        run(stage(str), inputs=[1], shard=shard)


def test_what_cannot_be_divided_is_refused(run, inputs):
    with pytest.raises(SpecError, match="stage 'ExactDedup' has a barrier"):
        run(inputs(a=1), ExactDedup(), JsonlWriter("out"), shard=(0, 2))
    with pytest.raises(SpecError, match="inputs is a set"):
        run(stage(str), inputs={"a", "b"}, shard=(0, 2))
    assert os.listdir() == ["in"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ID": 1, "COUNT": 3}, "b.jsonl"),
        ({"ID": 3, "COUNT": 3, "MIN": 1, "MAX": 3, "STEP": 1}, "c.jsonl"),
        ({"ID": 15, "COUNT": 3, "MIN": 10, "MAX": 20, "STEP": 5}, "b.jsonl"),
        ({"ID": 1, "COUNT": 3, "MIN": 1, "MAX": 7, "STEP": 1}, "have gaps"),
        ({}, "sbatch --array"),
    ],
)
def test_the_command_takes_its_shard_from_slurm(inputs, put, names, monkeypatch, capsys, variables, expected):
    inputs(a=1, b=2, c=3)
    put("job.yaml", "stages: [{type: JsonlReader, path: in}, {type: JsonlWriter, path: out}]")
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    status = main(["run", "job.yaml", "--backend", "local", "--shard", "slurm"])
    assert expected in (capsys.readouterr().err if status else names())
    assert status == 2 or names() == [expected]
