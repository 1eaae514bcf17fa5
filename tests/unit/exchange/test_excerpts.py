"""Rows that come straight from a local file are read again, and others are copied to work files."""

import gzip
import json
import os
import random

import pytest

from curator_exec import Pipeline, StageError, stage
from curator_exec_stages import ExactDedup, JsonlReader, JsonlWriter, LimitPerKey, Shuffle
from curator_exec_stages._base.exchange.stage import Start

LINES = [json.dumps({"id": n, "text": f"{n % 90} " * 200}).encode() for n in range(100)]
PLAIN = b"\n".join([*LINES, b""])
FORMS = {
    "plain.jsonl": PLAIN,
    "unended.jsonl": PLAIN[:-1],
    "crlf.jsonl": PLAIN.replace(b"\n", b"\r\n"),
    "marked.jsonl": b"\xef\xbb\xbf" + PLAIN,
    "gaps.jsonl": PLAIN.replace(b"\n", b"\n\n", 3),
    "packed.jsonl.gz": gzip.compress(PLAIN),
}


def run(*stages, **options):
    return Pipeline("p", stages).run(backend="local", **options)


@pytest.fixture
def source(tmp_path):
    (file := tmp_path / "a.jsonl").write_bytes(PLAIN)
    return file


@pytest.fixture
def at_barrier(monkeypatch):
    """Has a function called with the barrier, once all rows have been set aside."""
    regroup = Start.regroup
    return lambda act: monkeypatch.setattr(Start, "regroup", lambda *args: (act(args[0]), regroup(*args))[1])


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("make", [ExactDedup, Shuffle, lambda **own: LimitPerKey("text", 1, **own)])
def test_the_output_is_that_of_a_run_with_a_copy(tmp_path, name, make):
    (file := tmp_path / name).write_bytes(FORMS[name])
    reader, outputs = JsonlReader(file, batch_bytes=random.Random(name).choice([3000, 10**6])), []
    for number, step in enumerate([make(), make(work_dir=tmp_path / "work")]):
        run(reader, step, JsonlWriter(out := tmp_path / f"out-{number}"))
        outputs.append({written.name: written.read_bytes() for written in out.glob("*.jsonl")})
    assert outputs[0] == outputs[1]
    assert set(LINES[:90]) <= set(b"".join(outputs[0].values()).splitlines()) <= set(LINES)


def test_no_copy_of_a_plain_file_is_written(tmp_path, source, at_barrier):
    sizes = []
    at_barrier(
        lambda barrier: sizes.extend(file.size for file in barrier._folder.store.folder.glob("*.rows"))
    )
    run(JsonlReader(source), ExactDedup(), JsonlWriter(tmp_path / "out"))
    assert (tmp_path / "out/a.jsonl").read_bytes().splitlines() == LINES[:90]
    assert 0 < sum(sizes) < len(PLAIN) / 10


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda file: file.write_bytes(PLAIN.replace(b"7", b"8")), "has changed"),
        (lambda file: file.write_bytes(PLAIN[:100]), "has changed"),
        (os.unlink, "can no longer be read"),
    ],
)
def test_an_input_that_changes_in_between_stops_the_run(tmp_path, source, at_barrier, change, fault):
    at_barrier(lambda _: change(source))
    with pytest.raises(StageError, match=rf"a.jsonl {fault}.*work_dir"):
        run(JsonlReader(source), ExactDedup(), JsonlWriter(tmp_path / "out").with_(on_error="skip"))
    assert not list(tmp_path.glob("out/*.jsonl"))


@pytest.mark.parametrize(
    "reason", ["work_dir", "checkpoint", "own stage before", "own stage after", "no writer"]
)
def test_otherwise_the_input_may_go_once_it_has_been_read(tmp_path, source, at_barrier, reason):
    at_barrier(lambda _: source.unlink())
    own = stage(lambda batch: batch)
    stages = [
        JsonlReader(source),
        *[own] * (reason == "own stage before"),
        ExactDedup(work_dir=tmp_path / "work" if reason == "work_dir" else None),
        *[own] * (reason == "own stage after"),
        *[JsonlWriter(tmp_path / "out")] * (reason != "no writer"),
    ]
    result = run(*stages, checkpoint_dir=tmp_path / "checkpoint" if reason == "checkpoint" else None)
    assert [output.num_rows for output in result.outputs] == [90]
