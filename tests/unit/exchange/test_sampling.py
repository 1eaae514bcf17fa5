"""LimitPerKey, Split, Shuffle and Reshard."""

import datetime
import re
from collections import Counter

import pyarrow as pa
import pytest

from curator_exec import Pipeline, SpecError, StageError, storage
from curator_exec_stages import DocumentBatch, JsonlReader, JsonlWriter, LimitPerKey, Reshard, Shuffle, Split
from curator_exec_stages._base.exchange import rounds
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._sampling import permuting

HALVES = {"a": 0.5, "b": 0.5}


def run(stages, inputs=None):
    return Pipeline("test", stages).run(inputs, backend="local")


def batched(rows, size):
    return [DocumentBatch(rows[at : at + size]) for at in range(0, len(rows), size)]


def numbered(count, size):
    return batched([{"id": n} for n in range(count)], size)


def ids(result):
    return [n for batch in result.outputs for n in batch.column("id")]


@pytest.mark.parametrize(("size", "job_bytes"), [(500, 10**6), (7, 10**6), (40, 2000)])
def test_a_limit_keeps_the_first_rows_of_each_value(shrink, size, job_bytes):
    shrink(job_bytes)
    values = [None, "", 1, "1", [1], {"a": 1}, "hot", "hot", "hot"]
    rows = [{"id": n, "m": {"key": values[n % 9] if n % 4 else n + 2}} for n in range(300)]
    seen, expected = Counter(), []
    for row in rows:
        seen[repr(key := row["m"]["key"])] += 1
        if key is None or seen[repr(key)] <= 10:
            expected.append(row["id"])
    result = run([LimitPerKey("m.key", 10)], batched(rows, size))
    assert ids(result) == expected
    assert dict(result.stages["LimitPerKey"].drops) == {"over_limit": 300 - len(expected)}
    assert result.stages["LimitPerKey.index"].metrics["rows_without_key"] == seen["None"]


def test_a_limit_may_be_on_several_fields():
    rows = [{"id": n, "a": n % 2, "b": n % 3} for n in range(20)]
    assert ids(run([LimitPerKey(["a", "b"], 2)], batched(rows, 3))) == list(range(12))


@pytest.mark.parametrize("stage", [LimitPerKey(["id", "membr"], 1), Split(HALVES, by="membr")])
def test_a_field_that_no_row_has_is_an_error(stage):
    with pytest.raises(StageError, match=r"no row has the field 'membr'.*Did you mean 'member'"):
        run([stage], batched([{"id": 0}, {"id": 1, "member": 1}], 1))
    assert ids(run([stage], batched([{"id": 0}, {"id": 1, "membr": 1}], 1))) == [0, 1]


def splits(stage, values):
    return stage.process(DocumentBatch({"text": value} for value in values)).column("split")


def test_a_split_has_its_fractions_and_keeps_equal_values_together():
    texts = [f"text {n}" for n in range(10_000)]
    found = splits(Split({"train": 0.9, "never": 0, "val": 0.07, "test": 0.03}), texts)
    assert Counter(found) == pytest.approx({"train": 9000, "val": 700, "test": 300}, abs=90)
    assert splits(Split({"test": 0.03, "val": 0.07, "train": 0.9}), texts[::-2]) == found[::-2]
    both = Counter(zip(splits(Split(HALVES), texts), splits(Split(HALVES, seed=1), texts), strict=True))
    assert list(both.values()) == pytest.approx([2500] * 4, abs=150)


def test_splits_and_shuffles_are_the_same_in_every_release():
    assert "".join(splits(Split(HALVES), [*"abcdefgh", None, 1, [1], {"a": 1.5}])) == "babaaabbabab"
    assert ids(run([Shuffle()], numbered(10, 4))) == [7, 8, 2, 9, 0, 4, 6, 5, 3, 1]


def test_a_shuffle_depends_on_the_seed_and_the_order_alone(shrink, monkeypatch):
    order = ids(run([Shuffle(3)], numbered(400, 400)))
    assert sorted(order) == list(range(400)) != order
    assert ids(run([Shuffle(4)], numbered(400, 400))) != order
    assert ids(run([Shuffle(3)], [DocumentBatch([]), *numbered(400, 9)])) == order
    shrink(5000)
    monkeypatch.setattr(permuting, "BATCH_BYTES", 1500)
    result = run([Shuffle(3)], numbered(400, 20))
    assert ids(result) == order
    names = [batch.name for batch in result.outputs]
    assert len(names) > 50
    assert names == sorted(set(names))
    assert result.stages["Shuffle"].rows_in == result.stages["Shuffle"].rows_out == 400


@pytest.mark.slow
def test_every_order_is_equally_likely(tmp_path, shrink):
    shrink(10**6, fan_bits=1)
    store = Store(storage.locate(tmp_path))
    parts = [Shuffle()._index(store, batch) for batch in numbered(3, 3)]

    def order(seed):
        (task,) = rounds.run_here(store, permuting.permute, parts, seed)
        return tuple(next(permuting.sorted_batches(store, task)).column("id"))

    assert list(Counter(map(order, range(420))).values()) == pytest.approx([70] * 6, abs=25)


