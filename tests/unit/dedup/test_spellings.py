"""Exact dedup compares values, however a file spells them."""

import json
import random

import pyarrow as pa
import pytest

from curator_exec import Pipeline
from curator_exec_stages import DocumentBatch, ExactDedup, JsonlReader

TEXTS = [
    "a",
    "a/b",
    "é",
    "😀",
    "a\nb",
    'say "a"',
    "a\\",
    "\\u0061",
    "\\/",
    "\0",
    "\b\f\r\t",
    "\x7f\u2028",
    "\ud800",
    "1",
    "null",
]
VALUES = [*TEXTS, "", None, 1, [], ["a"], {"a": "b"}]


def spelt(value, rng, oddness):
    if rng.random() >= oddness:
        return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
    text = json.dumps(1.0 if value == 1 else value, separators=(" , ", " : "))
    return text.replace(
        *rng.choice([("", ""), ("/b", "\\/b"), ('"a', '"\\u0061'), ("00e9", "00E9")])
    ).encode()


def kept(*stages, inputs=None):
    outputs = Pipeline("p", [*stages, ExactDedup()]).run(inputs, backend="local").outputs
    return [number for batch in outputs for number in batch.column("id")]


@pytest.mark.parametrize("seed", range(12))
def test_equal_values_match_in_every_spelling(tmp_path, seed):
    rng = random.Random(seed)
    values = rng.choices([*VALUES, *map(str, range(10, 40))], k=200)
    oddness = [0, 0.2, 1][seed % 3]
    lines = [b'{"id": %d, "text": %b}\n' % (n, spelt(value, rng, oddness)) for n, value in enumerate(values)]
    (file := tmp_path / "a.jsonl").write_bytes(b"".join(lines))
    expected = [n for n, value in enumerate(values) if value in ("", None) or value not in values[:n]]
    assert kept(JsonlReader(file, batch_bytes=rng.choice([100, 700, 10**6]))) == expected


def test_every_character_in_a_file_matches_itself_in_another_form(tmp_path):
    characters = [chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000]
    texts = [*characters[:256], "".join(characters[256:])]
    rows = [{"id": n, "text": text} for n, text in enumerate(texts)]
    (file := tmp_path / "a.jsonl").write_text(
        "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    )
    read = Pipeline("p", [JsonlReader(file)]).run(backend="local").outputs
    batches = [*read, DocumentBatch(rows), DocumentBatch(pa.Table.from_pylist(rows))]
    assert kept(inputs=batches) == list(range(len(rows)))
