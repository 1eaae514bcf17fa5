"""Which rows go."""

import random

import pytest

from curator_exec import Pipeline
from curator_exec_stages import DocumentBatch, ExactDedup, FuzzyDedup, JsonlReader
from curator_exec_stages._base.exchange import rounds, shares
from curator_exec_stages._dedup import buckets, chains, pairs, shingles

both = pytest.mark.parametrize("dedup", [ExactDedup, FuzzyDedup])


def stretch(start, stop):
    return " ".join(f"w{i}" for i in range(start, stop))


def brute_force(texts, threshold):
    words = [text.split() for text in texts]
    sets = [{tuple(w[i : i + 5]) for i in range(max(len(w) - 4, 1))} for w in words]
    return [i for i, s in enumerate(sets) if all(len(s & t) / len(s | t) < threshold for t in sets[:i])]


def families(kit, seed, count=120):
    rng, texts = random.Random(seed), []
    for _ in range(count):
        family = rng.randrange(15)
        words = kit.text(family, words=(2, 30, 150)[family % 3]).split()
        for _ in range(rng.randrange(4)):
            words[rng.randrange(len(words))] = f"x{rng.randrange(3)}"
        texts.append(" ".join(words))
    return texts


def test_exact_keeps_the_first_of_equal_texts_only(kit):
    texts = ["a b", "A b", "a b ", "a b", "\ud800", "\ud801", "é", "e\u0301", "\ud800", "A b"]
    result = kit.run([ExactDedup()], texts)
    assert kit.ids(result) == [0, 1, 2, 4, 5, 6, 7]
    stats = result.stages["ExactDedup"]
    assert (stats.rows_in, stats.rows_out, dict(stats.drops)) == (10, 7, {"exact_duplicate": 3})


def test_fuzzy_ignores_case_and_punctuation_and_tells_short_texts_apart(kit):
    texts = ["Hello, world", "hello world!", "hello there", "world hello", "hello", "!!", "??", "!!"]
    assert kit.ids(kit.run([FuzzyDedup()], texts)) == [0, 2, 3, 4, 5, 6]


def test_the_threshold_is_exact(kit):
    texts = [stretch(0, 94), stretch(10, 104)]  # 80 shared 5-grams of 100.
    assert kit.ids(kit.run([FuzzyDedup(0.8)], texts)) == [0]
    assert kit.ids(kit.run([FuzzyDedup(0.801)], texts)) == [0, 1]
    assert kit.ids(kit.run([FuzzyDedup(0.801, ngram=1)], texts)) == [0]


def test_rows_that_are_unlike_each_other_are_not_joined_by_a_later_one(kit):
    left, middle, right = stretch(0, 104), stretch(8, 112), stretch(16, 120)
    assert kit.ids(kit.run([FuzzyDedup()], [left, right, middle])) == [0, 1]


@pytest.mark.parametrize("threshold", [0.3, 0.6, 0.8, 0.9, 1])
def test_survivors_are_those_of_brute_force(kit, threshold):
    texts = families(kit, seed=threshold)
    expected = brute_force(texts, threshold)
    assert 15 <= len(expected) < len(texts)
    assert kit.ids(kit.run([FuzzyDedup(threshold)], texts, size=25)) == expected


@pytest.mark.slow
@both
def test_batches_jobs_and_rounds_change_nothing(kit, dedup, tmp_path, monkeypatch):
    texts = families(kit, 1, 200) + [None, kit.text(2, 150)] * 60 + families(kit, 2, 200)

    def outcome(size):
        result = kit.run([dedup(removed_path=tmp_path / "removed.jsonl")], texts, size)
        record = kit.read(tmp_path / "removed.jsonl")
        return kit.ids(result), [(r["removed_id"], r["matched_id"], r["kept_id"]) for r in record]

    whole = outcome(1000)
    assert len(whole[1]) > 100
    monkeypatch.setattr(rounds, "JOB_BYTES", 4000 if dedup is ExactDedup else 60_000)
    assert outcome(1000) == whole
    monkeypatch.setattr(shares, "FAN_BITS", 2)
    monkeypatch.setattr(buckets, "_COMPARED_AT_ONCE", 50)
    monkeypatch.setattr(buckets, "_PAIRED_AT_ONCE", 400)
    monkeypatch.setattr(shingles, "_ROWS_IN_A_RUN", 17)
    monkeypatch.setattr(pairs, "_PAIRS_IN_A_RECORD", 30)
    monkeypatch.setattr(chains, "_ANSWERS_IN_A_RUN", 30)
    assert outcome(40) == whole


@both
def test_survivors_do_not_depend_on_files_per_task(kit, dedup, tmp_path):
    for file in range(6):
        kit.write(tmp_path / f"{file}.jsonl", **{f"{file}.{n}": kit.text(file + n) for n in range(3)})
    for files_per_task in (1, 3):
        reader = JsonlReader(tmp_path, files_per_task=files_per_task)
        result = Pipeline("test", [reader, dedup()]).run(backend="local")
        assert len(result.outputs) == 6 // files_per_task
        assert kit.ids(result) == ["0.0", "0.1", "0.2", "1.2", "2.2", "3.2", "4.2", "5.2"]


