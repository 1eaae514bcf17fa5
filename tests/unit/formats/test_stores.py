"""What readers ask of a store. S3 and the Hugging Face hub are played by small servers on loopback."""

import contextlib
import hashlib
import http.server
import io
import json
import random
import re
import threading
import urllib.parse

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from curator_exec_stages import ImageReader, JsonlReader, JsonlWriter, ParquetReader


class Server(http.server.ThreadingHTTPServer):
    """Serves `objects`, and notes the path and the bytes sent of each request in `sent`."""

    may_list = True

    def __init__(self, answer):
        self.objects, self.sent, self.answer = {}, [], answer
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def etag(self, key):
        return hashlib.md5(self.objects[key]).hexdigest()

    def content(self, key, headers):
        content, own = self.objects[key], {"ETag": f'"{self.etag(key)}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", "")):
            return 206, own, content[int(span[1]) : int(span[2]) + 1]
        return 200, own, content


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        status, headers, body = self.server.answer(
            self.server, urllib.parse.unquote(url.path), query, self.headers
        )
        self.server.sent.append((url.path, len(body) if self.command == "GET" else 0))
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(answer):
    with Server(answer) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()  # Left running on a closed socket, it would spin.


def as_s3(server, path, query, headers):
    if (key := path[len("/data/") :]) in server.objects:
        return server.content(key, headers)
    if key or not server.may_list:
        code = "NoSuchKey" if server.may_list else "AccessDenied"
        return 404 if server.may_list else 403, {}, f"<Error><Code>{code}</Code></Error>".encode()
    keys = [
        f'<Contents><Key>{key}</Key><Size>{len(body)}</Size><ETag>"{server.etag(key)}"</ETag></Contents>'
        for key, body in sorted(server.objects.items())
        if key.startswith(query.get("prefix", ""))
    ]
    return (
        200,
        {},
        f"<ListBucketResult><KeyCount>{len(keys)}</KeyCount>{''.join(keys)}</ListBucketResult>".encode(),
    )


def as_hub(server, path, query, headers):
    if "/resolve/main/" in path:
        return server.content(path.partition("/resolve/main/")[2], headers)
    if "/tree/main" not in path:
        return 200, {}, b'{"id": "org/set"}'
    files = [
        {"type": "file", "path": key, "size": len(body), "oid": server.etag(key)}
        for key, body in server.objects.items()
    ]
    return 200, {}, json.dumps(files).encode()


@pytest.fixture
def s3(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with serving(as_s3) as server:
        region = {"region_name": "us-east-1"}
        server.options = {"endpoint_url": server.url, "key": "k", "secret": "s", "client_kwargs": region}
        yield server


@pytest.mark.slow
def test_parquet_columns_fetch_only_their_bytes(s3, read):
    blobs = [random.Random(n).randbytes(4000) for n in range(1000)]
    pq.write_table(pa.table({"id": range(1000), "blob": blobs}), buffer := io.BytesIO(), row_group_size=250)
    s3.objects["a.parquet"] = buffer.getvalue()
    assert len(read(ParquetReader("s3://data/a.parquet", columns=["id"], storage_options=s3.options))) == 1000
    assert sum(size for _, size in s3.sent) < buffer.tell() / 20
    s3.sent.clear()
    assert (
        len(read(ParquetReader("s3://data/a.parquet", batch_bytes=2 << 20, storage_options=s3.options)))
        == 1000
    )
    assert sum(size for _, size in s3.sent) < buffer.tell() * 1.1


@pytest.mark.slow
def test_a_small_object_costs_one_request(s3, run):
    s3.objects = {f"in/{n}.{kind}": b"content" for n in range(30) for kind in ("png", "txt")}
    (batch,) = run(ImageReader("s3://data/in", storage_options=s3.options)).outputs
    assert [sample.files for sample in batch] == [{"png": b"content", "txt": b"content"}] * 30
    assert len(s3.sent) <= 60 + 4


@pytest.mark.slow
def test_a_named_object_needs_no_right_to_list(s3, read):
    s3.objects, s3.may_list = {"in/a.jsonl": b'{"id": 1}', "in/b.jsonl": b""}, False
    paths = ["s3://data/in/a.jsonl", "s3://data/in/b.jsonl"]
    assert read(JsonlReader(paths, storage_options=s3.options)) == [{"id": 1}]


@pytest.mark.slow
def test_an_object_replaced_during_a_run_is_not_read_in_pieces(s3):
    s3.objects["a.jsonl"] = b'{"v": "old"}\n' * 100
    lister, loader = JsonlReader("s3://data/a.jsonl", batch_bytes=500, storage_options=s3.options).decompose()
    first, second, _ = lister.process(None)
    assert len(next(loader.process(first))) == 39
    s3.objects["a.jsonl"] = b'{"v": "new"}\n' * 100
    with pytest.raises(OSError, match=r"a\.jsonl changed during the run"):
        next(loader.process(second))


@pytest.mark.slow
def test_the_hub_is_asked_little_and_its_files_are_known_by_their_hash(run, written, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # This hub is on loopback.
    with serving(as_hub) as hub:
        hub.objects = {f"{n}.jsonl": b'{"v": "old"}' for n in range(10)}
        reader = JsonlReader("hf://datasets/org/set", storage_options={"endpoint": hub.url, "token": False})
        run(reader, JsonlWriter("out"), checkpoint_dir="state")
        assert len(hub.sent) <= 10 + 5  # One for each file, and a few for the repository and its listings.
        hub.objects["3.jsonl"] = b'{"v": "new"}'
        assert run(reader, JsonlWriter("out"), checkpoint_dir="state").sources_skipped == 9
    assert written()[3] == {"v": "new"}


class Hosted(MemoryFileSystem):
    """Its addresses name a host, as those of HDFS and SFTP do."""

    protocol = "onhost"
    store, pseudo_dirs = {}, [""]

    def __init__(self, host, port, **options):
        assert (host, port) == ("node", 8020)
        super().__init__(**options)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(urllib.parse.urlsplit(str(path)).path)

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {"host": (url := urllib.parse.urlsplit(path)).hostname, "port": url.port}


@pytest.mark.parametrize("path", ["", "/in", "/in/a.jsonl", "/*/*.jsonl"])
def test_the_host_stays_in_the_address_and_the_password_out_of_records(run, tmp_path, path):
    fsspec.register_implementation("onhost", Hosted, clobber=True)
    root = "onhost://me:hunter2@node:8020"
    with fsspec.open(f"{root}/in/a.jsonl", "wb") as file:
        file.write(b'{"id": 1}')
    (batch,) = run(JsonlReader(root + path)).outputs
    assert batch.locate(0) == "onhost://node:8020/in/a.jsonl, line 1"
    run(JsonlReader(root + path), JsonlWriter("out"), checkpoint_dir="state")
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
