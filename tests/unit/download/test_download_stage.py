import bz2
import gzip
import hashlib
import json
import lzma
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from importlib.metadata import version
from pathlib import Path

import pytest

from curator_exec import CuratorError, Pipeline, SpecError, StageError
from curator_exec_stages import DownloadRequest, DownloadStage

BODY = random.Random(0).randbytes(1000)
OTHER = random.Random(1).randbytes(1000)
SHA256 = hashlib.sha256(BODY).hexdigest()
NO_VERSION = {"headers": {"ETag": None}}
NO_LENGTH = {"headers": {"Content-Length": None}}

pytestmark = pytest.mark.usefixtures("waits")


def fetch(folder, task, **options):
    stage = DownloadStage(folder, **options)
    try:
        return Path(stage.process(task))
    finally:
        stage.teardown()


def run(folder, urls, checkpoint_dir=None, **options):
    stage = DownloadStage(folder, **options).with_(on_error="skip")
    return Pipeline("p", [stage]).run(urls, backend="local", checkpoint_dir=checkpoint_dir)


def finished(folder):
    return sorted(path for path in folder.iterdir() if path.is_file())


def ranges(server):
    return [headers.get("Range") for _, headers in server.requests]


def test_two_503s_then_one_good_file_with_growing_waits(server, tmp_path, waits):
    result = run(tmp_path, [server.add("/a.bin", BODY, {"status": 503}, {"status": 503})], backoff_s=1)
    assert [path.read_bytes() for path in finished(tmp_path)] == [BODY]
    assert [Path(file) for file in result.outputs] == finished(tmp_path)
    assert [int(wait) for wait in waits] == [1, 2]
    metrics = result.stages["DownloadStage"].metrics
    assert metrics == {"download_retries": 2, "files_downloaded": 1, "bytes_downloaded": 1000}


@pytest.mark.parametrize("status", [404, 403, 204, 206])
def test_a_lasting_answer_is_reported_and_not_retried(server, tmp_path, status):
    url = server.add("/a", BODY, {"status": status})
    with pytest.raises(StageError, match=f"{url}: HTTP {status}"):
        Pipeline("p", [DownloadStage(tmp_path)]).run([url], backend="local")
    assert server.take_paths() == ["/a"]
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_attempts_and_waits_are_bounded(server, tmp_path, waits):
    url = server.add("/a", BODY, *[{"status": 500}] * 9)
    with pytest.raises(CuratorError, match=r"HTTP 500.*gave up after 4 attempts"):
        fetch(tmp_path, url, max_attempts=4, backoff_s=4, max_wait_s=6)
    assert len(server.requests) == 4
    assert waits[1:] == [6, 6]


@pytest.mark.parametrize(("value", "least", "most"), [("40", 40, 40), ("date", 90, 100), ("soon", 0.5, 0.7)])
def test_retry_after_is_honoured(server, tmp_path, waits, value, least, most):
    value = formatdate(time.time() + 100, usegmt=True) if value == "date" else value
    url = server.add("/a", BODY, {"status": 429, "headers": {"Retry-After": value}})
    assert fetch(tmp_path, url).read_bytes() == BODY
    assert least <= sum(waits) <= most


def test_a_retry_after_past_the_limit_fails_at_once(server, tmp_path, waits):
    url = server.add("/a", BODY, {"status": 503, "headers": {"Retry-After": "86400"}})
    with pytest.raises(CuratorError, match="asks for 86400 s, and max_wait_s=300"):
        fetch(tmp_path, url)
    assert waits == []


def test_400_of_1000_bytes_leave_no_file_and_a_rerun_fetches_only_the_rest(server, tmp_path):
    urls = [server.add("/good", OTHER), server.add("/cut", BODY, {"cut": 400})]
    first = run(tmp_path, urls, max_attempts=1)
    assert "600 bytes short" in first.failures[0].error
    assert [path.read_bytes() for path in finished(tmp_path)] == [OTHER]
    server.take_paths()
    second = run(tmp_path, urls)
    assert [Path(file).read_bytes() for file in second.outputs] == [OTHER, BODY]
    assert ranges(server) == ["bytes=400-"]