@pytest.mark.parametrize("tail", [lambda n: "", lambda n: f"n{n}"], ids=["equal", "near"])
def test_thousands_of_copies_take_one_comparison_each(kit, tail):
    text = kit.text(0, 80)
    result = kit.run([FuzzyDedup()], [f"{text} {tail(n)}" for n in range(3000)], size=1000)
    assert kit.ids(result) == [0]
    assert result.stages["FuzzyDedup"].metrics["pairs_compared"] == 2999


@pytest.mark.slow
def test_copies_are_found_among_many_pages_of_one_template(kit):
    template = kit.text("template", 144)
    pages = [f"{template} {kit.text(n, 40)}" for n in range(1500)]  # 0.64 to each other.
    bare = [template, template + " again"]  # 0.78 to each page.
    texts = [*pages[:500], bare[0], *pages[500:], bare[1], *(page + " copy" for page in pages[::50])]
    result = kit.run([FuzzyDedup()], texts, size=500)
    assert kit.ids(result) == list(range(1501))
    assert result.stages["FuzzyDedup"].metrics["pairs_compared"] < 20 * len(texts)


@both
def test_rows_without_text_are_kept_and_counted(dedup):
    rows = [{"text": None}, {}, {"text": ""}, {"text": "a"}] * 2 + [{"text": None}]
    result = Pipeline("test", [dedup()]).run([DocumentBatch(rows)], backend="local")
    assert result.outputs[0].to_pylist() == rows[:7] + rows[8:]
    assert result.stages[f"{dedup.__name__}.index"].metrics["rows_without_text"] == 7


def test_exact_keys_are_equal_as_json_values(tmp_path):
    lines = [
        '{"id": 0, "meta": {"url": "u"}, "messages": [{"role": "user", "n": 1}]}',
        '{"id": 1, "messages": [{"n": 1.0, "role": "\\u0075ser"}], "meta": {"url": "u", "other": 2}}',
        '{"id": 2, "meta": {"url": "v"}, "messages": [{"role": "user", "n": 1}]}',
        '{"id": 3, "meta": {"url": "u"}, "messages": [{"role": "user", "n": true}]}',
        '{"id": 4, "meta": {"url": "u"}, "messages": [{"role": "user", "n": "1"}]}',
        '{"id": 5, "meta": {"url": "ab"}, "messages": "c"}',
        '{"id": 6, "meta": {"url": "a"}, "messages": "bc"}',
        '{"id": 7, "meta": {"url": "u"}}',
        '{"id": 8, "meta": {"url": "u"}, "messages": null}',
        '{"id": 9}',
        '{"id": 10}',
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    stages = [JsonlReader(tmp_path / "a.jsonl"), ExactDedup(text_field=["meta.url", "messages"])]
    (batch,) = Pipeline("test", stages).run(backend="local").outputs
    assert batch.column("id") == [0, 2, 3, 4, 5, 6, 7, 9, 10]


def test_a_single_exact_key_need_not_be_text(kit):
    assert kit.ids(
        kit.run([ExactDedup()], [0, 0.0, False, "0", [0], "[0]", {}, [], 2**64, 2**64 + 1, [0]])
    ) == [*(0, 2, 3, 4, 5, 6, 7, 8, 9)]


@both
def test_chat_data_is_compared_by_its_contents(kit, dedup):
    def chat(number, *texts):
        return {"id": number, "title": f"t{number % 2}", "m": [{"at": number, "content": t} for t in texts]}

    rows = [chat(0, "a", "b"), chat(1, "a", "c"), chat(2, "a", "b"), chat(3, "a", "b"), chat(4), chat(6)]

    def kept(fields):
        return kit.ids(
            Pipeline("test", [dedup(text_field=fields)]).run([DocumentBatch(rows)], backend="local")
        )

    assert kept("m[*].content") == [0, 1, 4, 6]
    assert kept(["title", "m[].content"]) == [0, 1, 3, 4]


def test_a_long_chain_of_matches_ends_at_its_first_row(kit, tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "JOB_BYTES", 5000)
    result = kit.run(
        [FuzzyDedup(removed_path=tmp_path / "r")], [stretch(n, n + 104) for n in range(0, 480, 8)], 12
    )
    assert kit.ids(result) == [0]
    record = [(r["removed_id"], r["matched_id"], r["kept_id"]) for r in kit.read(tmp_path / "r")]
    assert record == [(n, n - 1, 0) for n in range(1, 60)]


def test_press_releases_lose_their_copies(shared_data):
    reader = JsonlReader(shared_data / "text" / "congress-press" / "2013-01.jsonl")
    texts = [
        t for batch in Pipeline("read", [reader]).run(backend="local").outputs for t in batch.column("text")
    ]
    result = Pipeline("test", [reader, ExactDedup(), FuzzyDedup()]).run(backend="local")
    assert result.stages["ExactDedup"].rows_out == len(set(filter(None, texts))) + texts.count(None)
    assert 0 < result.stages["FuzzyDedup"].drops["near_duplicate"] <= 33  # The file's pairs at 0.7 or more.
