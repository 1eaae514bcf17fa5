import csv
import gzip
import io
import random

import pytest

from curator_exec import SpecError, StageError
from curator_exec_stages import CsvReader

CLEAN = 'zip,text,date\n00123,"café, ""b""\nc",2020-01-02\n1e3,,NA\n'
ROWS = [
    {"zip": "00123", "text": 'café, "b"\nc', "date": "2020-01-02"},
    {"zip": "1e3", "text": "", "date": "NA"},
]


SEMICOLONS = CLEAN.replace(",", ";").replace("é;", "é,")
TABS = CLEAN.replace(",", "\t").replace("é\t", "é,")
BODY = CLEAN.partition("\n")[2]
AS_SAVED = {
    "clean.csv": CLEAN,
    "mark.csv": '\ufeff"zip"' + CLEAN[3:].rstrip(),
    "empty-rows.csv": "\n \n,,\n" + CLEAN + ",,\n  \n\n",
    "padded.csv": 'zip, text ,date,,\r\n00123,"café, ""b""\nc",2020-01-02,,\r\n1e3,,NA,,\r\n',
    "spaced.csv": 'zip, text, date\n00123, "café, ""b""\nc", 2020-01-02\n1e3, , NA\n',
    "packed.csv.gz": gzip.compress(SEMICOLONS.encode("utf-16"), mtime=0),
    "tabs.tsv": TABS,
    "tabs.csv": TABS,
    "commas.tsv": CLEAN,
    "semicolons.csv": SEMICOLONS,
    "sep.csv": "\ufeffsep=:\r\n" + SEMICOLONS.replace(";", ":"),
    "utf-16.csv": TABS.encode("utf-16"),
    "utf-16-without-mark.csv": CLEAN.encode("utf-16-be"),
    "title.csv": "Ferry survey\n" + CLEAN,
    "padded-title.csv": "Survey;;\n;;\n" + SEMICOLONS,
    "comments.csv": "# Exported: 2024-05-01 10:00\n# Source: the pier\n" + CLEAN,
    "joined.csv": CLEAN.replace("1e3", '\ufeff"zip",text,date\n1e3'),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_file_as_people_save_it_gives_the_rows_of_a_clean_one(batches, put, name):
    put(f"in/{name}", AS_SAVED[name])
    for batch_bytes in (3, 1 << 20):
        assert [row for batch in batches(CsvReader("in", batch_bytes=batch_bytes)) for row in batch] == ROWS


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (SEMICOLONS.replace(";", ":"), {"delimiter": ":"}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-8-sig"), {"encoding": "cp1252"}),
        ('"A title\nwith one quote\n' + CLEAN, {"skip_lines": 2}),
        (BODY, {"columns": ["zip", "text", "date"]}),
        (SEMICOLONS, {"columns": ["zip", "text", "date"], "skip_lines": 1, "delimiter": ";"}),
    ],
    ids=range(6),
)
def test_arguments_describe_what_a_file_does_not_show(batches, put, content, options):
    for batch_bytes in (3, 1 << 20):
        found = batches(CsvReader(put("a.csv", content), batch_bytes=batch_bytes, **options))
        assert [row for batch in found for row in batch] == ROWS


@pytest.mark.parametrize(
    ("content", "options", "values"),
    [
        ("review text\n\nLate; cold\nOn time again\n", {}, [["Late; cold"], ["On time again"]]),
        ("tag list\nred|blue\nx|y\n", {"delimiter": ","}, [["red|blue"], ["x|y"]]),
        ("Ferry survey\nname|text\nann|hi\n", {"delimiter": "|"}, [["ann", "hi"]]),
        ("a;b;c\nd\n", {"columns": ["text"]}, [["a;b;c"], ["d"]]),
        ("id,a;b,c\n1,x;y;z,w\n", {}, [["1", "x;y;z", "w"]]),
        ("name;kg, net\nann;1,5\n", {}, [["ann", "1,5"]]),
        ("name,city\n\nann,paris\nbo,rome\n", {}, [["ann", "paris"], ["bo", "rome"]]),
        ("country,2020\nMali,n/a\nPeru,5\n", {}, [["Mali", "n/a"], ["Peru", "5"]]),
        ('n,text\n1,"It cost\n1,000 in all"\n', {}, [["1", "It cost\n1,000 in all"]]),
        ('n\ttext\n1\t"a\nb\tc"\n', {"quote": '"'}, [["1", "a\nb\tc"]]),
    ],
    ids=range(10),
)
def test_rows_are_not_taken_for_a_title_a_header_or_another_dialect(batches, put, content, options, values):
    (batch,) = batches(CsvReader(put("a.csv", content), **options))
    assert [list(row.values()) for row in batch] == values