@pytest.mark.slow
def test_a_killed_process_leaves_no_file_and_no_lock_and_its_bytes_are_kept(server, tmp_path):
    body = random.Random(2).randbytes(200_000)
    url = server.add("/a", body, {"cut": 100_000, "hang": 60})
    code = "import sys, curator_exec_stages as s; s.DownloadStage(sys.argv[1]).process(sys.argv[2])"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path, url]) as process:
        while process.poll() is None and not any(part.stat().st_size for part in tmp_path.glob(".*/*.part")):
            time.sleep(0.01)
        process.kill()
    assert finished(tmp_path) == []
    assert fetch(tmp_path, url).read_bytes() == body
    assert ranges(server)[1].startswith("bytes=")


def test_a_chunked_answer_that_ends_early_is_not_taken_for_whole(server, tmp_path):
    chunked = {"headers": {"Content-Length": None, "Transfer-Encoding": "chunked"}}
    url = server.add(
        "/a", b"2\r\nab\r\n1\r\nc\r\n0\r\n\r\n", {"cut": 7, **chunked}, {"ignore_range": True, **chunked}
    )
    assert fetch(tmp_path, url).read_bytes() == b"abc"
    assert len(server.requests) == 2


@pytest.mark.parametrize("checkpoint", [None, "checkpoint"])
def test_two_of_five_fail_and_the_rerun_makes_two_requests(server, tmp_path, checkpoint):
    urls = [server.add(f"/{n}", BODY[n:], *[{"status": 503}] * 5 * (n % 2)) for n in range(5)]
    checkpoint_dir = checkpoint and tmp_path / checkpoint
    first = run(tmp_path / "files", urls, checkpoint_dir)
    assert (len(first.outputs), len(first.failures)) == (3, 2)
    server.take_paths()
    assert not run(tmp_path / "files", urls, checkpoint_dir, max_attempts=2).failures
    assert server.take_paths() == ["/1", "/3"]
    assert {path.read_bytes() for path in finished(tmp_path / "files")} == {BODY[n:] for n in range(5)}


@pytest.mark.parametrize("second", [{}, {"ignore_range": True}, {"ignore_if_range": True}])
def test_a_file_that_changed_is_never_joined_to_the_old_bytes(server, tmp_path, second):
    url = server.add("/a", OTHER, {"cut": 400})
    with pytest.raises(CuratorError):
        fetch(tmp_path, url, max_attempts=1)
    assert fetch(tmp_path, server.add("/a", BODY, second), max_attempts=1).read_bytes() == BODY


def test_without_a_version_only_a_checksum_allows_resuming(server, tmp_path):
    url = server.add("/a", BODY, {"cut": 400, **NO_VERSION}, NO_VERSION)
    assert fetch(tmp_path / "plain", url).read_bytes() == BODY
    server.add("/a", OTHER, {"cut": 400, **NO_VERSION})
    request = DownloadRequest(url, checksum=SHA256)
    with pytest.raises(CuratorError):
        fetch(tmp_path, request, max_attempts=1)
    server.add("/a", BODY, NO_VERSION, NO_VERSION)
    assert fetch(tmp_path, request, max_attempts=1).read_bytes() == BODY
    assert ranges(server) == [None, None, None, "bytes=400-", None]


@pytest.mark.parametrize("seed", range(20))
def test_any_series_of_faults_ends_in_the_right_bytes(server, tmp_path, seed):
    rng = random.Random(seed)
    kinds = [{}, {"status": 502}, {"ignore_range": True}, {"start": 3}, NO_VERSION]
    faults = [{"cut": rng.randrange(500), **rng.choice(kinds)} for _ in range(rng.randrange(1, 7))]
    assert fetch(tmp_path, server.add("/a", BODY, *faults), max_attempts=7).read_bytes() == BODY


@pytest.mark.parametrize("fault", [{"delay": 30}, {"cut": 10, "hang": 30}])
def test_a_silent_server_times_out(server, tmp_path, fault):
    with pytest.raises(CuratorError, match=r"sent nothing for 0\.2 s"):
        fetch(tmp_path, server.add("/a", BODY, fault), stall_timeout_s=0.2, max_attempts=1)


@pytest.mark.parametrize("algorithm", ["md5", "sha1", "sha256", "sha512"])
def test_checksums(server, tmp_path, algorithm):
    digest = hashlib.new(algorithm, BODY).hexdigest()
    request = DownloadRequest(server.add("/a", OTHER), checksum=digest.upper())
    with pytest.raises(CuratorError, match=f"expected the checksum {algorithm}:{digest}"):
        fetch(tmp_path, request)
    assert finished(tmp_path) == []
    server.add("/a", BODY)
    assert fetch(tmp_path, request).read_bytes() == BODY


