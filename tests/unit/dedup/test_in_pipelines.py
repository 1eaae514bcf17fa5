"""Dedup among other stages: rows, the record, the reference set and mistakes."""

import re

import pytest

from curator_exec import CuratorError, Pipeline, SpecError, StageError, stage
from curator_exec_stages import (
    DocumentBatch,
    ExactDedup,
    FuzzyDedup,
    JsonlReader,
    JsonlWriter,
    ParquetWriter,
    WordCountFilter,
)
from curator_exec_stages._documents import origin

both = pytest.mark.parametrize("dedup", [ExactDedup, FuzzyDedup])


def run(*stages, inputs=None):
    return Pipeline("test", stages).run(inputs, backend="local")


@both
def test_rows_come_out_byte_for_byte(dedup, tmp_path):
    lines = [
        b'{"text": "one",  "zip": "00123", "n": 1.10, "big": 123456789012345678901234567890}\n',
        b'{"text": "\\u006fne"}\n',
        '{"when":"2023-03-18 02:26:07","text":"中文 😀 \u2028 \\ud800","nested":{"a":[null]}}\n'.encode(),
    ]
    (tmp_path / "a.jsonl").write_bytes(b"".join(lines))
    run(JsonlReader(tmp_path / "a.jsonl"), dedup(), JsonlWriter(tmp_path / "out"))
    assert (tmp_path / "out" / "a.jsonl").read_bytes() == lines[0] + lines[2]


def test_several_dedups_share_a_pipeline_with_other_stages(kit):
    texts = ["short", kit.text(1), kit.text(1), kit.near(1), kit.text(2), kit.text(2, 130), kit.text(3)]
    stages = [
        ExactDedup(),
        WordCountFilter(min_words=2),
        FuzzyDedup(),
        FuzzyDedup(0.6),
        ExactDedup(name="last"),
    ]
    result = kit.run(stages, texts)
    assert kit.ids(result) == [1, 4, 6]
    assert (result.stages["FuzzyDedup"].rows_out, result.stages["last"].rows_in) == (4, 3)


@both
def test_empty_batches_pass_and_equal_batches_stay_apart(dedup, tmp_path):
    empty, one = DocumentBatch([]), DocumentBatch([{"text": "a"}])
    assert run(dedup(), inputs=[empty, one, empty, one]).outputs == [empty, one, empty, empty]
    assert run(dedup(), inputs=[empty]).outputs == [empty]
    assert run(dedup(), inputs=[]).outputs == []


