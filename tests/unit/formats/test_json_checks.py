"""The quick checks of JSON lines accept nothing that the check of one line refuses."""

import io
import random

import pyarrow.parquet as pq
import pytest

from curator_exec import StageError
from curator_exec_stages import JsonlReader, ParquetWriter
from curator_exec_stages._documents import jsontext
from curator_exec_stages._documents.arrow import table_of
from curator_exec_stages._formats.json_rows import plain_rows, row_problem, tabled_rows

LINE = '{"n": 12, "f": -1.5e3, "t": "é \\n \\u00e9", "b": true, "z": null, "o": {"l": [1, 2], "e": []}}\n'.encode()
NOISE = [
    *(bytes([byte]) for byte in b'\0\t\n\r ,:"\\{}[]0.eE+-/\x1f\xff\xc3'),
    *(
        b"",
        b"}{",
        b"}\n{",
        b"}\0}",
        b"NaN",
        b"-NaN",
        b"Inf",
        b"nul",
        b"/**/",
        b"\xed\xa0\x80",
        b"\\ud800",
        b"[" * 200,
    ),
]


def damaged(rng):
    """Sound lines, from which the schema is taken, and then one with a few bytes changed."""
    line = bytearray(LINE)
    for _ in range(rng.choice([1, 1, 2])):
        at = rng.randrange(len(line))
        line[at : at + rng.choice([0, 1, 1, 4, 6])] = rng.choice(NOISE)
    return LINE * 33 + line + LINE * rng.randrange(2)


@pytest.mark.parametrize(
    "check", [plain_rows, lambda text: tabled_rows([text], len(text))], ids=["plain", "table"]
)
def test_a_quick_check_accepts_only_sound_lines(check):
    rng, accepted = random.Random(0), 0
    for _ in range(3000):
        if rows := check(text := damaged(rng)):
            lines = [line.strip() for line in io.BytesIO(text)]
            assert list(rows.rows()) == lines
            assert list(rows.sizes) == [len(line) + 1 for line in lines]
            assert not any(map(row_problem, lines[33:])), lines[33:]
            if check is not plain_rows:
                assert rows.table.to_pylist() == table_of(list(map(jsontext.decode, lines)), str).to_pylist()
            accepted += 1
    assert 100 < accepted < 1500


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"a": 1}{"a": 2}', "malformed JSON"),
        (b'{"a": Inf}', "malformed JSON"),
        (b'{"a": 1, "b": "\xff"}', "byte 16 .* is not UTF-8"),
        (b'{"a": ' + b"[" * 5000 + b"]" * 5000 + b"}", "values nest"),
        (b'{"a": 1, "b": "' + b"x" * 20_000 + b'"}', "the line is longer"),
    ],
    ids=["two", "word", "encoding", "deep", "long"],
)
def test_the_reader_names_or_skips_a_bad_line_on_the_way_to_parquet(run, put, line, message):
    put("in/a.jsonl", b'{"a": 0.5, "b": "x"}\n%b\n{"a": 3}\n' % line)
    with pytest.raises(StageError, match=rf"(?s)'JsonlReader'.*a.jsonl, line 2: {message}"):
        run(JsonlReader("in", max_line_bytes=15_000), ParquetWriter("out"))
    result = run(JsonlReader("in", max_line_bytes=15_000, on_bad_lines="skip"), ParquetWriter("out"))
    assert result.stages["JsonlReader"].drops == {"bad_line": 1}
    assert pq.read_table("out")["a"].to_pylist() == [0.5, 3]
