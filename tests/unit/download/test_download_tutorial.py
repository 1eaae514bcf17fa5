import csv
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[3] / "tutorials" / "download" / "main.py"


def documents(output):
    files = sorted((output / "documents").glob("*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


@pytest.fixture
def check(shared_data):
    """Compares an output folder with the sample texts, read here without the product."""
    pytest.importorskip("resiliparse")
    text = shared_data / "text"
    rows = [json.loads(line) for f in text.glob("*/*.jsonl") for line in f.read_bytes().splitlines()]
    with (text / "wikinews" / "wikinews_2019.csv").open(newline="", encoding="utf-8") as file:
        rows += csv.DictReader(file)

    def compare(output):
        found = documents(output)
        assert sorted(json.dumps(d) for d in found if "warc_id" not in d) == sorted(map(json.dumps, rows))
        pages = [document for document in found if "warc_id" in document]
        assert [page["url"] for page in pages] == ["https://an.wikipedia.org/wiki/Escopete"] * 2
        assert all("Escopete ye un municipio" in page["text"] for page in pages)
        return len(found)

    return compare


@pytest.mark.slow
def test_on_a_folder_and_again(shared_data, tmp_path, run_script, check, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for summary in ("5 files downloaded, 0 already present", "0 files downloaded, 5 already present"):
        printed = run_script(TUTORIAL, shared_data / "text", tmp_path, "--backend", "local", "--port", port)
        assert f"{summary}, 0 failed; {check(tmp_path)} documents" in printed


def test_on_each_engine_with_a_shaky_server(engine, shared_data, server, tmp_path, run_script, check):
    files = [f for f in (shared_data / "text").glob("*/*") if not f.name.endswith((".txt", ".wat.gz"))]
    urls = [server.add(f"/{f.name}", f.read_bytes(), {"status": 503}, {"cut": 1000}) for f in sorted(files)]
    (tmp_path / "urls.txt").write_text("\n".join(urls))
    server.delay = 0.1
    printed = run_script(
        TUTORIAL, tmp_path / "urls.txt", tmp_path / "out", "--backend", engine, "--per-node", 1
    )
    assert f"5 files downloaded, 0 already present, 0 failed; {check(tmp_path / 'out')} documents" in printed
    assert len(server.requests) == 15
    assert server.peak["all"] <= 2


@pytest.mark.slow
def test_failures_are_listed_and_set_the_exit_status(server, tmp_path):
    urls = [
        server.add("/a.jsonl", b'{"text": "a"}'),
        server.add("/b.jsonl", b"<html>"),
        f"{server.url}/c.csv",
    ]
    (tmp_path / "urls.txt").write_text("\n".join(urls))
    command = [sys.executable, TUTORIAL, tmp_path / "urls.txt", tmp_path / "out", "--backend", "local"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert f"{urls[1]}: the server sent an HTML web page" in done.stdout
    assert f"{urls[2]}: HTTP 404" in done.stdout
    assert "1 files downloaded, 0 already present, 2 failed; 1 documents" in done.stdout
    assert documents(tmp_path / "out") == [{"text": "a"}]
