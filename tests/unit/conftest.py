import json
import uuid
from collections import Counter
from types import SimpleNamespace

import pytest

from curator_exec import Pipeline
from curator_exec_stages import DocumentBatch
from curator_exec_stages._base.exchange import rounds, shares


@pytest.fixture
def shrink(monkeypatch):
    """Makes jobs so small that a few kilobytes take the paths of a few terabytes."""

    def apply(job_bytes, fan_bits=2):
        monkeypatch.setattr(rounds, "JOB_BYTES", job_bytes)
        monkeypatch.setattr(shares, "FAN_BITS", fan_bits)

    return apply


@pytest.fixture
def memory_url():
    import fsspec

    url, system = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    yield url
    if system.exists(url):
        system.rm(url, recursive=True)


@pytest.fixture
def through(shrink):
    """Runs a stage on rows, with jobs and batches whose sizes `rng` draws, and gives the result with its `rows`."""

    def run(stage, rows, rng, job_bytes=(3000, 20_000, 10**7)):
        shrink(rng.choice(job_bytes), fan_bits=rng.choice([1, 2, 3]))
        size, batches = rng.choice([7, 40, 1000]), [DocumentBatch([])]
        batches += (DocumentBatch(rows[at : at + size]) for at in range(0, len(rows), size))
        result = Pipeline("test", [stage]).run(batches, backend="local")
        return SimpleNamespace(
            rows=[row for batch in result.outputs for row in batch],
            batches=result.outputs,
            drops=sum((Counter(stats.drops) for stats in result.stages.values()), Counter()),
            metrics=result.stages[type(stage).__name__].metrics,
        )

    return run


@pytest.fixture
def jsonl(tmp_path):
    """Writes rows to a file, and gives its path."""

    def write(name, *rows):
        (tmp_path / name).write_text("".join(f"{r if isinstance(r, str) else json.dumps(r)}\n" for r in rows))
        return tmp_path / name

    return write
