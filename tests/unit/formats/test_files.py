import gzip
import os
import uuid
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from curator_exec import Pipeline, SpecError, StageError
from curator_exec_stages import FileReader, ParquetWriter, PdfReader, TextReader, WordCountFilter

TEXT = "Très bien\nLate again\n"


def pdf(*pages):
    """A PDF with these lines on each page."""
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>",
    ]
    for lines in pages:
        stream = "BT /F1 12 Tf 14 TL 20 150 Td " + " ".join(f"({line}) Tj T*" for line in lines) + " ET"
        objects.append(f"<</Length {len(stream)}>>\nstream\n{stream}\nendstream")
        box = "/MediaBox[0 0 300 200]/Resources<</Font<</F1 3 0 R>>>>"
        objects.append(f"<</Type/Page/Parent 2 0 R{box}/Contents {len(objects)} 0 R>>")
    kids = " ".join(f"{number} 0 R" for number in range(5, len(objects) + 1, 2))
    objects[1] = f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"
    text, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(text):010d} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    text += f"xref\n0 {size}\n{table}trailer\n<</Size {size}/Root 1 0 R>>\nstartxref\n{len(text)}\n%%EOF\n"
    return text.encode("cp1252")


def by_name(result, field):
    return {Path(row["path"]).name: row[field] for batch in result.outputs for row in batch}


def test_each_file_is_a_row_of_its_bytes(run, put):
    files = {
        "a.bin": b"\0\1",
        "a.bin.gz": gzip.compress(b"\0\1"),
        "empty": b"",
        os.fsdecode(b"caf\xe9"): b"x",
    }
    for name, content in files.items():
        put(f"in/year=2024/{name}", content)
    put("in/.DS_Store", b"hidden")
    run(FileReader("in"), ParquetWriter("out"))
    rows = pq.read_table("out").to_pylist()
    assert sorted(row["bytes"] for row in rows) == sorted(files.values())
    assert rows[0] == {"path": os.path.abspath("in/year=2024/a.bin"), "bytes": b"\0\1", "year": 2024}
    assert list(by_name(run(FileReader("in", extensions="BIN")), "bytes")) == ["a.bin"]


def test_batches_are_cut_by_bytes(run, put):
    for number in range(70):
        put(f"in/{number:02d}", bytes(1000 if number != 30 else 9000))
    batches = run(FileReader("in", batch_bytes=4000)).outputs
    assert [Path(path).name for batch in batches for path in batch.column("path")] == sorted(os.listdir("in"))
    assert {sum(map(len, batch.column("bytes"))) for batch in batches} <= {1000, 2000, 3000, 4000, 9000}
    assert len(batches) < 30


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", TEXT, {}),
        ("a.MD", "\ufeff" + TEXT.replace("\n", "\r\n"), {}),
        ("a.txt", TEXT.encode("utf-16"), {}),
        ("a.txt", TEXT.encode("cp1252"), {"encoding": "cp1252"}),
        ("a.txt.gz", gzip.compress(TEXT.encode(), mtime=0), {}),
        ("a.tex", TEXT, {"extensions": [".tex"]}),
    ],
    ids=range(6),
)
def test_text_as_people_save_it(read, put, name, content, options):
    path = put(f"in/{name}", content)
    assert read(TextReader("in", **options)) == [{"path": str(path.absolute()), "text": TEXT}]


@pytest.mark.parametrize("files_per_task", [1, 10])
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("b.txt", b"one\n" + TEXT.encode("cp1252"), "b.txt, line 2: the text is not utf-8"),
        ("b.txt", bytes(50), "b.txt holds NUL"),
        ("b.txt", "x" * 101, "b.txt is larger than max_file_bytes=100"),
        ("b.txt.gz", gzip.compress(b"x" * 9000, mtime=0), "b.txt.gz, once unpacked, is larger"),
        ("b.txt.gz", gzip.compress(b"ferry", mtime=0)[:-4], "b.txt.gz is damaged"),
    ],
    ids=range(5),
)
def test_a_broken_file_costs_that_file_alone(run, put, name, content, cause, files_per_task):
    put("in/a.txt", "first")
    put("in/c.txt", "last")
    put(f"in/{name}", content)
    reader = TextReader("in", max_file_bytes=100, files_per_task=files_per_task)
    result = run(reader, WordCountFilter(min_words=1))
    assert by_name(result, "text") == {"a.txt": "first", "c.txt": "last"}
    (failure,) = result.failures
    assert cause in failure.error
    with pytest.raises(StageError, match=cause):
        run(reader.with_({"TextReader": {"on_error": "raise"}}))


def test_a_preview_goes_on_past_a_broken_file(put):
    put("in/a.txt", b"caf\xe9")
    put("in/b.txt", "whole")
    result = Pipeline("p", [TextReader("in")]).preview()
    assert result.stages["TextReader"].rows_out == 1
    assert ["a.txt, line 1" in failure.error for failure in result.failures] == [True]


def test_a_refused_file_is_read_when_the_run_is_resumed_with_a_higher_limit(run, put):
    put("in/a", b"small")
    put("in/b", bytes(200))
    for limit, rows in ((100, 1), (200, 2)):
        run(FileReader("in", max_file_bytes=limit), ParquetWriter("out"), checkpoint_dir="checkpoint")
        assert pq.read_table("out").num_rows == rows


def test_a_pdf_gives_the_text_of_its_pages(run, put):
    pytest.importorskip("pypdfium2")
    whole = pdf(["Très bien,", "the fer-", "ry is late"], [], ["Page three"])
    files = {
        "a.pdf": whole,
        "cut.pdf": whole[:-200],
        "page.pdf": b"<html>",
        "empty.pdf": b"",
        "z": pdf(["Last"]),
    }
    for name, content in files.items():
        put(f"in/{name}", content)
    result = run(PdfReader("in", files_per_task=5))
    assert by_name(result, "text") == {"a.pdf": "Très bien,\nthe ferry is late\n\nPage three", "z": "Last"}
    assert result.stages["PdfReader"].metrics == {"pages": 4, "pages_without_text": 1}
    causes = ["cut.pdf is cut short", "empty.pdf cannot be read as PDF", "page.pdf cannot be read as PDF"]
    assert all(cause in failure.error for cause, failure in zip(causes, result.failures, strict=True))


@pytest.mark.parametrize(
    "options", [{"extensions": "*.txt"}, {"extensions": []}, {"max_file_bytes": 0}, {"encoding": "x"}]
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(SpecError, match=f"TextReader: {next(iter(options))}="):
        TextReader("in", **options)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_an_object_that_the_store_unpacks_on_the_way(read, monkeypatch, name):
    """As Google Cloud Storage does, if the object's content encoding is gzip."""
    info, cat_file = MemoryFileSystem.info, MemoryFileSystem.cat_file
    url = f"memory://{uuid.uuid4().hex}/{name}"
    MemoryFileSystem().pipe(url, gzip.compress(TEXT.encode() * 100))
    monkeypatch.setattr(MemoryFileSystem, "info", lambda *a, **k: info(*a, **k) | {"contentEncoding": "gzip"})
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda *a, **k: gzip.decompress(cat_file(*a, **k)))
    assert [row["text"] for row in read(TextReader(url))] == [TEXT * 100]
