import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from curator_exec import BackendError, SpecError, storage


def held_elsewhere(file, seconds):
    """As a run on another machine leaves it."""
    file.write(
        json.dumps({"token": "t", "host": "elsewhere", "pid": 7, "until": time.time() + seconds}).encode()
    )


def test_one_holder_at_a_time(store):
    with storage.lease(store / "lock", what="the list") as lease:
        lease.confirm()
        with (
            pytest.raises(SpecError, match="another run is writing to the list"),
            storage.lease(store / "lock", what="the list"),
        ):
            pass
    assert store.list() == {}


def test_of_those_that_find_a_lease_ended_one_takes_it(store):
    held_elsewhere(store / "lock", -1)
    held_elsewhere(store / "lock.next", -1)  # Its first successor was killed too.
    start, tried = threading.Barrier(6), threading.Barrier(6)

    def take(_):
        start.wait()
        try:
            with storage.lease(store / "lock") as lease:
                tried.wait()
                lease.confirm()
                return 1
        except SpecError:
            tried.wait()
            return 0

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(take, range(6))) == 1
    assert store.list() == {}


def test_a_holder_on_another_machine_is_waited_for_until_it_renews(tmp_path, monkeypatch):
    file = storage.locate(tmp_path / "lock")
    held_elsewhere(file, 100)
    monkeypatch.setattr(time, "sleep", lambda _: held_elsewhere(file, 200))
    with pytest.raises(SpecError, match="process 7 on elsewhere"), storage.lease(file):
        pass
    monkeypatch.setattr(time, "sleep", lambda _: held_elsewhere(file, -1))
    with storage.lease(file) as lease:
        lease.confirm()


def test_a_lost_lease_is_reported_and_left_to_its_new_holder(store, monkeypatch):
    with storage.lease(file := store / "lock") as lease:
        held_elsewhere(file, 100)
        now = time.time
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: now() + 61)  # The process was suspended.
            with pytest.raises(BackendError, match="lost its lease"):
                lease.check()
    assert b"elsewhere" in file.read()


def test_what_a_killed_process_held_is_free_at_once(tmp_path):
    code = (
        "import os, sys; from curator_exec import storage; folder = storage.locate(sys.argv[1])\n"
        "with storage.lease(folder / 'lock'), storage.temporary(folder / 'killed'): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    folder = storage.locate(tmp_path)
    (folder / "mine/a").write(b"")
    assert list(folder.list()) == ["killed", "lock", "mine"]
    with storage.lease(folder / "lock"), storage.temporary(folder / "a"), storage.temporary(folder / "b"):
        assert list(folder.list()) == ["a", "b", "lock", "mine"]
    assert list(folder.list()) == ["mine"]
