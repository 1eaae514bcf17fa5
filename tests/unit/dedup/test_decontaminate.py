import json
import random

import pytest

from curator_exec import CuratorError, Pipeline, SpecError
from curator_exec_stages import Decontaminate, DocumentBatch, JsonlReader, JsonlWriter


@pytest.fixture
def benchmark_file(tmp_path):
    def write(*rows):
        path = tmp_path / "benchmark" / "test.jsonl"
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(r if isinstance(r, dict) else {"text": r}) + "\n" for r in rows))
        return path

    return write


@pytest.mark.parametrize("ngram", [1, 4, 6, 13])
def test_the_rows_that_go_are_those_of_brute_force(kit, benchmark_file, ngram):
    rng = random.Random(ngram)
    words = "abc" if ngram > 1 else [f"w{n}" for n in range(300)]
    reference = [rng.choices(words, k=length) for length in (0, 4, 5, 7, 16)]
    rows = [rng.choices(words, k=rng.randrange(25)) for _ in range(300)]
    banned = {
        tuple(text[at : at + ngram])
        for text in reference
        if text
        for at in range(max(len(text) - ngram, 0) + 1)
    }
    expected = [
        number
        for number, row in enumerate(rows)
        if not any(tuple(row[at : at + len(gram)]) == gram for gram in banned for at in range(len(row)))
    ]
    stage = Decontaminate(benchmark_file(*map(" ".join, reference)), ngram)
    result = kit.run([stage], list(map(" ".join, rows)), size=70)
    assert 20 < len(expected) < 280
    assert kit.ids(result) == expected
    assert dict(result.stages["Decontaminate"].drops) == {"contaminated": 300 - len(expected)}


def test_case_punctuation_and_script_do_not_hide_a_question(kit, benchmark_file):
    stage = Decontaminate(benchmark_file("What is the café's name?", "中国的首都是哪里", "?!"))
    texts = [
        "Q: WHAT is\nthe cafe\u0301’s name",
        "what is the café",
        "请问中国的首都是哪里呢",
        "?!",
        None,
        "",
    ]
    assert kit.ids(kit.run([stage], texts)) == [1, 3, 4, 5]


def test_each_field_and_each_item_of_a_list_is_a_text_of_its_own(kit, benchmark_file):
    path = benchmark_file(
        {"q": {"stem": "one two"}, "choices": ["three four", "five six"], "id": "seven"}, {}
    )
    stage = Decontaminate(
        path, reference_fields=["q.stem", "choices"], min_words=2, text_field="m[*].content"
    )
    texts = [["one", "two"], ["two three"], ["a", "five six b"], ["four five"], ["seven"]]
    rows = [{"id": n, "m": [{"content": text} for text in own]} for n, own in enumerate(texts)]
    assert kit.ids(Pipeline("test", [stage]).run([DocumentBatch(rows)], backend="local")) == [1, 3, 4]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (
            {"question": "a"},
            r"no row of the reference set has the field 'text'. Rows have question.*reference_fields",
        ),
        ({"text": 3}, r"test\.jsonl, line 1: field 'text' holds int"),
        ({"text": "..."}, "the reference set has no words"),
    ],
)
def test_a_reference_set_that_would_check_nothing_is_an_error(kit, benchmark_file, row, problem):
    with pytest.raises(CuratorError, match=problem):
        kit.run([Decontaminate(benchmark_file(row))], ["a"])


def test_a_stub_drops_only_the_rows_that_equal_it(kit, benchmark_file):
    path = benchmark_file("No", "Thank you!", "为什么", "is page 7")
    texts = ["There is no ferry.", "No.", "We thank you all.", "thank you", "你为什么迟到", "This is page 7."]
    assert kit.ids(kit.run([Decontaminate(path)], texts)) == [0, 2, 4]
    assert kit.ids(kit.run([Decontaminate(path, min_words=1)], texts)) == []


def test_a_common_phrase_stops_the_run_unless_min_words_is_given(kit, benchmark_file):
    path = benchmark_file("None of the above")
    texts = [f"Page {n} has none of the above." for n in range(20)]
    with pytest.raises(CuratorError, match=r'"none of the above" is in 20 of the 20 rows.*min_words=8'):
        kit.run([Decontaminate(path)], texts, size=20)
    kept = [len(kit.ids(kit.run([Decontaminate(path, min_words=n)], texts, size=20))) for n in (8, 3)]
    assert kept == [20, 0]


def test_each_file_needs_one_of_the_fields_and_each_field_a_file(kit, benchmark_file):
    folder = benchmark_file({"question": "which ferry leaves first"}).parent
    (folder / "code.jsonl").write_text('{"prompt": "write a sorting function"}\n')
    texts = ["Now write a sorting function.", "Fine."]
    with pytest.raises(CuratorError, match=r"code\.jsonl: no row .* 'question'. Rows have prompt"):
        kit.run([Decontaminate(folder, reference_fields="question")], texts)
    with pytest.raises(CuratorError, match=r"no row .* has the field 'answer'"):
        kit.run([Decontaminate(folder, reference_fields=["question", "prompt", "answer"])], texts)
    assert kit.ids(kit.run([Decontaminate(folder, reference_fields=["question", "prompt"])], texts)) == [1]


def test_a_changed_reference_set_is_noticed(kit, benchmark_file, tmp_path):
    data, stage = kit.write(tmp_path / "a.jsonl", a="one", b="two"), Decontaminate(benchmark_file("one"))
    pipeline = Pipeline("test", [JsonlReader(data), stage, JsonlWriter(tmp_path / "out")])
    pipeline.run(backend="local", checkpoint_dir=tmp_path / "checkpoint")
    benchmark_file("two", "three")
    with pytest.raises(SpecError, match="the reference set was"):
        pipeline.run(backend="local", checkpoint_dir=tmp_path / "checkpoint")
    pipeline.run(backend="local")
    assert kit.read(tmp_path / "out") == [{"id": "a", "text": "one"}]


def test_a_preview_shows_the_shared_words(kit, benchmark_file, tmp_path, capsys):
    data = kit.write(tmp_path / "a.jsonl", a="fine", b="Now: Two, three, four!")
    stage = Decontaminate(benchmark_file("one two three"), 2)
    assert kit.ids(Pipeline("test", [JsonlReader(data), stage]).preview()) == ["a"]
    assert 'shares "two three"' in " ".join("".join(capsys.readouterr()).split())