def test_any_table_that_the_csv_module_writes_is_read_without_arguments(batches, put):
    rng = random.Random(0)
    words = ["ferry", "a;b", "1,5", "x|y", "tab\tbed", 'say "hi"', "it's", "two\n\nlines", " é ", "7"]
    for _ in range(60):
        names = rng.sample(["id", "text", "first name", "l'année", "price (€)"], rng.randint(2, 5))
        rows = [[" ".join(rng.choices(words, k=3)) for _ in names] for _ in range(rng.randint(1, 5))]
        text = io.StringIO()
        writer = csv.writer(text, delimiter=rng.choice(",;\t|"), quoting=rng.choice([0, csv.QUOTE_ALL]))
        writer.writerows([names, *rows])
        (batch,) = batches(CsvReader(put("a.csv", text.getvalue().encode(rng.choice(["utf-8", "utf-16"])))))
        assert batch.to_pylist() == [dict(zip(names, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "1,2\n", "line 5: 2 values for 3 columns"),
        (CLEAN + '1,"open,3\n4,5,6\n', "line 5: .*quote that is not closed"),
        (CLEAN.encode("cp1252"), "line 2: the text is not utf-8: set encoding.*cp1252(?!.*on_bad_lines)"),
        ("review text\nLate, cold\nDry, warm\n", "line 2: 2 values for 1 columns"),
        ("Survey,2024-05-01\n,\nname,text\nann,hi\n", "line 1 looks like a title"),
        ("Exported by,Ann\n,\nid,text\n1,hi\n", "line 1 looks like a title"),
        ("Who,,Scores\nname,city,n\nann,paris,1\n", "line 1 looks like a title"),
        ("A title,,\ncountry,2020,2021\nMali,1,2\n", "line 1: .*title above the header"),
        ("tag list\nred|blue\ngreen|black\n", "line 1 may be a title .* delimiter='[|]' .* delimiter=','"),
        ("a,a\n1,2\n", "line 1: the header repeats 'a'"),
        ("a,b\n1,2\nb,a\n3,4\n", "line 3: a second header names the columns in another order"),
        ("word\nferry\nword\n", "line 3 equals the header"),
        ('id\ttext\na\t"Late\nb\tOn time\nc\tThe step is 12"\n', "line 2: a quote joins .* the next 2"),
        ('id,text\n1,"Late\n2,The step is 12"\n', "line 2: a quote joins .* the next 1"),
        (b"PK\x03\x04" + bytes(26) + b"[Content_Types].xml", "line 1: it is a spreadsheet's workbook"),
        (gzip.compress(b"a,b\n", mtime=0), "line 1: it is compressed"),
    ],
    ids=range(16),
)
def test_a_fault_names_line_and_cause(batches, put, content, message):
    for batch_bytes in (3, 1 << 20):
        with pytest.raises(ValueError, match=rf"a\.csv, {message}"):
            batches(CsvReader(put("a.csv", content), batch_bytes=batch_bytes))


def test_quotes_can_be_plain_text(read, put):
    path = put("a.tsv", 'text\tn\n"Hi," he said\t1\n"\t2\n')
    assert [row["text"] for row in read(CsvReader(path, quote=None, batch_bytes=5))] == ['"Hi," he said', '"']


def test_a_column_without_a_name_keeps_its_values(read, put):
    assert read(CsvReader(put("a.csv", ",text\n0,a\n"))) == [{"column_1": "0", "text": "a"}]


def test_a_long_value_is_read_and_the_csv_modules_limit_stays(read, put):
    limit = csv.field_size_limit()
    assert read(CsvReader(put("a.csv", "text\n" + "x" * (limit + 1)))) == [{"text": "x" * (limit + 1)}]
    assert csv.field_size_limit() == limit


def test_a_large_file_becomes_many_sources(run, put):
    result = run(CsvReader(put("a.csv", "n,text\n" + '1,"two\nlines"\n' * 1000), batch_bytes=1000))
    assert result.stages["CsvReader.list"].tasks_out >= 14
    assert result.stages["CsvReader"].rows_out == 1000


