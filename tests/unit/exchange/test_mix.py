import random
from collections import Counter

import pyarrow as pa
import pytest

from curator_exec import Pipeline, StageError
from curator_exec_stages import DocumentBatch, JsonlReader, Mix

SHARES = {"web": 0.6, "news": 0.3, "books": 0.1}


def corpus(rng, size=200):
    sources = ["web"] * 6 + ["news", "books", "books", "spam"]
    return [
        {"id": n, "source": rng.choice(sources), "tokens": [0] * rng.randrange(1, 30), "hours": rng.random()}
        for n in range(size)
    ]


def run(stage, *batches):
    return DocumentBatch.concat(Pipeline("test", [stage]).run(batches, backend="local").outputs)


@pytest.mark.parametrize("seed", range(9))
def test_each_source_has_its_share_to_within_a_row_however_rows_are_batched(through, seed):
    rows, field = corpus(rng := random.Random(seed)), [None, "tokens", "hours"][seed % 3]
    size = {None: lambda row: 1, "tokens": lambda row: len(row["tokens"]), "hours": lambda row: row["hours"]}[
        field
    ]
    total = int(sum(map(size, rows)) * rng.choice([0.1, 0.7, 2]))
    stage = Mix(SHARES, total=total, size_field=field, max_epochs=20, seed=seed)
    found = through(stage, rows, rng, (800, 3000))
    copies = Counter(row["id"] for row in found.rows)
    assert found.rows == [row for row in rows for _ in range(copies[row["id"]])]
    for source, share in {**SHARES, "spam": 0}.items():
        own = [row for row in rows if row["source"] == source]
        taken = sum(size(row) * copies[row["id"]] for row in own)
        assert abs(taken - share * total) < max(map(size, own))
        assert taken == pytest.approx(found.metrics.get(f"size_of_{source}", 0))
        assert max(copies[row["id"]] for row in own) - min(copies[row["id"]] for row in own) <= 1
    assert field or len(found.rows) == total
    spam = sum(row["source"] == "spam" for row in rows)
    assert found.drops == Counter(not_in_mix=spam, not_sampled=len(rows) - len(copies) - spam)
    assert run(stage, DocumentBatch(rows)).to_pylist() == found.rows


def test_a_sample_is_spread_over_its_source_and_follows_the_seed():
    batch = DocumentBatch({"id": n, "source": n % 2} for n in range(2000))
    first, second = (run(Mix({0: 0.5, 1: 0.5}, total=1000, seed=seed), batch).column("id") for seed in (0, 1))
    assert list(Counter(n // 500 for n in first).values()) == pytest.approx([250] * 4, abs=40)
    assert len({*first} & {*second}) == pytest.approx(500, abs=50)
    assert run(Mix({"1": 0.5, "0": 0.5}, total=1000), batch).column("id") == first
    assert first[:6] == [4, 5, 9, 15, 16, 22]  # In every release.


def test_without_a_total_it_takes_all_that_it_can():
    batch = DocumentBatch({"source": source} for source in "a" * 100 + "b" * 6)
    assert Counter(run(Mix({"a": 0.7, "b": 0.3}), batch).column("source")) == {"a": 14, "b": 6}
    assert Counter(run(Mix({"a": 0.7, "b": 0.3}, max_epochs=2.5), batch).column("source")) == {
        "a": 35,
        "b": 15,
    }


def test_tokens_in_an_arrow_column_count_by_their_number():
    batch = DocumentBatch([{"source": "a"}] * 9).with_column("tokens", pa.array([[1, 2, 3]] * 9))
    assert len(run(Mix({"a": 1}, total=12, size_field="tokens"), batch)) == 4


def test_a_source_that_is_too_small_says_what_it_has():
    batch = DocumentBatch({"source": source} for source in ["web"] * 100 + ["News"] * 7)
    with pytest.raises(
        StageError, match=r"'News' has 7 rows, but its share of the total is 30\..*max_epochs=5"
    ):
        run(Mix({"web": 0.7, "News": 0.3}, total=100, max_epochs=4), batch)
    with pytest.raises(StageError, match=r"'news' has 0 rows.*no share are: 'News'"):
        run(Mix({"web": 0.7, "news": 0.3}, total=100), batch)


def test_a_preview_mixes_the_rows_that_it_has(capsys):
    batch = DocumentBatch({"source": source} for source in ["web"] * 6 + ["news"] * 6)
    result = Pipeline("test", [Mix(SHARES, total=10**9)]).preview([batch])
    assert Counter(DocumentBatch.concat(result.outputs).column("source")) == {"web": 6, "news": 3}
    assert "not_sampled" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"n": 1}, "lacks the field 'source'"),
        ({"source": ["a"], "n": 1}, "holds list"),
        ({"source": "a"}, "lacks the field 'n'"),
        ({"source": "a", "n": "3"}, "holds str"),
        ({"source": "a", "n": -1}, "which is no size"),
    ],
)
def test_a_bad_row_is_named(jsonl, row, fault):
    stages = [JsonlReader(jsonl("a.jsonl", {"source": "a", "n": 1}, row)), Mix({"a": 1}, size_field="n")]
    with pytest.raises(StageError, match=rf"a\.jsonl, line 2: .*{fault}"):
        Pipeline("test", stages).run(backend="local")
