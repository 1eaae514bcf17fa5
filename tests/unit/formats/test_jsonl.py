import bz2
import gzip
import json
import lzma
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from backports import zstd

from curator_exec import SpecError, StageError, stage
from curator_exec_stages import JsonlReader, JsonlWriter, Shuffle, WordCountFilter
from curator_exec_stages._formats import json_items

DELICATE = [
    '{"text": "a b", "created_at": "2023-03-18 02:26:07", "date": "2020-01-02", "zip": "00123"}',
    '{"text": "a b", "n": 9007199254740993, "huge": 123456789012345678901234567890}',
    '{"text": "a b", "n": null, "f": 0.30000000000000004, "g": 1.10, "h": -0.0, "i": 1E400, "j": NaN}',
    '{"text": "中文 😀 \u2028 \u0085 end", "escaped": "\\u00e9\\/"}',
    '{"text": "lone \\ud83d surrogate", "\\udc00": {"deep": [1, {"a": []}]}}',
]
PACKERS = {".gz": gzip.compress, ".zst": zstd.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
ROWS = [{"id": n, "text": f"café {n}"} for n in range(3)]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
BOM = b"\xef\xbb\xbf"


@stage
def numbered(batch):
    return batch.with_column("added", range(len(batch)))


def test_filtering_on_text_keeps_every_byte_that_is_json(run, put):
    source = put("in/a.jsonl", "\n".join(DELICATE) + "\n")
    run(JsonlReader("in"), WordCountFilter(min_words=1), JsonlWriter("out"))
    assert Path("out/a.jsonl").read_bytes() == source.read_bytes().replace(b"NaN", b"null")


@pytest.mark.parametrize(("name", "layout"), [("a.jsonl", "{}"), ("a.json", "[{}]")])
def test_pythons_words_for_floats_are_read_as_floats_and_written_as_null(run, put, name, layout):
    source = put(name, layout.format('{"a": [-Infinity, "NaN"], "b": NaN}'))
    assert repr(run(JsonlReader(source)).outputs[0].to_pylist()) == "[{'a': [-inf, 'NaN'], 'b': nan}]"
    run(JsonlReader(source), Shuffle(), JsonlWriter("out"))
    assert [path.read_text() for path in Path("out").glob("*.jsonl")] == ['{"a": [null, "NaN"], "b": null}\n']


def test_adding_a_field_keeps_the_spelling_of_the_others(run, put):
    run(JsonlReader(put("a.jsonl", "\n".join(DELICATE))), numbered, JsonlWriter("out"))
    spelt = {"parse_float": str, "parse_constant": str}
    lines = Path("out/a.jsonl").read_bytes().splitlines()
    assert [json.loads(line.decode(), **spelt) for line in lines] == [
        {**json.loads(line.replace("NaN", "null"), **spelt), "added": n} for n, line in enumerate(DELICATE)
    ]
    assert "中文 😀".encode() in lines[3]


def test_values_survive_a_stage_that_rebuilds_the_rows(run, put, written):
    rebuild = stage(lambda batch: type(batch)(batch.to_pylist()))
    run(JsonlReader(put("a.jsonl", "\n".join(DELICATE))), rebuild, JsonlWriter("out"))
    finite = [line.replace("1E400", "null").replace("NaN", "null") for line in DELICATE]
    assert repr(written()) == repr(list(map(json.loads, finite)))


@pytest.mark.parametrize(
    "content",
    [
        BOM + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.rstrip(),
        b"\n \n" + CLEAN.replace(b"\n", b" \t\n\r\n"),
        BOM + CLEAN.replace(b"\n", b"\n" + BOM),
    ],
    ids=["bom", "crlf", "no-last-newline", "blank-lines", "joined-files"],
)
@pytest.mark.parametrize("batch_bytes", [7, 1 << 20])
def test_however_it_was_saved_it_reads_the_same(read, put, content, batch_bytes):
    assert read(JsonlReader(put("a.jsonl", content), batch_bytes=batch_bytes)) == ROWS


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files_of_several_members(read, put, suffix):
    put(f"in/a.jsonl{suffix}", PACKERS[suffix](CLEAN) * 2)
    assert read(JsonlReader("in", batch_bytes=40)) == ROWS * 2


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("damage", ["cut", "plain"])
def test_a_damaged_archive_is_named(read, put, suffix, damage):
    put(f"in/a.jsonl{suffix}", PACKERS[suffix](CLEAN)[:-5] if damage == "cut" else CLEAN)
    with pytest.raises(StageError, match=rf"a\.jsonl{suffix} is damaged, cut short"):
        read(JsonlReader("in"))


@pytest.mark.parametrize("suffix", PACKERS)
def test_damage_to_a_later_member_is_never_taken_for_the_end(batches, put, suffix):
    member = PACKERS[suffix](CLEAN)
    for later in (CLEAN, member[:2], b"?" + member[1:], member[:20] + b"?" * 8 + member[28:] + member):
        with pytest.raises(ValueError, match=rf"a\.jsonl{suffix}"):
            batches(JsonlReader(put(f"a.jsonl{suffix}", member + later)))


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz"])
def test_zeros_between_members_hide_no_rows(read, put, suffix):
    assert (
        read(JsonlReader(put(f"a.jsonl{suffix}", (PACKERS[suffix](CLEAN * 999) + bytes(8)) * 2)))
        == ROWS * 1998
    )


@pytest.mark.parametrize(("compression", "unpack"), [("gzip", gzip.decompress), ("zstd", zstd.decompress)])
def test_compressed_output(run, put, compression, unpack):
    (path,) = run(JsonlReader(put("a.jsonl", CLEAN)), JsonlWriter("out", compression=compression)).outputs
    assert unpack(Path(path).read_bytes()) == CLEAN


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "malformed JSON"),
        (b'{"a": 1} {"a": 2}', "malformed JSON"),
        (b'{"a": 01}', "malformed JSON"),
        (b'{"a": "\\x"}', "malformed JSON"),
        (b'{"a": "raw\ttab"}', "malformed JSON"),
        (b'{"a": [1,]}', "malformed JSON"),
        (b"[1, 2]", "one JSON object"),
        (b"null", "one JSON object"),
        (b'{"other": "caf\xe9"}', "not UTF-8"),
        (b'{"a":' + b"[" * 128 + b"]" * 128 + b"}", "nest more than 128"),
        (b'{"a":' * 2_000, "nest more than 128"),
    ],
    ids=lambda value: repr(value[:20]),
)
@pytest.mark.parametrize(("name", "batch_bytes"), [("a.jsonl", 1 << 20), ("a.jsonl", 50), ("a.jsonl.gz", 50)])
def test_a_bad_line_names_stage_file_and_line(read, put, line, cause, name, batch_bytes):
    content = CLEAN + b"\n" + CLEAN + line + b"\n" + CLEAN
    path = put(name, gzip.compress(content) if name.endswith(".gz") else content)
    with pytest.raises(StageError, match=f"{name}, line 8: .*{cause}") as caught:
        read(JsonlReader(path, batch_bytes=batch_bytes))
    assert caught.value.stage == "JsonlReader"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_utf16_is_named_as_the_cause(read, put, encoding):
    with pytest.raises(StageError, match=r"line 1: .*UTF-16"):
        read(JsonlReader(put("a.jsonl", '{"a": 1}\n'.encode(encoding))))


