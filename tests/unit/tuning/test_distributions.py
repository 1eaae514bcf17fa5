"""observe, and what the built-in filters record with it."""

import json
import math
import pickle

import numpy as np
import pytest

import curator_exec_stages as stages
from curator_exec import Distribution, Pipeline, StageError, observe, stage
from curator_exec._reporting.histogram import Histogram
from curator_exec_stages import DocumentBatch

PROSE = "The ferry to the island leaves at {} and is back with the mail by noon, as it has been for years."


def observed(step, inputs, **options):
    (stats,) = Pipeline("p", [step]).run(inputs, **options).stages.values()
    return stats.distributions


def test_values_are_merged_over_processes_in_bounded_memory():
    values = np.random.default_rng(0).lognormal(3, 2, 60_000)
    step = stage(lambda some: observe("size", some, minimum=1, maximum=500), num_workers=2)
    size = observed(
        step, np.array_split(np.sort(values), [10, 500, *range(600, 60_000, 3000)]), backend="multiprocess"
    )["size"]
    assert (size.count, size.min, size.max) == (len(values), values.min(), values.max())
    assert (size.below_minimum, size.above_maximum) == ((values < 1).sum(), (values > 500).sum())
    assert size.mean == pytest.approx(values.mean())
    for q in (0.01, 0.25, 0.5, 0.9, 0.99):
        assert abs((values <= size.quantile(q)).mean() - q) < 0.01
    assert len(pickle.dumps(size)) < 20_000


def test_few_values_are_exact_and_what_is_no_number_is_left_out():
    found = observed(
        stage(lambda values: observe("n", values)), [3, [1, None, math.nan], {2, math.inf}, np.float32(4), []]
    )["n"]
    assert [found.count, found.mean, *map(found.quantile, (0, 0.25, 0.5, 1))] == [4, 2.5, 1, 1, 2, 4]
    assert observed(stage(lambda _: observe("n", [None])), [1]) == {}
    with pytest.raises(StageError, match=r"observe\('n', \.\.\.\) takes a number"):
        observed(stage(lambda _: observe("n", "12")), [1])


def test_a_failed_attempt_does_not_count(tmp_path):
    @stage(retries=1, retry_backoff_s=0)
    def unlucky(n):
        observe("n", n)
        if not (marker := tmp_path / str(n)).exists():
            marker.touch()
            raise OSError("try again")

    assert observed(unlucky, [1, 2])["n"].count == 2


@pytest.mark.parametrize(
    ("step", "name", "values", "limits"),
    [
        (stages.WordCountFilter(5, 50), "words", (1, 6 * len(PROSE.split())), (5, 50)),
        (stages.GopherQualityFilter(), "words", (1, 6 * len(PROSE.split())), (50, 100_000)),
        (stages.GopherQualityFilter(min_words=1), "hash_ratio", (0, 0), (None, 0.1)),
        (stages.GopherRepetitionFilter(), "duplicate_lines", (0, 0), (None, 0.3)),
        (stages.FineWebFilter(), "punctuated_lines", (0, 1), (0.12, None)),
        (stages.C4Filter(), "sentences", (0, 6), (5, None)),
        (stages.FunctionScorer(len), "score", (4, 6 * len(PROSE) - 1), (None, None)),
    ],
)
def test_filters_record_what_they_measure_with_their_thresholds(step, name, values, limits):
    batch = DocumentBatch(
        [{"text": "Menu"}, {"text": "\n".join(map(PROSE.format, range(6)))}, {"text": None}]
    )
    found = observed(step, [batch])[name]
    assert (found.count, (found.min, found.max), (found.minimum, found.maximum)) == (2, values, limits)


def test_word_counts_are_sampled_in_a_large_corpus_but_drops_stay_exact(monkeypatch):
    monkeypatch.setattr("curator_exec_stages._filters.word_count._CHARS_COUNTED_IN_FULL", 500_000)
    lengths = np.random.default_rng(0).integers(0, 200, (10, 1000))
    batches = [DocumentBatch({"text": "a " * n} for n in some) for some in lengths]
    words = observed(stages.WordCountFilter(20), batches)["words"]
    assert (words.count, words.below_minimum) == (lengths.size, (lengths < 20).sum())
    assert abs(words.quantile(0.5) - 100) < 10


def test_the_json_report_has_them():
    observed(stage(lambda n: observe("n", n, minimum=2), name="s"), range(1, 101), report="r.json")
    with open("r.json") as file:
        found = json.load(file)["stages"]["s"]["distributions"]["n"]
    assert (found["count"], found["minimum"], found["below_minimum"], found["quantiles"]["0.9"]) == (
        100,
        2,
        1,
        90,
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_histogram_holds_every_value_and_splits_at_its_thresholds(seed):
    rng = np.random.default_rng(seed)
    size = rng.choice([1, 2, 30, 900])
    values = [
        *(rng.integers(0, 9, size), rng.lognormal(5, 2, size).round(), rng.random(size), np.zeros(size)),
        *(
            rng.normal(-1e9, 1e-3, size),
            rng.normal(0, 1e200, size),
            np.full(size, 0.3),
            rng.random(size) * 1e-12,
        ),
    ][seed % 8].tolist()
    low, high = sorted(rng.choice([*values, 0.3, 2.5, 1e6], 2).tolist())
    chart = Histogram(Distribution.of(values, low, high))
    assert sum(bar.size for bar in chart.bars) == len(values)
    assert sum(bar.size for bar in chart.bars if bar.is_kept) == sum(low <= value <= high for value in values)
    positions = [
        *chart.thresholds,
        *(at for at, _, _ in chart.ticks),
        *(b.left + b.width for b in chart.bars),
    ]
    assert all(0 <= at <= 1 + 1e-9 for at in positions)