@pytest.mark.parametrize("stage", [Shuffle(), Reshard(7), Reshard(megabytes=0.0005)])
def test_rows_keep_their_bytes_and_their_line_numbers(tmp_path, shrink, stage):
    shrink(2000)
    lines = [b'{"id":%d,  "n": 1.10, "s": "\\u006f \\ud800"}' % n for n in range(60)]
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(lines))
    reader = JsonlReader(tmp_path / "a.jsonl", batch_bytes=300)
    for batch in run([reader, stage]).outputs:
        places = [batch.locate(row) for row in range(len(batch))]
        assert places == [f"{tmp_path / 'a.jsonl'}, line {n + 1}" for n in batch.column("id")]
    run([reader, stage, JsonlWriter(tmp_path / "out")])
    written = [line for file in (tmp_path / "out").glob("*.jsonl") for line in file.read_bytes().splitlines()]
    assert sorted(written) == sorted(lines)


@pytest.mark.parametrize("stage", [Shuffle(), Reshard(5), Reshard(megabytes=0.0002)])
def test_rows_keep_their_types_and_their_own_fields(shrink, stage):
    shrink(1500)
    schema = pa.schema({"id": pa.int16(), "day": pa.date32(), "blob": pa.binary()})
    rows = [{"id": n, "day": datetime.date(2020, 1, n + 1), "blob": b"\xff"} for n in range(20)]
    tables = [DocumentBatch(pa.Table.from_pylist(rows[at : at + 4], schema)) for at in range(0, 20, 4)]
    assert {batch.to_arrow().schema for batch in run([stage], tables).outputs} == {schema}
    others = [
        DocumentBatch([{"id": 20, "x": [1]}, {"id": 21}]),
        DocumentBatch(pa.table({"id": [22], "x": ["a"]})),
    ]
    mixed = [*tables, *others, DocumentBatch([{"id": 23}]).with_column("added", [1.5])]
    found = DocumentBatch.concat(run([stage, Shuffle(1)], mixed).outputs).to_pylist()
    assert sorted(found, key=lambda row: row["id"]) == DocumentBatch.concat(mixed).to_pylist()


@pytest.mark.parametrize("size", [1, 10, 11, 100])
def test_shards_are_equal_but_for_the_last(size):
    result = run([Reshard(10)], [DocumentBatch([]), *numbered(35, size), DocumentBatch([])])
    assert [(batch.name, len(batch)) for batch in result.outputs] == [
        *((f"part-0000{n}", 10) for n in range(3)),
        ("part-00003", 5),
    ]
    assert ids(result) == list(range(35))
    assert [len(batch) for batch in run([Reshard(10)], numbered(20, size)).outputs] == [10, 10]


def test_shards_by_size_are_within_one_row_of_it(tmp_path):
    rows = [{"id": n, "text": "é" * (n * 7 % 40)} for n in range(200)]

    def files(size):
        run([Reshard(megabytes=0.002), JsonlWriter(tmp_path, mode="overwrite")], batched(rows, size))
        return {file.name: file.read_bytes() for file in sorted(tmp_path.glob("*.jsonl"))}

    *full, last = sizes = list(map(len, files(13).values()))
    assert full == pytest.approx([2000] * 5, abs=100)
    assert 0 < last <= 2100
    assert files(200) == files(13)
    assert sum(sizes) == sum(len(f'{{"id":{r["id"]},"text":"{r["text"]}"}}\n'.encode()) for r in rows)


def test_a_row_that_is_longer_than_a_shard_is_passed_on_once():
    rows = [{"id": n, "text": "x" * length} for n, length in enumerate([1, 500, 1, 1, 500])]
    outputs = run([Reshard(megabytes=0.0001)], batched(rows, 2)).outputs
    assert [batch.column("id") for batch in outputs] == [[0, 1], [2, 3, 4]]


@pytest.mark.parametrize("stage", [LimitPerKey("id", 1), Shuffle(), Reshard(1), Split(HALVES)])
def test_no_rows_are_no_error(stage):
    assert not ids(run([stage], [DocumentBatch([])]))
    assert not ids(run([stage], []))
    with pytest.raises(StageError, match="expected a DocumentBatch, not str"):
        run([stage], ["text"])


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: LimitPerKey("a", 0), "n=0: use a whole number of 1 or more"),
        (lambda: LimitPerKey([], 1), "field=[]: use the name or path of a field"),
        (lambda: Shuffle("1"), "seed='1': use a whole number"),
        (lambda: Shuffle(work_dir=""), "work_dir='': use a folder or an object-store URL"),
        (lambda: Reshard(), "use exactly one of them"),
        (lambda: Reshard(1, 1), "use exactly one of them"),
        (lambda: Reshard(megabytes=0), "megabytes=0: use a number above 0"),
        (lambda: Split({"a": 99, "b": 1}), "fractions that add up to 1"),
        (lambda: Split({"a": 0.5, "b": 0.4}), "fractions that add up to 1"),
        (lambda: Split({}), "fractions that add up to 1"),
        (lambda: Split(HALVES, by="split"), "would overwrite by"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, problem):
    with pytest.raises(SpecError, match=re.escape(problem)):
        make()