def test_nesting_up_to_the_limit_and_brackets_in_text_are_fine(read, put):
    rows = [json.loads('{"a":' + "[" * 127 + "]" * 127 + "}"), {"text": '\\"' + "[{" * 500}]
    assert read(JsonlReader(put("a.jsonl", rows))) == rows


@pytest.mark.parametrize("batch_bytes", [16, 1 << 20])
def test_the_line_limit_is_exact(read, put, batch_bytes):
    path = put("a.jsonl", b'{}\n{"text": "' + b"x" * 88 + b'"}\r\n{}\n')
    assert len(read(JsonlReader(path, max_line_bytes=100, batch_bytes=batch_bytes))) == 3
    with pytest.raises(StageError, match="line 2: the line is longer than max_line_bytes=99"):
        read(JsonlReader(path, max_line_bytes=99, batch_bytes=batch_bytes))


@pytest.mark.parametrize("seed", range(10))
def test_any_split_gives_each_row_once_with_its_line(batches, put, seed):
    rng = random.Random(seed)
    scale = rng.choice([10, 100, 30_000])
    rows = [{"text": "".join(rng.choices('aé😀"\\\n{[\u2028', k=rng.randrange(scale)))} for _ in range(20)]
    content, lines = "", []
    for row in rows:
        lines.append(content.count("\n") + 1)
        content += json.dumps(row, ensure_ascii=rng.random() < 0.3) + rng.choice(["\n", "\n", "\r\n", "\n\n"])
    found = batches(JsonlReader(put("a.jsonl", content), batch_bytes=rng.randrange(scale // 10, scale * 20)))
    assert [row for batch in found for row in batch] == rows
    assert [int(batch.locate(n).split()[-1]) for batch in found for n in range(len(batch))] == lines
    assert [batch.name for batch in found] == sorted({batch.name for batch in found})


@pytest.mark.parametrize("seed", range(4))
def test_a_mutated_line_is_accepted_only_if_it_is_json(batches, put, seed):
    rng = random.Random(seed)
    for _ in range(60):
        line = bytearray('{"text": "é\\n\\u00e9", "n": [-1.5e3, 10, true], "o": {"k": null}}'.encode())
        line[rng.randrange(len(line))] = rng.choice(b'{}[]",:\\ 0e.-u\x00\xff')
        try:
            expected = [json.loads(line.decode())]
        except ValueError:
            with pytest.raises(ValueError, match=r"a\.jsonl, line 1"):
                batches(JsonlReader(put("a.jsonl", bytes(line))))
        else:
            assert batches(JsonlReader(put("a.jsonl", bytes(line))))[0].to_pylist() == expected


def test_a_changed_file_is_not_read_in_pieces(put):
    lister, loader = JsonlReader(put("a.jsonl", CLEAN), batch_bytes=30).decompose()
    piece = next(lister.process(None))
    put("a.jsonl", CLEAN * 2)
    with pytest.raises(OSError, match="changed during the run"):
        list(loader.process(piece))


@pytest.mark.parametrize(
    "build",
    [
        lambda: JsonlReader(""),
        lambda: JsonlReader([]),
        lambda: JsonlReader("in", batch_bytes=0),
        lambda: JsonlReader("in", files_per_task=True),
        lambda: JsonlWriter("out", mode="replace"),
        lambda: JsonlWriter("out", compression="zip"),
    ],
)
def test_bad_arguments_are_refused_on_construction(build):
    with pytest.raises(SpecError, match=r"Jsonl(Reader|Writer): \w+=.*: use"):
        build()


def test_a_jsonl_run_imports_no_library_that_it_does_not_use(put):
    put("in/a.jsonl", CLEAN)
    code = (
        "import sys; from curator_exec import Pipeline; import curator_exec_stages as s;"
        "Pipeline('p', [s.JsonlReader('in'), s.WordCountFilter(1), s.JsonlWriter('out')]).run(backend='local');"
        "unused = 'fsspec gzip jinja2 loguru numpy pandas pyarrow ray requests rich yaml';"
        "print(set(unused.split()) & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("name", "batch_bytes"), [("a.jsonl", 1 << 20), ("a.jsonl", 7), ("a.jsonl", 130), ("a.jsonl.gz", 50)]
)
def test_a_skipped_line_costs_one_row(run, put, warnings, name, batch_bytes):
    bad = [b'{"text": "cut', b"[1]", b'{"a": "\xe9"}', b"\0\0\0", b'{"a": "%b"}' % (b"{} " * 100_000), b"}"]
    content = b"".join(CLEAN + line + b"\n" for line in bad).rstrip()
    if batch_bytes < 200 and name == "a.jsonl":
        content = content.replace(b"{} " * 99_900, b"")
    path = put(name, gzip.compress(content) if name.endswith(".gz") else content)
    result = run(JsonlReader(path, on_bad_lines="skip", batch_bytes=batch_bytes, max_line_bytes=100))
    assert [row for batch in result.outputs for row in batch] == ROWS * 6
    assert result.stages["JsonlReader"].drops == {"bad_line": 6}
    assert result.outputs[-1].locate(len(result.outputs[-1]) - 1).endswith("line 23")
    assert f"{name}, line 4: malformed JSON" in warnings[0]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", CLEAN.decode().encode("utf-16"), "UTF-16"),
        ("a.jsonl", gzip.compress(CLEAN), "it is compressed"),
        ("a.jsonl.gz", gzip.compress(CLEAN)[:-9], "cut short"),
        *((f"a.jsonl{suffix}", b"", "it has no bytes") for suffix in PACKERS),
        ("a.jsonl", CLEAN.replace(b"\n", b"\r"), "rows end in CR alone"),
        ("a.jsonl", json.dumps(ROWS), "name it .json"),
        ("a.jsonl", json.dumps(ROWS, indent=1), "name it .json"),
        ("a.jsonl", json.dumps(ROWS[0], indent=1), "name it .json"),
    ],
    ids=range(11),
)
def test_a_fault_of_the_whole_file_is_not_skipped_line_by_line(read, put, name, content, cause):
    with pytest.raises(StageError, match=cause):
        read(JsonlReader(put(name, content), on_bad_lines="skip"))


def test_a_run_that_met_a_bad_line_resumes_with_skip(run, put, written):
    put("in/a.jsonl", CLEAN)
    put("in/b.jsonl", b"{\n" + CLEAN)
    with pytest.raises(StageError, match='on_bad_lines="skip"'):
        run(JsonlReader("in"), JsonlWriter("out"), checkpoint_dir="state")
    run(JsonlReader("in", on_bad_lines="skip"), JsonlWriter("out"), checkpoint_dir="state")
    assert written() == ROWS * 2


def test_a_skipped_file_costs_no_neighbour_and_says_how_many_rows_it_held(run, put):
    put("in/a.jsonl", CLEAN)
    bad = put("in/b.jsonl.gz", gzip.compress(CLEAN * 500 + b"{\n" + CLEAN)).resolve()
    put("in/c.jsonl", CLEAN)
    result = run(JsonlReader("in", files_per_task=3).with_({"JsonlReader": {"on_error": "skip"}}))
    assert [row for batch in result.outputs for row in batch] == ROWS * 2
    (failure,) = result.failures
    assert failure.files == (str(bad),)
    assert failure.error.endswith(f"skips 1,503 readable rows of {bad}")


@pytest.mark.parametrize("line", ['{"text": "jo@example.org', '"jo@example.org"'])
def test_an_error_does_not_quote_the_line(batches, put, line):
    with pytest.raises(ValueError, match=r"a\.jsonl, line 1") as error:
        batches(JsonlReader(put("a.jsonl", line)))
    assert "example" not in str(error.value)


def test_a_file_replaced_at_equal_size_is_not_read_in_pieces(put):
    lister, loader = JsonlReader(put("a.jsonl", CLEAN), batch_bytes=30).decompose()
    piece = next(lister.process(None))
    os.utime(put("a.jsonl", CLEAN[::-1]), (0, 0))
    with pytest.raises(OSError, match="changed during the run"):
        list(loader.process(piece))


def test_batches_follow_the_decoded_size_of_grouped_files(batches, put):
    for n in range(10):
        put(f"in/{n}.jsonl.gz", gzip.compress(b'{"text": "%b"}\n' % (b"x" * 9000)))
    assert [len(batch) for batch in batches(JsonlReader("in", files_per_task=10, batch_bytes=10_000))] == [
        2
    ] * 5


def test_a_compressed_file_gives_batches_before_its_end_is_read(put):
    lister, loader = JsonlReader(
        put("a.jsonl.gz", gzip.compress(CLEAN * 9000)[:-9]), batch_bytes=1000
    ).decompose()
    made = loader.process(next(lister.process(None)))
    assert next(made).to_pylist()[:3] == ROWS
    with pytest.raises(ValueError, match="cut short"):
        list(made)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("block", [1, 1 << 20])
@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
def test_an_array_gives_a_row_for_each_item(batches, put, monkeypatch, indent, block, name):
    monkeypatch.setattr(json_items, "_BLOCK", block)
    rows = [*map(json.loads, DELICATE), {"text": ' ] , \n "x" '}, {}]
    content = BOM + (json.dumps(rows, indent=indent).replace("\n", "\r\n") + "\n[ ]\n").encode()
    found = batches(
        JsonlReader(put(name, gzip.compress(content) if "gz" in name else content), batch_bytes=150)
    )
    assert repr([row for batch in found for row in batch]) == repr(rows)
    assert len(found) > 1
    assert found[1].locate(0).endswith(f"{name}, item {len(found[0]) + 1}")


def test_the_values_of_an_array_keep_their_spelling(run, put):
    run(JsonlReader(put("a.json", '[\n {\n  "n": 1.10,\n  "s": "é \\u00e9"\n }\n]')), JsonlWriter("out"))
    assert Path("out/a.jsonl").read_text() == '{"n": 1.10,"s": "é \\u00e9"}\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"a": 1},\n{"a": 2}', "line 2: malformed JSON: expected ',' or ']', but found the end"),
        ('[{"a": 1},\n\n{"a": }]', "line 3: malformed JSON"),
        ('[{"a": 1}] {"a": 2}', "line 1: malformed JSON"),
        ('[{"a": 1}, 2]', "item 2: each line must be one JSON object"),
        ("[" * 100_000, "line 1: .*nest more than 128"),
    ],
    ids=range(5),
)
def test_a_bad_array_names_the_place(read, put, content, message):
    with pytest.raises(StageError, match=rf"a\.json, {message}"):
        read(JsonlReader(put("a.json", content)))


