"""The answer cache: what it reuses, who can read it, and what it refuses to load."""

import importlib
import os
import pickle
import stat
from pathlib import Path

import pytest

from curator_exec import Pipeline, SpecError, StageError, storage
from curator_exec_stages import DocumentBatch, MapRows


def through(step):
    """The one row's text, and whether it came from the cache."""
    result = Pipeline("p", [step]).run([DocumentBatch([{"text": "ferry"}])], backend="local")
    (stats,) = result.stages.values()
    return result.outputs[0].column("text")[0], "cache_hits" in stats.metrics


def shout(row):
    return {"text": row["text"].upper()}


def test_a_template_that_is_read_counts_and_a_log_that_is_written_does_not(write):
    def ask(row):
        with open("calls.log", "a") as log:
            log.write("called\n")
        return {"text": Path("prompt.txt").read_text() + row["text"]}

    found = []
    for prompt in ("Rate ", "Rate ", "Name ", "Rate "):
        write("prompt.txt", prompt)
        found.append(through(MapRows(ask, cache_dir="cache")))
    assert found == [("Rate ferry", False), ("Rate ferry", True), ("Name ferry", False), ("Rate ferry", True)]


def test_a_function_that_cannot_be_seen_into_is_refused_with_the_remedy(write):
    write("job.py", "names = (str(n) for n in range(9))\ndef name(row): return {'text': next(names)}")
    with pytest.raises(
        SpecError, match=r"cache_dir.*names in name holds an object of type generator.*resume_key"
    ):
        through(MapRows(importlib.import_module("job").name, cache_dir="cache"))


def test_a_cache_may_be_at_a_url(write, tmp_path):
    step = MapRows(shout, cache_dir=f"memory://{tmp_path.name}/cache")
    assert [through(step) for _ in range(2)] == [("FERRY", False), ("FERRY", True)]
    assert list(storage.locate(step.cache_dir).walk())
    assert os.listdir() == []


def test_a_cache_is_for_its_owner_alone_even_if_it_was_not(write):
    through(step := MapRows(shout, cache_dir="cache"))
    assert not any(path.stat().st_mode & 0o077 for path in [Path("cache"), *Path("cache").rglob("*")])
    os.chmod("cache/v1", 0o755)
    assert through(step) == ("FERRY", True)
    assert stat.S_IMODE(os.stat("cache/v1").st_mode) == 0o700


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("loaded",)


@pytest.mark.parametrize("opened", ["cache", "entry"])
def test_nothing_is_unpickled_from_a_place_that_others_can_write_to(write, opened):
    through(step := MapRows(shout, cache_dir="cache").with_(on_error="skip"))
    (entry,) = Path("cache/v1").glob("*/*")
    entry.write_bytes(pickle.dumps(MakesFolder()))
    os.chmod(entry if opened == "entry" else opened, 0o777)
    with pytest.raises((SpecError, StageError), match="writable by other users"):
        through(step)
    assert not os.path.exists("loaded")
