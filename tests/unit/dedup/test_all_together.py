"""One pipeline with every dedup stage, run in each of the ways that must not change its rows."""

import itertools
import json
import random
import re

import pytest

from curator_exec import Pipeline, StageError, persistence
from curator_exec_stages import ExactDedup, FuzzyDedup, JsonlReader, LineDedup, SemanticDedup, SubstringDedup
from curator_exec_stages._base.exchange.stage import Advance

pytest.importorskip("faiss")

REASONS = (
    "exact_duplicate",
    "near_duplicate",
    "only_repeated_lines",
    "only_repeated_words",
    "semantic_duplicate",
)


@pytest.fixture
def pipeline(kit, tmp_path):
    rng, indexes = random.Random(0), itertools.count()
    texts = [f"{kit.text(n, 12)}\n{kit.text(n % 5, 4)} {n % 2}" for n in range(10, 40)]
    texts += [
        texts[0],
        f"{texts[1]} more",
        texts[2].split("\n")[0],
        kit.text(13, 8),
        f"A {kit.text(14, 9)} b",
    ]
    vectors = [[rng.gauss(0, 1) for _ in range(3)] for _ in texts]
    lines = (
        json.dumps({"text": text, "embedding": vector}) for text, vector in zip(texts, vectors, strict=True)
    )
    (tmp_path / "a.jsonl").write_text("\n".join(lines))

    def make(batch_bytes=10**6, folder=tmp_path, **options):
        stages = [
            JsonlReader(tmp_path / "a.jsonl", batch_bytes=batch_bytes),
            ExactDedup(**options),
            FuzzyDedup(index=f"{folder}/index{next(indexes)}", **options),
            LineDedup(**options),
            SubstringDedup(6, **options),
            SemanticDedup(**options),
        ]
        return Pipeline("all", stages)

    return make


def rows_of(pipeline, backend="local", **options):
    return [row for batch in pipeline.run(backend=backend, **options).outputs for row in batch]


def test_a_preview_shows_each_reason(pipeline, capsys):
    pipeline().preview()
    assert set(re.findall("|".join(REASONS), capsys.readouterr().out)) == set(REASONS)


def test_kept_and_dropped_rows_are_the_input(pipeline, kit, tmp_path):
    kept = rows_of(pipeline(), write_dropped=tmp_path / "dropped")
    dropped = [row for file in tmp_path.glob("dropped/**/*.jsonl") for row in kit.read(file)]
    given = kit.read(tmp_path / "a.jsonl")
    assert sorted(row["embedding"] for row in kept + dropped) == sorted(row["embedding"] for row in given)
    values = {row["drop_reason"]: row["drop_value"] for row in dropped}
    assert values["exact_duplicate"] == f"similarity 1.00 to {tmp_path}/a.jsonl, line 1"
    assert values["semantic_duplicate"].startswith("similarity 0.9")


@pytest.mark.slow
def test_other_processes_and_batches_give_the_same(pipeline):
    assert rows_of(pipeline(2000), "multiprocess") == rows_of(pipeline())


@pytest.mark.slow
def test_an_object_store_gives_the_same(pipeline, s3):
    on_s3 = pipeline(folder=s3.path, work_dir=f"{s3.path}/work")
    assert rows_of(on_s3) == rows_of(on_s3) == rows_of(pipeline())


@pytest.mark.slow
def test_a_run_stopped_in_any_round_resumes_and_stores_no_private_name(
    pipeline, shrink, monkeypatch, tmp_path
):
    monkeypatch.setattr("curator_exec_stages._dedup.clusters._ROWS_PER_CLUSTER", 1)
    clean, stopped, resumed = rows_of(pipeline()), pipeline(3000), None
    shrink(500, fan_bits=3)
    stored, dumps, regroup, calls = [], persistence.dumps, Advance.regroup, itertools.count()
    monkeypatch.setattr(persistence, "dumps", lambda value: stored.append(dumps(value)) or stored[-1])
    monkeypatch.setattr(Advance, "regroup", lambda *args: regroup(*args) if next(calls) % 2 else 1 / 0)
    while resumed is None:
        try:
            resumed = rows_of(stopped, checkpoint_dir=tmp_path / "state")
        except StageError as error:
            if not isinstance(error.__cause__, ZeroDivisionError):
                raise
    assert (resumed, next(calls) > 20) == (clean, True)
    assert not set(re.findall(rb"curator_exec\w*\._[\w.]+.{0,30}", b"".join(stored)))