def random_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 3 else 3)
    if kind == 3:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind == 4:
        return {f"k{n}": random_value(rng, depth + 1) for n in range(rng.randrange(3))}
    text = "".join(rng.choices(' é"\\\n\r[]{},\u2028\x85', k=rng.randrange(8)))
    return [text, rng.randrange(-99, 99) * 10.0 ** rng.randrange(-30, 30), rng.choice([None, True, 12345])][
        kind
    ]


@pytest.mark.parametrize("seed", range(12))
def test_an_array_or_indented_objects_give_the_same_rows_as_lines(batches, put, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(json_items, "_BLOCK", rng.randrange(1, 50))
    rows = [{"id": n, "v": random_value(rng)} for n in range(30)]
    spelling = {"indent": rng.choice([0, 2, "\t"]), "ensure_ascii": rng.random() < 0.5}
    text = "\n".join(json.dumps(value, **spelling) for value in ([rows] if seed % 2 else rows))
    path = put("a.json", text.replace("\n", rng.choice(["\n", "\r\n"])))
    found = batches(JsonlReader(path, batch_bytes=rng.randrange(1, 2000)))
    assert [row for batch in found for row in batch] == rows
    with pytest.raises(ValueError, match=r"a\.json, line \d+: malformed JSON"):
        batches(JsonlReader(put("a.json", text[: -rng.randrange(1, 8)]), on_bad_lines="skip"))
