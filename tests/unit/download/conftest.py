import collections
import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_HEAD(self):
        self.answer(self.server.always, send_body=False)

    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests.append((self.path, self.headers))
            fault = server.faults[self.path].pop(0) if server.faults[self.path] else server.always
            groups = {"all", self.headers.get("X-Node", "all")}
            server.active.update(groups)
            server.peak |= server.active
            if server.active["all"] >= server.quorum:
                server.gathered.set()
        if not server.gathered.wait(60):
            server.gathered.set()
        # Counting ends before the answer is sent, so a client's next request cannot overlap it.
        server.closing.wait(fault.get("delay", server.delay))
        with server.lock:
            server.active.subtract(groups)
        self.answer(fault)

    def answer(self, fault, send_body=True):
        body = self.server.files.get(self.path)
        status, headers = fault.get("status", 404 if body is None else 200), {}
        if status != 200:
            body = b""
        else:
            headers["ETag"] = f'"{hashlib.md5(body).hexdigest()}"'
            span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            current = fault.get("ignore_if_range") or self.headers.get("If-Range") in (None, headers["ETag"])
            if span and current and not fault.get("ignore_range"):
                start, end = fault.get("start", int(span[1])), min(int(span[2] or len(body)), len(body) - 1)
                headers["Content-Range"] = f"bytes {start}-{end}/{len(body)}"
                status, body = 206 if start < len(body) else 416, body[start : end + 1]
        headers = {"Content-Length": len(body), **headers, **fault.get("headers", {})}
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if send_body:
            self.wfile.write(body[: fault.get("cut")])
        self.server.closing.wait(fault.get("hang", 0))
        self.close_connection = "cut" in fault or headers["Content-Length"] is None


class Server(ThreadingHTTPServer):
    """Serves `files` on loopback. Each entry of `faults[path]` spoils one answer, and `always` the others."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.delay = {}, [], 0
        self.always = {}
        self.faults = collections.defaultdict(list)
        self.active, self.peak = collections.Counter(), collections.Counter()
        # The first answers wait until `quorum` requests are open, so a slow start cannot hide a worker.
        self.quorum, self.gathered = 1, threading.Event()
        self.lock, self.closing = threading.Lock(), threading.Event()

    def add(self, path, body, *faults):
        self.files[path] = body
        self.faults[path] = list(faults)
        return self.url + path

    def take_paths(self):
        paths, self.requests = [path for path, _ in self.requests], []
        return paths

    def handle_error(self, request, client_address):
        pass  # A client that refuses a file hangs up.


def serving(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with Server() as running:
        threading.Thread(target=running.serve_forever, args=(0.005,), daemon=True).start()
        yield running
        running.closing.set()
        running.shutdown()


@pytest.fixture
def server(monkeypatch):
    yield from serving(monkeypatch)


@pytest.fixture
def other_server(monkeypatch):
    yield from serving(monkeypatch)


@pytest.fixture
def waits(monkeypatch):
    """The waits between attempts, which are recorded rather than made."""
    from types import SimpleNamespace

    from curator_exec_stages._download import stage

    recorded = []
    monkeypatch.setattr(stage, "time", SimpleNamespace(sleep=recorded.append))
    return recorded