@pytest.mark.parametrize("seed", range(20))
def test_any_split_agrees_with_the_csv_module(batches, put, seed):
    rng = random.Random(seed)

    def cell():
        if rng.random() < 0.4:
            return "x" + "".join(rng.choices('é" ', k=rng.randrange(4)))
        return '"\ufeff' + "".join(rng.choices('a,"\n\r', k=rng.randrange(8))).replace('"', '""') + '"'

    ends = rng.choice([["\n"], ["\r\n"], ["\r"], ["\n", "\r\n", "\n\n", "\r"]])
    content = "a,b\n" + "".join(f"{cell()},{cell()}{rng.choice(ends)}" for _ in range(30))
    path = put("a.csv", content)
    whole, split = batches(CsvReader(path)), batches(CsvReader(path, batch_bytes=rng.randint(1, 60)))
    assert [row for batch in split for row in batch] == list(csv.DictReader(io.StringIO(content, newline="")))
    assert [b.locate(n) for b in split for n in range(len(b))] == [whole[0].locate(n) for n in range(30)]
    assert len(split) > 5


@pytest.mark.parametrize(
    "options",
    [{"delimiter": "::"}, {"quote": ""}, {"encoding": "utf-9"}, {"skip_lines": -1}, {"columns": "a"}],
)
def test_bad_arguments_are_refused_on_construction(options):
    with pytest.raises(SpecError, match=f"CsvReader: {next(iter(options))}="):
        CsvReader("in", **options)


def test_escapes(read, put):
    path = put("a.csv", 'a,b\n"say \\"hi, you\\"",x\\,y\n"a\\\\","C:\\temp ""q"""\none\\\ntwo,\\N\n')
    assert read(CsvReader(path, escape="\\", batch_bytes=5)) == [
        {"a": 'say "hi, you"', "b": "x,y"},
        {"a": "a\\", "b": 'C:\\temp "q"'},
        {"a": "one\ntwo", "b": "\\N"},
    ]
    with pytest.raises(StageError, match=r"line 2: .*set escape="):
        read(CsvReader(path))


@pytest.mark.parametrize("content", ["a,b\n1,x,\n2,,\n", "a,b,\n1,x\n2,\n", "a,b,\n1,x,\n2,,,\n"])
def test_a_delimiter_at_the_end_of_a_line(read, put, content):
    assert read(CsvReader(put("a.csv", content))) == [{"a": "1", "b": "x"}, {"a": "2", "b": ""}]


@pytest.mark.parametrize("bad", [b"x,y,z", b"x", b'x,"never closed', b'x,"a"b', b"x,caf\xe9", b'x,"y\n",z'])
@pytest.mark.parametrize("batch_bytes", [3, 20, 1 << 20])
def test_a_skipped_record_costs_one_row(run, put, bad, batch_bytes):
    good = b'1,plain\n2,"two\nlines"\n'
    path = put("a.csv", b"n,text\n" + good + bad + b"\n" + good + bad + b"\n3,last")
    result = run(CsvReader(path, on_bad_lines="skip", batch_bytes=batch_bytes))
    assert [row["text"] for batch in result.outputs for row in batch] == ["plain", "two\nlines"] * 2 + [
        "last"
    ]
    assert result.stages["CsvReader"].drops == {"bad_line": 2}
    last = result.outputs[-1]
    assert last.locate(len(last) - 1).endswith(f"line {10 + 2 * bad.count(10)}")


@pytest.mark.parametrize("seed", range(20))
def test_skipping_gives_the_same_rows_however_the_file_is_split(batches, put, seed):
    rng = random.Random(seed)
    path = put(
        "a.csv",
        "a,b\n" + "".join(rng.choices(["x,y\n", '"p\nq",r\n', '"', ",", "\n"], [9, 9, 1, 1, 1], k=60)),
    )
    whole, split = (batches(CsvReader(path, on_bad_lines="skip", batch_bytes=n)) for n in (10_000, 9))
    assert [row for batch in split for row in batch] == whole[0].to_pylist()


def test_a_bad_header_is_never_skipped(read, put):
    with pytest.raises(StageError, match="line 1: the text is not utf-8"):
        read(CsvReader(put("a.csv", b"caf\xe9,b\n1,2\n3,4\n"), on_bad_lines="skip"))