@pytest.mark.parametrize("where", [1, 2], ids=["before", "after"])
def test_a_batch_that_is_split_beside_dedup_is_written_whole(kit, tmp_path, where):
    @stage
    def halves(batch):
        yield batch.take(range(len(batch) // 2))
        yield batch.take(range(len(batch) // 2, len(batch)))

    data = kit.write(tmp_path / "a.jsonl", a="1", b="2", c="1", d="3")
    stages = [JsonlReader(data), ExactDedup(), JsonlWriter(tmp_path / "out")]
    stages.insert(where, halves)
    run(*stages)
    assert [row["id"] for row in kit.read(tmp_path / "out")] == ["a", "b", "d"]


@pytest.mark.slow
def test_a_pipeline_can_run_again_and_children_can_be_tuned(kit):
    stage = FuzzyDedup().with_({"FuzzyDedup.index": {"max_calls": 1}})
    assert kit.ids(kit.run([stage], ["a", "b", "b", "a"])) == [0, 1]
    assert kit.ids(kit.run([stage], ["b", "c", "a"])) == [0, 1, 2]


def test_the_record_names_the_match_and_the_survivor(kit, tmp_path):
    a, b, c = (" ".join(f"w{i}" for i in range(start, start + 104)) for start in (0, 8, 16))
    first, second = (
        kit.write(tmp_path / "in/1.jsonl", x="x", a=a),
        kit.write(tmp_path / "in/2.jsonl", b=b, c=c),
    )
    record = tmp_path / "new" / "removed.jsonl"
    assert kit.ids(run(JsonlReader(tmp_path / "in"), FuzzyDedup(removed_path=record))) == ["x", "a"]
    assert [(line["removed_id"], line["matched_id"]) for line in kit.read(record)] == [("b", "a"), ("c", "b")]
    assert kit.read(record)[1] == {
        "removed_id": "c",
        "removed_at": f"{second}, line 2",
        "matched_id": "b",
        "matched_at": f"{second}, line 1",
        "kept_id": "a",
        "kept_at": f"{first}, line 2",
        "similarity": 92 / 108,
        "kept_in_reference": False,
    }
    run(JsonlReader(tmp_path / "in"), FuzzyDedup(0.9, removed_path=record))
    assert record.read_bytes() == b""


def test_the_record_has_true_line_numbers_in_a_split_file_and_counts_them_once(kit, tmp_path, monkeypatch):
    data = kit.write(tmp_path / "a.jsonl", **{str(line): f"text {line % 70}" for line in range(1, 201)})
    counted, real = [], origin.count_lines

    def count_lines(file, size):
        counted.append(size)
        return real(file, size)

    monkeypatch.setattr(origin, "count_lines", count_lines)
    run(JsonlReader(data, batch_bytes=300), ExactDedup(removed_path=tmp_path / "removed.jsonl"))
    assert [(line["removed_at"], line["kept_at"]) for line in kit.read(tmp_path / "removed.jsonl")] == [
        (f"{data}, line {line}", f"{data}, line {(line - 1) % 70 + 1}") for line in range(71, 201)
    ]
    assert 0 < sum(counted) < 2 * data.stat().st_size


def test_other_fields_can_hold_the_text_and_the_id(kit, tmp_path):
    rows = [{"url": "\ud800", "body": "a", "text": "1"}, {"body": "a", "text": "2"}]
    stage = ExactDedup(text_field="body", id_field="url", removed_path=tmp_path / "removed.jsonl")
    assert run(stage, inputs=[DocumentBatch(rows)]).outputs == [DocumentBatch(rows[:1])]
    assert [(r["removed_id"], r["kept_id"]) for r in kit.read(tmp_path / "removed.jsonl")] == [
        (None, "\ud800")
    ]


@pytest.mark.parametrize("form", ["path", "reader", "parquet"])
def test_a_reference_set_removes_from_the_input_only(kit, tmp_path, form):
    old = kit.write(tmp_path / "old.jsonl", A=kit.text("A"), B=kit.text("B"), B2=kit.text("B"))
    new = kit.write(tmp_path / "new.jsonl", nearA=kit.near("A"), C=kit.text("C"), nearC=kit.near("C"))
    run(JsonlReader(old), ParquetWriter(tmp_path / "old"))
    reference = {"path": old, "reader": JsonlReader(old, batch_bytes=1000), "parquet": tmp_path / "old"}[form]
    result = run(JsonlReader(new), FuzzyDedup(reference=reference, removed_path=tmp_path / "removed.jsonl"))
    assert kit.ids(result) == ["C"]
    assert dict(result.stages["FuzzyDedup"].drops) == {"in_reference": 1, "near_duplicate": 1}
    record = [
        (r["removed_id"], r["kept_id"], r["kept_in_reference"]) for r in kit.read(tmp_path / "removed.jsonl")
    ]
    assert record == [("nearA", "A", True), ("nearC", "C", False)]


@pytest.mark.parametrize("name", ["old.csv", "old.warc"])
def test_a_reference_set_may_be_in_any_format(kit, tmp_path, name):
    page = f"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n<html><body><p>{kit.text(1)}</p></body></html>"
    warc = "WARC/1.0\r\nWARC-Type: response\r\nWARC-Target-URI: http://example.org/\r\n"
    warc += f"Content-Length: {len(page)}\r\n\r\n{page}\r\n\r\n"
    (tmp_path / name).write_bytes({"old.csv": f"text\n{kit.text(1)}\n", "old.warc": warc}[name].encode())
    assert kit.ids(kit.run([FuzzyDedup(reference=tmp_path)], [kit.near(1), kit.text(2)])) == [1]


def test_a_run_cannot_overwrite_its_reference_set(kit, tmp_path):
    run(JsonlReader(kit.write(tmp_path / "a.jsonl", a="a")), JsonlWriter(tmp_path / "out"))
    with pytest.raises(SpecError, match="holds this run's input"):
        kit.run([ExactDedup(reference=tmp_path / "out"), JsonlWriter(tmp_path / "out")], ["a", "b"])
    assert kit.read(tmp_path / "out") == [{"id": "a", "text": "a"}]


def test_an_earlier_record_is_not_read_as_input(kit, tmp_path):
    kit.write(tmp_path / "a.jsonl", a="a", b="a")
    stages = JsonlReader(tmp_path), ExactDedup(removed_path=tmp_path / "removed.jsonl")
    assert kit.ids(run(*stages)) == ["a"]
    with pytest.raises(SpecError, match="is among this run's input"):
        run(*stages)


def test_a_missing_or_mixed_reference_set_is_refused(kit, tmp_path):
    with pytest.raises(CuratorError, match="old does not exist"):
        kit.run([ExactDedup(reference=tmp_path / "old")], ["a"])
    kit.write(tmp_path / "old" / "a.jsonl", a="a")
    (tmp_path / "old" / "b.parquet").touch()
    with pytest.raises(CuratorError, match="both JSONL and Parquet"):
        kit.run([ExactDedup(reference=tmp_path / "old")], ["a"])


def test_the_record_never_replaces_data_or_another_record(kit, tmp_path):
    data = kit.write(tmp_path / "data.jsonl", a="a")
    with pytest.raises(CuratorError, match="among this run's input"):
        run(JsonlReader(data), ExactDedup(removed_path=data))
    with pytest.raises(CuratorError, match="holds other data"):
        run(ExactDedup(removed_path=data), inputs=kit.batches(["a"]))
    assert kit.read(data) == [{"id": "a", "text": "a"}]
    with pytest.raises(CuratorError, match="is a folder"):
        run(ExactDedup(removed_path=tmp_path), inputs=kit.batches(["a"]))
    with pytest.raises(CuratorError, match="give each its own"):
        run(
            JsonlReader(data),
            ExactDedup(removed_path=tmp_path / "r"),
            FuzzyDedup(removed_path=tmp_path / "r"),
        )


@both
def test_bad_rows_are_named(kit, dedup, tmp_path):
    data = kit.write(tmp_path / "a.jsonl", a="fine", b=0)
    with pytest.raises(StageError, match=r"a\.jsonl, line 2: field 'text' holds int"):
        run(JsonlReader(data), FuzzyDedup())
    data = kit.write(tmp_path / "a.jsonl", a="fine")
    with pytest.raises(StageError, match=r"a\.jsonl: no row has the field 'body'"):
        run(JsonlReader(data), dedup(text_field="body"))
    with pytest.raises(StageError, match=r"a\.jsonl: no row has the field 'body'"):
        run(dedup(text_field="body", reference=data), inputs=[DocumentBatch([{"body": None}])])
    with pytest.raises(StageError, match="expected a DocumentBatch, not str"):
        run(dedup(), inputs=["text"])


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("threshold", value) for value in (0, 80, "0.8", True, float("nan"))),
        *(("ngram", value) for value in (0, 2.0, 65)),
        ("text_field", ""),
        ("id_field", None),
        ("reference", 3),
        ("text_field", []),
        ("work_dir", 3),
        ("removed_path", True),
    ],
)
def test_bad_arguments_are_refused_at_once(field, value):
    with pytest.raises(SpecError, match=re.escape(f"stage 'FuzzyDedup': {field}={value!r}: use")):
        FuzzyDedup(**{field: value})


@pytest.mark.parametrize("child", ["ExactDedup.pair", "ExactDedup.index_reference"])
def test_work_that_other_rows_depend_on_cannot_be_skipped(kit, tmp_path, child):
    stage = ExactDedup(reference=kit.write(tmp_path / "old.jsonl", a="a"))
    with pytest.raises(CuratorError, match="let duplicates through"):
        kit.run([stage.with_({child: {"on_error": "skip"}})], ["a"])


def test_a_preview_says_what_each_copy_matched_and_leaves_no_file(kit, tmp_path, capsys):
    data = kit.write(tmp_path / "a.jsonl", a=kit.text(1), b=kit.text(2), c=kit.near(1))
    dedup = FuzzyDedup(removed_path=tmp_path / "removed.jsonl", work_dir=tmp_path / "work")
    assert kit.ids(Pipeline("test", [JsonlReader(data), dedup]).preview()) == ["a", "b"]
    assert "similarity 0.99 to" in " ".join("".join(capsys.readouterr()).split())
    assert list(tmp_path.iterdir()) == [data]
