import random

import pytest

from curator_exec import Pipeline, SpecError, StageError
from curator_exec_stages import DocumentBatch, JsonlReader, JsonlWriter, LineDedup, SubstringDedup

STAGES = [LineDedup, SubstringDedup]


def trimmed(kit, dedup, texts, size=3):
    result = kit.run([dedup], texts, size)
    return {row["id"]: row["text"] for batch in result.outputs for row in batch}


def pieced_together(rng, pieces, gaps, count=40):
    return [
        "".join(rng.choice(pieces) + rng.choice(gaps) for _ in range(rng.randrange(9))) for _ in range(count)
    ]


@pytest.mark.parametrize("seed", range(6))
def test_lines_are_those_of_brute_force(kit, shrink, seed):
    rng, keep, min_words = random.Random(seed), seed % 3 + 1, seed % 2 + 2
    lines = [kit.text(n, rng.randrange(5)) for n in range(30)] + ["in every second text"] * 8
    texts, seen, expected = pieced_together(rng, lines, ["\n", " \n", "\r\n"]), [], {}
    for row, text in enumerate(texts):
        own = text.split("\n")
        left = [line for line in own if len(line.split()) < min_words or seen.count(line.strip()) < keep]
        seen += set(map(str.strip, own))
        if left == own or "".join(left).strip():
            expected[row] = "\n".join(left)
    shrink([10**6, 600][seed % 2])
    assert trimmed(kit, LineDedup(keep, min_words), texts, rng.choice([1, 7, 40])) == expected


@pytest.mark.parametrize("seed", range(8))
def test_substrings_are_those_of_brute_force(kit, shrink, seed):
    rng, length = random.Random(seed), [1, 3, 6, 13][seed % 4]
    pieces = [kit.text(n, rng.randint(1, 16)) for n in range(60)] + [
        "a a a a a",
        "A é",
        "a_longer_word, \0",
    ] * 5
    texts, seen, expected = pieced_together(rng, pieces, [" ", "\n\n", "\xa0"]), set(), {}
    for row, words in enumerate(map(str.split, texts)):
        windows = [tuple(words[at : at + length]) for at in range(len(words) - length + 1)]
        gone = {at + n for at, window in enumerate(windows) if window in seen for n in range(length)}
        seen.update(windows)
        if len(gone) < len(words) or not words:
            expected[row] = [word for at, word in enumerate(words) if at not in gone]
    shrink([10**6, 4000][seed // 4])
    found = trimmed(kit, SubstringDedup(length), texts, rng.choice([1, 7, 40]))
    assert {row: text.split() for row, text in found.items()} == expected


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("  x y z and\tmore", "  and\tmore"),
        ("Start  here x y\nz\n", "Start  here\n"),
        ("One.\n\nx y z Two.", "One.\n\nTwo."),
        ("One. x y z\nTwo. x y z three", "One.\nTwo. three"),
        ("X y z, x y z.", "X y z, x y z."),
        ("他说今天下雨了吗", "他说了吗"),
        ("abc今天下雨def", "abc def"),
    ],
)
def test_a_cut_leaves_the_rest_of_the_text_as_it_was(kit, text, left):
    assert trimmed(kit, SubstringDedup(3), ["x y z", "今天下雨", text])[2] == left


def test_the_default_is_fifty_words_and_a_text_may_repeat_itself(kit):
    words = kit.text(0).split()
    texts = [" ".join(some) for some in (words * 2, ["a", *words[:49], "b"], ["c", *words[9:59], "d"])]
    assert list(trimmed(kit, SubstringDedup(), texts).values()) == [*texts[:2], "c d"]


def test_a_text_whose_last_line_goes_gets_no_stray_line_end(kit):
    assert trimmed(kit, LineDedup(), ["Share this page", "Mine\r\nShare this page"])[1] == "Mine"


@pytest.mark.parametrize(
    ("dedup", "reason", "removed"),
    [
        (LineDedup(text_field="page.text"), "only_repeated_lines", {"lines_removed": 2}),
        (SubstringDedup(3, text_field="page.text"), "only_repeated_words", {"words_removed": 6}),
    ],
)
def test_changes_are_counted_and_other_rows_keep_their_bytes(dedup, reason, removed, tmp_path):
    lines = [
        '{"page": {"text": "x y z"}, "n": 1.10}',
        '{"page":{"text":"x y z"}}',
        '{"page":{"text":"x y z\\nmine"}}',
        '{"page": null}',
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    stages = [JsonlReader(tmp_path / "a.jsonl"), dedup, JsonlWriter(tmp_path / "out")]
    stats = Pipeline("test", stages).run(backend="local").stages
    assert (tmp_path / "out/a.jsonl").read_text().splitlines() == [
        lines[0],
        '{"page":{"text":"mine"}}',
        lines[3],
    ]
    name = type(dedup).__name__
    assert (stats[name].drops, stats[name].metrics) == ({reason: 1}, {"rows_changed": 1, **removed})
    assert stats[f"{name}.index"].metrics == {"rows_without_text": 1}


@pytest.mark.parametrize("kind", STAGES)
def test_bad_rows_are_named(kit, kind, tmp_path):
    with pytest.raises(StageError, match=r"a\.jsonl, line 2: field 'text' holds int"):
        Pipeline("test", [JsonlReader(kit.write(tmp_path / "a.jsonl", a="x", b=7)), kind()]).run(
            backend="local"
        )
    with pytest.raises(StageError, match=r"a\.jsonl: no row has the field 'body'"):
        Pipeline("test", [JsonlReader(tmp_path / "a.jsonl"), kind(text_field="body")]).run(backend="local")
    assert Pipeline("test", [kind()]).run([DocumentBatch([])], backend="local").outputs == [DocumentBatch([])]


@pytest.mark.parametrize("options", [{"min_words": 0}, {"keep": 1.5}, {"text_field": "messages[*].content"}])
def test_bad_arguments_are_refused_at_once(options):
    with pytest.raises(SpecError, match=f"{next(iter(options))}="):
        LineDedup(**options)
