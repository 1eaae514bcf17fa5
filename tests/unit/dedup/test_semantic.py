import json

import numpy as np
import pytest

from curator_exec import Pipeline, StageError
from curator_exec_stages import DocumentBatch, JsonlReader, SemanticDedup

pytest.importorskip("faiss")


@pytest.fixture
def small_clusters(monkeypatch):
    """A thousand rows then take the path of a million."""
    for name, value in {"_ROWS_PER_CLUSTER": 20, "_BLOCK": 16, "_MATCHED_HELD": 32}.items():
        monkeypatch.setattr(f"curator_exec_stages._dedup.clusters.{name}", value)


def survivors(vectors, dedup, size=500):
    rows = [{"id": n, "embedding": vector} for n, vector in enumerate(vectors)]
    batches = [DocumentBatch(rows[at : at + size]) for at in range(0, len(rows), size)]
    result = Pipeline("test", [dedup]).run(batches, backend="local")
    return [n for batch in result.outputs for n in batch.column("id")]


def with_neighbours(seed, count, width=33):
    """Vectors of any length that lean one way. A third have a cosine of about 0.9 to 1 with another."""
    rng = np.random.default_rng(seed)
    first = rng.normal(seed % 2, 1, (2 * count // 3, width))
    near = first[: count // 3] + rng.normal(size=(count // 3, width)) * rng.uniform(0, 0.6, (count // 3, 1))
    return rng.permutation(np.vstack([first, near]) * rng.uniform(0.01, 99, (count, 1))).astype(np.float32)


def brute_force(vectors, threshold):
    units = vectors / np.linalg.norm(vectors.astype(float), axis=1, keepdims=True)
    return np.flatnonzero(np.tril(units @ units.T, -1).max(axis=1) < threshold).tolist()


@pytest.mark.parametrize(("seed", "threshold"), [(0, 0.95), (1, 0.99), (2, 0.5)])
def test_few_rows_are_all_compared(seed, threshold):
    vectors = with_neighbours(seed, 600)
    assert survivors(vectors.tolist(), SemanticDedup(threshold=threshold)) == brute_force(vectors, threshold)


@pytest.mark.parametrize("seed", range(2))
def test_clusters_find_nearly_all_of_brute_force_and_nothing_else(small_clusters, seed):
    vectors = with_neighbours(seed, 1500)
    kept, due = survivors(vectors.tolist(), SemanticDedup()), brute_force(vectors, 0.95)
    assert set(kept) >= set(due)
    assert len(vectors) - len(kept) >= 0.97 * (len(vectors) - len(due)) > 200


@pytest.mark.parametrize(("threshold", "probes"), [(0.99, range(2, 5)), (0.8, range(6, 30))])
def test_clusters_are_of_equal_size_and_a_lower_threshold_takes_more_of_them(threshold, probes):
    from curator_exec_stages._dedup import centres

    rng = np.random.default_rng(0)
    topics = rng.normal(1, 1, (50, 100))[rng.zipf(1.3, 6000) % 50]
    points, others, new = np.split(centres.rounded(topics + rng.normal(size=topics.shape)), [800, 1600])
    found = centres.fit(points, others, 100)
    sizes = np.bincount(centres.nearest_centres(new, found, centres.USUAL_PROBES).ravel())
    assert sizes.max() < 2.5 * sizes.mean()
    assert centres.probes_needed(others, found, threshold) in probes


def test_batches_and_jobs_change_nothing_when_half_of_all_rows_are_equal(small_clusters, shrink, tmp_path):
    vectors, dedup = with_neighbours(0, 900), SemanticDedup(removed_path=tmp_path / "removed.jsonl")
    vectors[::2] = vectors[0]

    def outcome(size):
        kept = survivors(vectors.tolist(), dedup, size)
        lines = map(json.loads, (tmp_path / "removed.jsonl").read_text().splitlines())
        return kept, [(line["matched_id"], line["kept_id"], line["similarity"]) for line in lines]

    kept, record = outcome(900)
    assert [n for n in kept if n % 2 == 0] == [0]
    shrink(40_000)
    assert outcome(47) == (kept, record)


def test_the_threshold_is_exact_and_rows_without_a_direction_stay():
    vectors = [[1, 0], [0.5, 0], [3, 4], None, [], [0, 0], [0, 0], [-1, 0]]
    assert survivors(vectors, SemanticDedup(threshold=0.6), 2) == [0, 3, 4, 5, 6, 7]
    assert survivors(vectors, SemanticDedup(threshold=0.6001)) == [0, 2, 3, 4, 5, 6, 7]
    assert survivors([[0.1, 0.2, 0.7]] * 3, SemanticDedup(threshold=1)) == [0]
    assert survivors([None], SemanticDedup()) == [0]


def test_a_reference_set_counts_as_earlier(tmp_path):
    (tmp_path / "old.jsonl").write_text('{"embedding": [1, 0]}\n' * 2)
    assert survivors([[0, 1], [1, 0.01]], SemanticDedup(reference=tmp_path / "old.jsonl")) == [0]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (['{"v": [1, 2]}', '{"v": "text"}'], r"b\.jsonl, line 2"),
        (
            ['{"v": [1, 2]}', '{"v": [1, null]}'],
            r"b\.jsonl, line 2: the field 'v' must hold a list of numbers",
        ),
        (['{"v": [1, 2]}', '{"v": [1, 1e39]}'], r"b\.jsonl, line 2: the field 'v' holds 1e\+39"),
        (['{"v": [1, 2]}', '{"v": [1]}'], r"b\.jsonl, line 2: the field 'v' has 1 numbers, but .* line 1"),
        (
            ['{"v": null}', '{"v": [1, 2, 3]}'],
            r"b\.jsonl, line 2: .* has 3 numbers, but it has 2 in .*a\.jsonl",
        ),
        (['{"vector": [1, 2]}'], r"b\.jsonl: no row has the field 'v'"),
    ],
)
def test_bad_rows_are_named(lines, message, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"v": [2, 1]}')
    (tmp_path / "b.jsonl").write_text("\n".join(lines))
    with pytest.raises(StageError, match=message):
        Pipeline("test", [JsonlReader(tmp_path), SemanticDedup("v")]).run(backend="local")
