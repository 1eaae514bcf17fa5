"""ScoreFilter, and LimitPerKey with best."""

import math
import random
from decimal import Decimal
from fractions import Fraction

import pytest

from curator_exec import Pipeline, StageError
from curator_exec_stages import DocumentBatch, JsonlReader, LimitPerKey, ScoreFilter

ODD_SCORES = [
    0,
    -0.0,
    1,
    1.0,
    -1.5,
    5e-324,
    math.inf,
    -math.inf,
    2**60,
    2**60 + 1,
    float(2**60),
    -(2**60) - 1,
]


def scored(rng, size=200):
    draw = rng.choice([rng.random, lambda: rng.randrange(3), lambda: rng.choice(ODD_SCORES)])
    keys = [None, "hot", "hot", "hot", "hot", *range(3)]
    return [{"id": n, "key": rng.choice(keys), "m": {"score": draw()}} for n in range(size)]


def best_first(rows):
    return sorted(rows, key=lambda row: -row["m"]["score"])


def ids(stage, scores):
    batch = DocumentBatch({"id": n, "score": score} for n, score in enumerate(scores))
    return Pipeline("test", [stage]).run([batch], backend="local").outputs[0].column("id")


@pytest.mark.parametrize("seed", range(10))
def test_top_equals_sorting(through, seed):
    rows = scored(rng := random.Random(seed))
    top, least = rng.choice(["0.2", "0.001", "0.555", "1"]), rng.choice([None, None, 0.5])
    best = best_first(rows)[: math.ceil(Fraction(top) * len(rows))]
    expected = [row for row in rows if row in best and (least is None or row["m"]["score"] >= least)]
    found = through(ScoreFilter("m.score", min_score=least, top=float(top)), rows, rng, (800, 10**7))
    assert found.rows == expected
    assert found.drops.total() == len(rows) - len(expected)


@pytest.mark.parametrize("seed", range(10))
def test_the_best_of_each_key_equal_sorting(through, seed):
    rows = scored(rng := random.Random(seed))
    n = rng.choice([1, 3, 60])
    best = {key: best_first(row for row in rows if row["key"] == key)[:n] for key in ("hot", 0, 1, 2)}
    expected = [row for row in rows if row["key"] is None or row in best[row["key"]]]
    found = through(LimitPerKey("key", n, best="m.score"), rows, rng)
    assert (found.rows, found.drops["over_limit"]) == (expected, len(rows) - len(expected))


@pytest.mark.parametrize(
    ("top", "size", "kept"), [(0.2, 15, 3), (0.07, 100, 7), (5 / 6, 6, 5), (1e-15, 3, 1)]
)
def test_a_share_is_rounded_up_without_the_error_of_a_float(top, size, kept):
    assert ids(ScoreFilter("score", top=top), [1] * size) == list(range(kept))


def test_bounds_are_inclusive_and_need_no_barrier():
    stage = ScoreFilter("score", 0.1, 2)
    assert ids(stage, [0, Decimal("0.1"), 2, 2.5]) == [1, 2]
    result = Pipeline("test", [stage]).run([DocumentBatch({"score": n} for n in range(5))], backend="local")
    assert {name: dict(stats.drops) for name, stats in result.stages.items()} == {
        "ScoreFilter": {"below_min_score": 1, "above_max_score": 2}
    }


@pytest.mark.parametrize("rule", [{"top": 0.5}, {"min_score": 2}])
def test_rows_without_a_score_may_be_dropped_or_kept(rule):
    scores = [None, 1, math.nan, 2]
    assert ids(ScoreFilter("score", **rule, on_missing="drop"), scores) == [3]
    assert ids(ScoreFilter("score", **rule, on_missing="keep"), scores) == [0, 2, 3]
    with pytest.raises(StageError, match="no row has the field 'scroe'"):
        ids(ScoreFilter("scroe", **rule, on_missing="keep"), scores)


@pytest.mark.parametrize("stage", [ScoreFilter("s", 1), ScoreFilter("s", top=0.5), LimitPerKey("k", 1, "s")])
@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({}, "lacks the field 's'"),
        ({"s": None}, "is null"),
        ({"s": "3"}, "holds str"),
        ({"s": True}, "holds bool"),
    ],
)
def test_a_row_without_a_number_is_named(jsonl, stage, row, fault):
    data = jsonl("a.jsonl", {"k": 1, "s": 1}, {"k": 1, **row})
    with pytest.raises(StageError, match=rf"a\.jsonl, line 2: .*{fault}"):
        Pipeline("test", [JsonlReader(data), stage]).run(backend="local")