@pytest.mark.parametrize(
    ("told", "size", "limit", "message"),
    [
        (1000, 999, None, "expected 999 bytes, but the server has 1,000"),
        (None, 999, None, "more than the expected 999"),
        (None, 1001, None, "got 1,000 of 1,001"),
        (1000, None, 999, "max_bytes=999"),
        (None, None, 999, "max_bytes=999"),
    ],
)
def test_wrong_lengths(server, tmp_path, told, size, limit, message):
    url = server.add("/a", BODY, {"headers": {"Content-Length": told}})
    with pytest.raises(CuratorError, match=message):
        fetch(tmp_path, DownloadRequest(url, size=size), max_attempts=1, max_bytes=limit)
    assert finished(tmp_path) == []


def test_only_files_known_to_be_whole_are_skipped(server, tmp_path):
    url = server.add("/a", BODY)
    path = fetch(tmp_path, url)
    (receipt,) = (tmp_path / ".download").iterdir()

    def requests_after(damage, task=url):
        damage()
        server.take_paths()
        assert fetch(tmp_path, task).read_bytes() == BODY
        return len(server.requests)

    assert requests_after(lambda: None) == 0
    assert requests_after(lambda: path.write_bytes(BODY[:10])) == 1
    assert requests_after(path.unlink) == 1
    assert requests_after(lambda: receipt.write_text("{")) == 1
    assert requests_after(lambda: path.write_bytes(OTHER), DownloadRequest(url, checksum=SHA256)) == 1
    assert requests_after(receipt.unlink, DownloadRequest(url, checksum=SHA256)) == 0
    receipt.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(CuratorError, match="format version 2"):
        fetch(tmp_path, url)


def test_names_never_collide_or_leave_the_folder(server, tmp_path):
    paths = [
        "/a/x.txt",
        "/b/x.txt",
        "/b/X.txt",
        "/b/x.txt?v=2",
        "/",
        "/..%2F..%2Fup",
        "/%00%0A%5C",
        "/.download",
    ]
    paths += ["/" + "%E6%96%87" * 300 + ".tar.gz"]
    named = {"headers": {"Content-Disposition": 'attachment; filename="../up"'}}
    files = [fetch(tmp_path / "in", server.add(path, path.encode(), named)) for path in paths]
    assert [file.read_text() for file in files] == paths
    assert sorted(files) == finished(tmp_path / "in")
    assert len({file.name.lower() for file in files}) == len(paths)
    assert files[-1].name.endswith("文.tar.gz")
    assert list(tmp_path.iterdir()) == [tmp_path / "in"]


def test_workers_with_one_url_download_it_once(server, tmp_path):
    url = server.add("/a", BODY, {"delay": 0.2})
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: fetch(tmp_path, url).read_bytes(), range(4))) == {BODY}
    assert len(server.requests) == 1


def test_redirects_empty_files_and_compressed_files(server, tmp_path):
    packed = gzip.compress(BODY)
    server.add("/a.gz", packed, {"headers": {"Content-Encoding": "gzip"}})
    moved = server.add("/old", b"", {"status": 302, "headers": {"Location": "/a.gz"}})
    assert fetch(tmp_path, moved).read_bytes() == packed
    assert fetch(tmp_path, server.add("/empty", b"")).read_bytes() == b""
    loop = server.add("/loop", b"", *[{"status": 302, "headers": {"Location": "/loop"}}] * 40)
    with pytest.raises(CuratorError, match="redirects"):
        fetch(tmp_path, loop)


def test_secrets_are_sent_but_not_shown(server, tmp_path):
    url = server.url.replace("//", "//me:hunter2@") + "/absent?signature=hunter2"
    stage = DownloadStage(tmp_path, headers={"X-Token": "hunter2"})
    with pytest.raises(CuratorError, match=r"/absent\?\.\.\.: HTTP 404") as caught:
        stage.process(url)
    assert server.requests[0][1]["X-Token"] == "hunter2"
    with pytest.raises(StageError) as failed:
        Pipeline("p", [stage]).run([DownloadRequest(url)], backend="local")
    assert "hunter2" not in str(failed.value)
    assert "hunter2" not in f"{caught.value} {stage!r} {stage.params()} {DownloadRequest(url)}"


