"""What all the whole-corpus stages promise, shown on one pipeline that has them all."""

import contextlib
import itertools
import json
import random
import re
from collections import Counter

import pytest

from curator_exec import Pipeline, SpecError, StageError, persistence
from curator_exec_stages import (
    DocumentBatch,
    GroupBy,
    Join,
    JsonlReader,
    LimitPerKey,
    Mix,
    Pack,
    ScoreFilter,
    Shuffle,
)
from curator_exec_stages._base.exchange.rounds import Job
from curator_exec_stages._base.exchange.stage import Advance

YAML = """
name: recipe
stages:
  - {type: JsonlReader, path: a.jsonl}
  - {type: Join, other: b.jsonl, on: site, how: inner}
  - {type: ScoreFilter, field: score, top: 0.9}
  - {type: LimitPerKey, field: site, n: 8, best: score}
  - {type: GroupBy, field: prompt, fn: "builtins:iter"}
  - {type: Mix, shares: {0: 0.7, 1: 0.3}, total: 300, size_field: tokens, max_epochs: 2}
  - {type: Shuffle}
  - {type: Pack, length: 8, method: best_fit}
"""


@pytest.fixture
def recipe(jsonl):
    rng = random.Random(0)
    rows = (
        {
            "site": rng.randrange(10),
            "prompt": rng.randrange(30),
            "score": rng.random(),
            "tokens": [n] * (n % 9 + 1),
        }
        for n in range(100)
    )
    data, table = jsonl("a.jsonl", *rows), jsonl("b.jsonl", *({"site": n, "source": n % 2} for n in range(9)))

    def make(batch_bytes=10**6, **options):
        stages = [
            JsonlReader(data, batch_bytes=batch_bytes),
            Join(table, "site", "inner", **options),
            ScoreFilter("score", top=0.9, **options),
            LimitPerKey("site", 8, best="score", **options),
            GroupBy("prompt", iter, **options),
            Mix({0: 0.7, 1: 0.3}, total=300, size_field="tokens", max_epochs=2, **options),
            Shuffle(**options),
            Pack(8, method="best_fit", **options),
        ]
        return Pipeline("recipe", stages)

    return make


def outcome(pipeline, backend="local", **options):
    return [(batch.name, batch.to_pylist()) for batch in pipeline.run(backend=backend, **options).outputs]


def test_a_pipeline_file_and_other_batches_give_the_same(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text(YAML)
    [(_, rows)] = expected = outcome(recipe())
    assert sum(len(row["tokens"]) for row in rows) == pytest.approx(300, abs=9)
    assert outcome(Pipeline.from_yaml("recipe.yaml")) == outcome(recipe(700)) == expected


@pytest.mark.slow
def test_work_files_and_a_checkpoint_in_an_object_store_give_the_same(recipe, s3):
    expected = outcome(recipe())
    assert outcome(recipe(4000, work_dir=s3.path)) == expected
    assert not list(s3.walk())
    assert outcome(recipe(), checkpoint_dir=s3.path) == expected
    assert outcome(recipe(), checkpoint_dir=s3.path) == expected


@pytest.mark.slow
def test_other_processes_give_the_same(recipe):
    assert outcome(recipe(4000), "multiprocess") == outcome(recipe())


@pytest.mark.slow
def test_a_run_stopped_in_any_round_resumes_there(recipe, shrink, monkeypatch, tmp_path):
    shrink(5000)
    jobs, run_job, regroup, calls = [], Job.run, Advance.regroup, itertools.count()
    monkeypatch.setattr(Job, "run", lambda job, store: jobs.append(job) or run_job(job, store))
    clean, all_jobs, resumed = outcome(recipe(2000)), len(jobs), None
    monkeypatch.setattr(Advance, "regroup", lambda *args: regroup(*args) if next(calls) % 2 else 1 / 0)
    while resumed is None:
        with contextlib.suppress(StageError):
            resumed = outcome(recipe(2000), checkpoint_dir=tmp_path / "state")
        assert len(jobs) <= 2 * all_jobs
    assert next(calls) > 10
    assert resumed == clean


@pytest.mark.parametrize("job_bytes", [5000, 10**7])
def test_what_is_stored_names_no_private_module(recipe, shrink, monkeypatch, tmp_path, job_bytes):
    shrink(job_bytes)
    stored, dumps = [], persistence.dumps
    monkeypatch.setattr(persistence, "dumps", lambda value: stored.append(dumps(value)) or stored[-1])
    outcome(recipe(3000), checkpoint_dir=tmp_path / "state")
    assert len(stored) > 50
    assert not set(re.findall(rb"curator_exec\w*\._[\w.]+.{0,30}", b"".join(stored)))


def test_every_row_that_a_stage_drops_is_written_with_its_line(recipe, tmp_path):
    result = recipe(2000).run(backend="local", write_dropped=tmp_path / "dropped")
    rows = [
        json.loads(line)
        for file in (tmp_path / "dropped").rglob("*.jsonl")
        for line in file.read_text().splitlines()
    ]
    counted = sum((Counter(stats.drops) for stats in result.stages.values()), Counter())
    assert Counter(row["drop_reason"] for row in rows) == counted
    assert counted.keys() == {"no_match", "not_in_top", "over_limit", "not_sampled"}
    assert all(row["drop_source"].endswith(f"a.jsonl, line {row['tokens'][0] + 1}") for row in rows)


def test_a_preview_shows_what_each_stage_drops(recipe, capsys):
    recipe().preview(rows=100)
    shown = capsys.readouterr().out
    assert all(reason in shown for reason in ("no_match", "not_in_top", "over_limit", "not_sampled"))


@pytest.mark.parametrize(
    "stage", [ScoreFilter("a", top=0.5), GroupBy("a", iter), Pack(2), LimitPerKey("a", 1, "b")]
)
def test_no_rows_are_no_error(stage):
    assert not any(Pipeline("test", [stage]).run([DocumentBatch([])], backend="local").outputs)


async def later(rows):
    return rows


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: ScoreFilter("a"), "give min_score, max_score or top"),
        (lambda: ScoreFilter("a", top=20), "top=20: use a share above 0 and up to 1"),
        (lambda: ScoreFilter("a", 2, 1), "so no row would stay"),
        (lambda: LimitPerKey("a", 1, best=True), "best=True: use the name of a field"),
        (lambda: GroupBy("a", later), "use a function that is not async"),
        (lambda: GroupBy("a", "no_such:thing"), 'Use "module:function"'),
        (lambda: Join(3, "a"), "other=3: use a path"),
        (lambda: Join("b", "a", "outer"), 'use "left" or "inner" or "anti"'),
        (lambda: Join("b", "a", other_on=["a", "b"]), "name as many fields"),
        (lambda: Mix({"a": 70, "b": 30}), "shares that add up to 1"),
        (lambda: Mix({"a": 1}, total=0), "total=0: use a number above 0"),
        (lambda: Pack(0), "length=0: use a whole number"),
        (lambda: Pack(8, method="first_fit"), 'use "concat" or "best_fit"'),
    ],
)
def test_bad_arguments_are_refused_at_once(make, problem):
    with pytest.raises(SpecError, match=re.escape(problem)):
        make()
