"""What the exchange promises at scale, shown with jobs of a few kilobytes."""

import math
import pickle
import random

import numpy as np
import pytest

from curator_exec import Pipeline, storage
from curator_exec_stages import (
    DocumentBatch,
    ExactDedup,
    FuzzyDedup,
    GroupBy,
    LimitPerKey,
    Mix,
    Reshard,
    ScoreFilter,
    Shuffle,
)
from curator_exec_stages._base.exchange import rounds, runs, sorting
from curator_exec_stages._base.exchange.regrouping import regroup
from curator_exec_stages._base.exchange.runs import Table
from curator_exec_stages._base.exchange.shares import flat
from curator_exec_stages._base.exchange.stage import Advance, Start
from curator_exec_stages._base.exchange.store import Store

STAGES = {
    "exact": lambda **options: ExactDedup(**options),
    "fuzzy": lambda **options: FuzzyDedup(0.9, **options),
    "limit": lambda **options: LimitPerKey("text", 1, **options),
    "shuffle": lambda **options: Shuffle(**options),
    "reshard": lambda **options: Reshard(15, **options),
    "group": lambda **options: GroupBy("text", lambda rows: rows[0], **options),
    "top": lambda **options: ScoreFilter("score", top=1, **options),
    "mix": lambda **options: Mix({1: 1}, by="score", **options),
}


def corpus(batches, rows=20, hot=0.0):
    """A third of the rows copy a row from anywhere before them, and a share `hot` have one text."""
    rng, texts = random.Random(0), []
    for _ in range(batches * rows):
        new = " ".join(f"w{rng.getrandbits(30)}" for _ in range(8))
        texts.append(
            "hot" if rng.random() < hot else rng.choice(texts) if texts and rng.random() < 1 / 3 else new
        )
    return [
        DocumentBatch({"text": text, "score": 1} for text in texts[at : at + rows])
        for at in range(0, len(texts), rows)
    ]


def texts_of(batches):
    return [text for batch in batches for text in batch.column("text")]


def check_rows(kind, inputs, outputs):
    given, got = texts_of(inputs), texts_of(outputs)
    if kind == "shuffle":
        assert sorted(got) == sorted(given)
    else:
        assert got == (given if kind in ("reshard", "top", "mix") else list(dict.fromkeys(given)))


@pytest.mark.parametrize("seed", range(12))
def test_every_record_reaches_its_range_once_and_in_order(tmp_path, shrink, seed):
    rng, store = np.random.default_rng(seed), Store(storage.locate(tmp_path))
    shrink(rng.choice([1000, 5000, 10**6]).item(), fan_bits=seed % 3 + 1)
    bits, size = seed % 7, 600
    keys = rng.integers(2**64, size=size, dtype=np.uint64)
    keys[rng.random(size) < seed % 2 / 2] = keys[0]
    pieces = np.split(np.arange(size), np.sort(rng.integers(size, size=rng.integers(30))))
    written = flat(runs.write_run(store, Table.of(key=keys[rows], row=rows)) for rows in pieces)
    shares = rounds.run_here(store, regroup, written, bits)
    found = []
    for prefix, share in shares.items():
        records = [record for table in runs.read_share(store, share) for record in table.fields.tolist()]
        assert all(key >> (64 - bits) == prefix for key, _ in records)
        found += sorted(records, key=lambda record: record[0])
    assert found == sorted(zip(keys.tolist(), range(size), strict=True))


@pytest.mark.parametrize("seed", range(6))
def test_a_share_of_any_size_is_read_in_order_and_in_bounded_pieces(tmp_path, shrink, seed):
    rng, store, size = np.random.default_rng(seed), Store(storage.locate(tmp_path)), 3000
    shrink(limit := [4000, 20_000, 10**6][seed % 3])
    keys, others = rng.integers([2, 50][seed % 2], size=size, dtype=np.uint64), rng.integers(3, size=size)
    table = Table.of(list(range(size)), key=keys, other=others, row=np.arange(size))
    written = flat(runs.write_run(store, table.take(at)) for at in np.split(rng.permutation(size), 30))
    (share,) = rounds.run_here(store, regroup, written, 0).values()
    pieces = list(sorting.ranked(sorting.read_sorted(store, share, "other"), "other"))
    expected, members = [], {}
    for key, other, row in sorted(table.fields.tolist()):
        members.setdefault((key, other), []).append(row)
        expected.append((row, len(members[key, other]) - 1, members[key, other][0]))
    assert [found for t, *numbers in pieces for found in zip(t.values, *numbers, strict=True)] == expected
    assert max(piece.table.fields.nbytes for piece in pieces) < 2 * limit


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["exact", "fuzzy", "limit", "shuffle", "reshard", "mix"])
def test_requests_grow_no_faster_than_n_log_n(kind, shrink, monkeypatch):
    """A job takes about four batches, and a merge eight files. Reads of every file by every job would fail."""
    shrink({"fuzzy": 12_000, "shuffle": 3000}.get(kind, 4000), fan_bits=3)
    requests = []

    def counted(call):
        return lambda *args, **options: requests.append(None) or call(*args, **options)

    for method in ("_exactly", "write"):
        monkeypatch.setattr(Store, method, counted(getattr(Store, method)))
    counts = {}
    for batches in (3, 30, 300):
        requests.clear()
        inputs = corpus(batches, rows=4)
        check_rows(kind, inputs, Pipeline("test", [STAGES[kind]()]).run(inputs, backend="local").outputs)
        counts[batches] = len(requests) / (batches * math.log(batches))
    assert 0 < counts[300] < 1.25 * max(counts[3], counts[30])


@pytest.mark.parametrize("kind", ["exact", "fuzzy", "limit"])
def test_a_key_with_half_of_all_rows_is_read_in_pieces(kind, shrink, monkeypatch):
    shrink(limit := 40_000 if kind == "fuzzy" else 4000)
    read, held = runs._read_extents, []

    def measured(store, extents):
        held.append(sum(extent.size for _, extent in extents))
        return read(store, extents)

    monkeypatch.setattr(runs, "_read_extents", measured)
    inputs = corpus(20, rows=50, hot=0.5)
    check_rows(kind, inputs, Pipeline("test", [STAGES[kind]()]).run(inputs, backend="local").outputs)
    assert limit / 2 < max(held) < 2 * limit


@pytest.mark.parametrize("kind", ["exact", "fuzzy", "limit", "shuffle", "group", "top", "mix"])
def test_what_the_driver_handles_does_not_grow_with_the_rows(kind, shrink, monkeypatch, tmp_path):
    handled = []
    for barrier in (Start, Advance):

        def measured(self, tasks, _regroup=barrier.regroup):
            outputs = _regroup(self, tasks)
            handled.append(len(pickle.dumps([tasks, outputs])))
            return outputs

        monkeypatch.setattr(barrier, "regroup", measured)
    options = {"removed_path": tmp_path / "removed.jsonl"} if kind in ("exact", "fuzzy") else {}
    most = []
    for rows in (10, 500):
        handled.clear()
        shrink(rows * (2000 if kind == "fuzzy" else 200), fan_bits=6)
        Pipeline("test", [STAGES[kind](**options)]).run(corpus(4, rows), backend="local")
        most.append(max(handled))
    assert most[1] < 2 * most[0]
