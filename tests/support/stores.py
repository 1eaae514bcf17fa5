"""Fixtures for tests of stored things. The S3 server is SeaweedFS if `weed` is on the PATH, and otherwise moto."""

import contextlib
import json
import shutil
import socket
import subprocess
import tempfile
import time
import uuid

import pytest

from curator_exec import storage

_CREDENTIALS = {"key": "dummy", "secret": "dummy-secret", "client_kwargs": {"region_name": "us-east-1"}}


@contextlib.contextmanager
def _seaweed():
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in names]
    with tempfile.TemporaryDirectory() as folder:
        keys = {"accessKey": _CREDENTIALS["key"], "secretKey": _CREDENTIALS["secret"]}
        with open(f"{folder}/users.json", "w") as users:
            json.dump({"identities": [{"name": "tests", "credentials": [keys], "actions": ["Admin"]}]}, users)
        command = [
            *(
                "weed",
                "server",
                "-s3",
                "-ip=127.0.0.1",
                "-master.telemetry=false",
                "-master.peers=none",
                "-s3.port.iceberg=0",
            ),
            *(
                f"-dir={folder}",
                f"-s3.config={users.name}",
                "-volume.max=100",
                "-master.volumeSizeLimitMB=64",
            ),
            *(f"-{part}.localSocket={folder}/{part}.sock" for part in ("s3", "filer")),
            *(f"{name}={port}" for name, port in zip(names, ports, strict=True)),
        ]
        with (
            open(f"{folder}/log", "w+") as log,
            subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server,
        ):
            try:
                while not _is_listening(ports[0]):
                    assert server.poll() is None, (log.seek(0), log.read())[1]
                    time.sleep(0.05)
                yield ports[0]
            finally:
                server.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def _moto():
    from moto.server import ThreadedMotoServer  # Slow to import.

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        yield server.get_host_and_port()[1]
    finally:
        server.stop()


@pytest.fixture(scope="session")
def s3_options():
    """The `storage_options` for the server, which has the bucket `tests`."""
    import fsspec

    with _seaweed() if shutil.which("weed") else _moto() as port:
        options = {"endpoint_url": f"http://127.0.0.1:{port}", **_CREDENTIALS}
        fsspec.filesystem("s3", **options).call_s3("create_bucket", Bucket="tests")
        yield options


@pytest.fixture
def s3(s3_options, monkeypatch):
    """An empty folder on the server. Its URL also works without options, here and in child processes."""
    import fsspec

    monkeypatch.setitem(fsspec.config.conf, "s3", s3_options)
    monkeypatch.setenv("FSSPEC_S3", json.dumps(s3_options))
    return storage.locate(f"s3://tests/{uuid.uuid4().hex}", s3_options)


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def store(request, tmp_path):
    """An empty folder: once on a disk, and once on the server."""
    return request.getfixturevalue("s3") if request.param == "s3" else storage.locate(tmp_path / "store")