@pytest.mark.slow
def test_s3(server, tmp_path):
    pytest.importorskip("s3fs")
    server.add("/bucket/a.bin", BODY)
    options = {
        "key": "k",
        "secret": "s",
        "client_kwargs": {"endpoint_url": server.url, "region_name": "us-east-1"},
    }
    request = DownloadRequest("s3://bucket/a.bin", checksum=SHA256)
    assert fetch(tmp_path, request, storage_options=options).read_bytes() == BODY
    with pytest.raises(CuratorError, match="s3://bucket/b: there is no such object"):
        fetch(tmp_path, "s3://bucket/b", storage_options=options)


@pytest.mark.parametrize("url", ["a.txt", "file:///a.txt", "http://", "http://127.0.0.1:x/", 3])
def test_what_is_not_a_url_is_refused(url):
    with pytest.raises(SpecError, match="is not a URL"):
        DownloadRequest(url)


@pytest.mark.parametrize(
    "bad",
    [
        {"max_attempts": 0},
        {"backoff_s": -1},
        {"stall_timeout_s": 0},
        {"max_bytes": "1G"},
        {"headers": {"A": "\n"}},
    ],
)
def test_bad_arguments_are_refused(tmp_path, bad):
    with pytest.raises(SpecError, match=next(iter(bad))):
        DownloadStage(tmp_path, **bad)


def test_it_is_sized_per_node_unless_told_otherwise(tmp_path):
    stage = DownloadStage(tmp_path)
    assert stage.num_workers_per_node() == 2
    assert stage.with_(num_workers_per_node=5).num_workers_per_node() == 5
    assert stage.with_(num_workers=3).num_workers_per_node() is None


def test_an_attempt_that_gets_further_is_free_and_one_that_does_not_is_not(server, tmp_path, waits):
    assert fetch(tmp_path, server.add("/a", BODY, *[{"cut": 100}] * 9), max_attempts=2).read_bytes() == BODY
    assert max(waits) < 1
    with pytest.raises(CuratorError, match="gave up after 2 attempts"):
        fetch(tmp_path, server.add("/b", BODY, *[{"cut": 100, "ignore_range": True}] * 9), max_attempts=2)


def parquet():
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"a": [1]}), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("cut", [0, 60])
@pytest.mark.parametrize(
    ("name", "body"),
    [("a.gz", gzip.compress(BODY, mtime=0)), ("a.bz2", bz2.compress(BODY)), ("a.xz", lzma.compress(BODY))],
    ids=["gz", "bz2", "xz"],
)
def test_without_a_length_a_compressed_file_shows_that_it_was_cut(server, tmp_path, name, body, cut):
    url = server.add(f"/{name}", body, {"cut": cut, **NO_LENGTH}, NO_LENGTH)
    assert [fetch(tmp_path, url).read_bytes() for _ in range(2)] == [body, body]
    assert len(server.requests) == 2


def test_without_a_length_parquet_and_checksums_show_it_too(server, tmp_path):
    url = server.add("/a", parquet(), {"cut": 60, **NO_LENGTH}, NO_LENGTH)
    assert fetch(tmp_path, url).read_bytes() == parquet()
    url = server.add("/b", BODY, {"cut": 60, **NO_LENGTH}, NO_LENGTH)
    assert fetch(tmp_path, DownloadRequest(url, checksum=SHA256)).read_bytes() == BODY


@pytest.mark.parametrize("name", ["a.csv", "not-really.gz"])
def test_a_file_that_shows_no_end_is_fetched_until_two_lengths_agree(server, tmp_path, name):
    url = server.add(f"/{name}", BODY, {"cut": 60, **NO_LENGTH}, *[NO_LENGTH] * 3)
    assert fetch(tmp_path, url).read_bytes() == BODY
    assert len(server.take_paths()) == 4
    url = server.add(f"/other/{name}", BODY, {"cut": 60, **NO_LENGTH}, {"cut": 70, **NO_LENGTH})
    with pytest.raises(CuratorError, match="60 bytes and then 70, so the file may be cut short"):
        fetch(tmp_path, url, max_attempts=1)


