import functools
import gzip
import hashlib
import io
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curator_exec import Pipeline, SpecError, StageError
from curator_exec_stages import (
    CsvReader,
    DownloadRequest,
    DownloadSource,
    DownloadStage,
    JsonlWriter,
    UrlListReader,
    UrlListSource,
)

MD5 = hashlib.md5(b"a").hexdigest()


def run(*stages, **options):
    return Pipeline("p", stages).run(backend="local", **options)


def rows(result):
    return [row for batch in result.outputs for row in batch]


def test_a_list_is_downloaded_once_for_each_url(server, tmp_path):
    a, b = server.add("/a", b"a"), server.add("/b", b"b")
    (tmp_path / "urls.txt").write_text(f"# two files\n{a}\n\n{b}\n{a}#top {MD5}\n")
    result = run(UrlListReader(tmp_path / "urls.txt"), DownloadStage(tmp_path / "files"))
    assert [Path(file).read_bytes() for file in result.outputs] == [b"a", b"b"]
    assert result.stages["UrlListReader"].drops == {"repeated URL": 1}
    assert server.take_paths() == ["/a", "/b"]


@pytest.mark.parametrize("seed", range(10))
def test_a_list_reads_the_same_however_it_was_saved(server, tmp_path, seed):
    rng = random.Random(seed)
    wanted = [
        DownloadRequest(f"{server.url}/é,{n}?a=1&b", checksum=rng.choice([None, MD5])) for n in range(9)
    ]
    lines = [rng.choice(["", " ", "\t"]) + rng.choice(" \t").join([r.url, r.checksum or ""]) for r in wanted]
    text = "".join(line + rng.choice(["\n", "\r\n", "\r", "\n\n", "\n # note\n"]) for line in lines)
    (tmp_path / "urls").write_bytes(text.rstrip().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    assert list(UrlListReader(tmp_path / "urls").process(None)) == wanted


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("{0}/a\nb.txt", "utf-8", r"urls, line 2: 'b\.txt' is not a URL"),
        ("# nothing", "utf-8", "lists no URL"),
        ("{0}/my file", "utf-8", "line 1: .*%20"),
        ("{0}/a\n{0}/é", "cp1252", "line 2: this is not UTF-8"),
        (f"{{0}}/a {MD5}\n{{0}}/a {MD5[::-1]}", "utf-8", "two checksums"),
    ],
)
def test_a_bad_list_is_refused_before_any_download(server, tmp_path, text, encoding, message):
    (tmp_path / "urls").write_text(text.format(server.url), encoding)
    with pytest.raises(SpecError, match=message):
        run(UrlListReader(tmp_path / "urls"), DownloadStage(tmp_path / "files"))
    assert not server.requests


def test_each_format_is_read_by_its_extension(server, tmp_path):
    parquet = io.BytesIO()
    pq.write_table(pa.table({"text": ["c"]}), parquet)
    files = {
        "/a.jsonl.gz": gzip.compress(b'{"text": "a"}\n'),
        "/b.CSV?download=1": b"text,zip\nb,00123\n",
        "/c.parquet": parquet.getvalue(),
        "/empty.jsonl": b"",
    }
    urls = [server.add(path, body) for path, body in files.items()]
    found = rows(run(UrlListSource(tmp_path, urls=urls)))
    assert found == [{"text": "a"}, {"text": "b", "zip": "00123"}, {"text": "c"}]


def test_rows_keep_their_bytes_and_equal_names_stay_apart(server, tmp_path):
    lines = [b'{"price": 1.10, "text": "\\u00e9"}\n', b'{"text":"b"}\n']
    urls = [server.add(f"/{n}/data.jsonl", line) for n, line in enumerate(lines)]
    result = run(UrlListSource(tmp_path / "files", urls=urls), JsonlWriter(tmp_path / "out"))
    assert [Path(path).read_bytes() for path in result.outputs] == lines
    assert all(path.endswith("-data_jsonl.batch-00000.jsonl") for path in result.outputs)


def test_an_unknown_extension_is_refused_unless_a_reader_is_given(server, tmp_path):
    urls = [server.add("/export", b"a;b\n1;2\n")]
    with pytest.raises(SpecError, match="/export does not end like a JSONL"):
        run(UrlListSource(tmp_path, urls=urls))
    assert not server.requests
    source = UrlListSource(tmp_path, urls=urls, reader=functools.partial(CsvReader, delimiter=";"))
    assert rows(run(source)) == [{"a": "1", "b": "2"}]


def test_a_file_that_cannot_be_read_is_named_with_its_line(server, tmp_path):
    url = server.add("/a.jsonl", b"{}\nnot json\n")
    with pytest.raises(StageError, match=f"read_records.*cannot read {url} .*line 2"):
        run(UrlListSource(tmp_path, urls=[url]))


def test_a_checkpoint_resumes_with_more_urls_and_a_higher_limit(server, tmp_path):
    urls = [server.add(f"/{n}.jsonl", b'{"n": %d}' % n) for n in range(4)]

    def resume(urls, limit):
        source = UrlListSource(tmp_path / "files", urls=urls, limit=limit)
        return run(source, JsonlWriter(tmp_path / "out"), checkpoint_dir=tmp_path / "checkpoint")

    resume(urls[1:], limit=2)
    assert server.take_paths() == ["/1.jsonl", "/2.jsonl"]
    assert resume(urls, limit=None).sources_skipped == 2
    assert server.take_paths() == ["/0.jsonl", "/3.jsonl"]
    written = sorted(path.read_bytes().strip() for path in (tmp_path / "out").glob("*.jsonl"))
    assert written == [b'{"n": %d}' % n for n in range(4)]


class Lines(DownloadSource):
    def __init__(self, download_dir, index):
        super().__init__(download_dir)
        self.index = index

    def list_urls(self):
        return self.fetch(self.index).decode().split()

    def read_records(self, file):
        for line in Path(file).read_text().splitlines():
            yield {"line": line}

    def extract(self, record):
        return {"square": int(record["line"]) ** 2} if record["line"] else None


def test_a_source_of_your_own(server, tmp_path, waits):
    url = server.add("/numbers", "\n".join(["", *map(str, range(10_500))]).encode())
    result = run(Lines(tmp_path, server.add("/index", url.encode(), {"status": 503})))
    assert rows(result) == [{"square": n**2} for n in range(10_500)]
    assert len({batch.name for batch in result.outputs}) == 2
    assert result.stages["extract"].drops == {"nothing to extract": 1}


def test_a_record_that_cannot_be_extracted_is_located(server, tmp_path):
    url = server.add("/numbers", b"1\nx")
    with pytest.raises(StageError, match=r"extract.*numbers.*row 2: ValueError"):
        run(Lines(tmp_path, server.add("/index", url.encode())))


@pytest.mark.parametrize("bad", [{"limit": 0}, {"urls": None}, {"reader": "csv"}, {"max_attempts": 0}])
def test_bad_arguments_are_refused(tmp_path, bad):
    with pytest.raises(SpecError, match=next(iter(bad))):
        UrlListSource(tmp_path, **{"urls": [], **bad})


def test_a_preview_downloads_little_and_keeps_nothing(server, tmp_path):
    urls = [server.add(f"/{n}.jsonl", b'{"text": "a"}\n' * 10) for n in range(30)]
    server.delay = 0.11  # Quicker calls would be packed into one message, and made together.
    result = Pipeline("p", [UrlListSource(tmp_path / "files", urls=urls)]).preview(rows=15)
    assert sum(map(len, result.outputs)) == 15
    assert len(server.requests) <= 3
    assert not list(tmp_path.iterdir())