def test_json_lines_that_always_end_inside_a_row_are_never_taken_for_whole(server, tmp_path):
    url = server.add("/a.jsonl", b'{"n": 1}\n{"n": 2}', *[{"cut": 12, "ignore_range": True, **NO_LENGTH}] * 9)
    with pytest.raises(CuratorError, match="cut short after 12 bytes"):
        fetch(tmp_path, url, max_attempts=2)
    assert finished(tmp_path) == []


def test_a_new_version_on_the_server_is_fetched_unless_told_not_to_ask(server, tmp_path):
    url = server.add("/latest", OTHER)
    assert [fetch(tmp_path, url).read_bytes() for _ in range(2)] == [OTHER, OTHER]
    assert server.take_paths() == ["/latest"]
    server.add("/latest", BODY)
    assert fetch(tmp_path, url, revalidate=False).read_bytes() == OTHER
    assert fetch(tmp_path, url).read_bytes() == BODY
    del server.files["/latest"]
    with pytest.raises(CuratorError, match=r"HTTP 404.*revalidate=False"):
        fetch(tmp_path, url)
    assert [path.read_bytes() for path in finished(tmp_path)] == [BODY]


@pytest.mark.parametrize(
    ("headers", "downloads"),
    [
        ({"ETag": 'W/"1"'}, 1),
        ({"ETag": None, "Last-Modified": formatdate(0, usegmt=True)}, 1),
        ({"ETag": None}, 2),
    ],
    ids=["weak ETag", "time", "no version"],
)
def test_a_file_is_kept_only_if_the_server_shows_that_it_is_the_same(server, tmp_path, headers, downloads):
    server.always = {"headers": headers}
    url = server.add("/a", BODY)
    metrics = [run(tmp_path, [url]).stages["DownloadStage"].metrics for _ in range(2)]
    assert sum(found.get("files_downloaded", 0) for found in metrics) == downloads


@pytest.mark.parametrize(("age_s", "expected"), [(1000, OTHER), (-1000, BODY)], ids=["older", "newer"])
def test_a_file_of_release_0_2_is_judged_by_its_time(server, tmp_path, age_s, expected):
    path = fetch(tmp_path, url := server.add("/a", OTHER))
    receipt = {"format_version": 1, "whole": True, "size": 1000, "version": None, "checksum": None}
    (tmp_path / ".download" / f"{path.name}.receipt").write_text(json.dumps(receipt))
    server.add("/a", BODY)
    server.always = {"headers": {"Last-Modified": formatdate(time.time() - age_s, usegmt=True)}}
    assert fetch(tmp_path, url).read_bytes() == expected


def test_a_web_page_is_not_taken_for_the_file(server, tmp_path):
    page = b"\n<!DOCTYPE html>\n<html><body>Please sign in</body></html>"
    server.add("/login", page)
    sent_away = server.add("/export", b"", {"status": 302, "headers": {"Location": "/login"}})
    for url in (server.add("/a.jsonl.gz", page), sent_away):
        with pytest.raises(CuratorError, match="HTML web page in place of the file"):
            fetch(tmp_path, url)
    assert finished(tmp_path) == []
    vouched = DownloadRequest(server.add("/a.txt", page), checksum=hashlib.md5(page).hexdigest())
    for task in (server.add("/wiki/St._Louis", page), server.add("/a.html", page), vouched):
        assert fetch(tmp_path, task).read_bytes() == page


def test_a_key_follows_a_redirect_only_within_its_origin(server, other_server, tmp_path):
    elsewhere = other_server.add("/c", BODY)
    server.add("/b", b"", {"status": 302, "headers": {"Location": elsewhere}})
    url = server.add("/a", b"", {"status": 302, "headers": {"Location": "/b"}})
    assert fetch(tmp_path, url, headers={"X-Api-Key": "k", "User-Agent": "mine/1"}).read_bytes() == BODY
    heard = [(h["X-Api-Key"], h["User-Agent"]) for _, h in server.requests + other_server.requests]
    assert heard == [("k", "mine/1"), ("k", "mine/1"), (None, "mine/1")]


def test_the_user_agent_has_a_version_and_can_be_replaced(server, tmp_path):
    fetch(tmp_path, server.add("/a", BODY))
    fetch(tmp_path, server.add("/b", BODY), headers={"user-agent": "mine/1"})
    default, replaced = (headers["User-Agent"] for _, headers in server.requests)
    assert (default.split()[0], replaced) == (f"curator-exec/{version('curator-exec')}", "mine/1")
