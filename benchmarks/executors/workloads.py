"""The workloads, in terms that every contender can run. This module needs only the standard library and numpy."""

import dataclasses
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

MIN_WORDS = 200
GPU_WORKERS, GPU_CALL_S = 2, 0.25


@dataclasses.dataclass(frozen=True)
class Step:
    function: Callable
    cpus: float = 1
    gpus: float = 0
    workers: int | None = None
    setup_s: float = 0


@dataclasses.dataclass(frozen=True)
class Workload:
    """`steps` turn the inputs 0 .. tasks-1 into the same numbers again. The real job has no steps."""

    tasks: int
    steps: tuple[Step, ...]
    cpus: int = 2
    gpus: int = 0
    long: bool = False


def same(task):
    return task


def make_array(n):
    import numpy as np

    return np.full(2 * 2**20, n, dtype=np.int64)


def reduce_array(array):
    return int(array.sum()) // len(array)


def short_sleep(n):
    time.sleep(0.05)
    return n


def long_sleep(n):
    time.sleep(0.4)
    return n


def prepare(n):
    until = time.process_time() + 0.02
    while time.process_time() < until:
        pass
    return n, bytes(2**20)


def infer(task):
    began = time.time()
    time.sleep(GPU_CALL_S)
    return task[0], os.getpid(), began, time.time()


def write_span(span):
    Path(os.environ["BENCHMARK_SCRATCH"], "spans", str(span[0])).write_text(json.dumps(span[1:]))
    return span[0]


def _light(*functions, workers=None):
    return tuple(Step(function, cpus=0.5, workers=workers) for function in functions)


WORKLOADS = {
    "one": Workload(1, _light(same, same, same)),
    "tiny": Workload(5000, _light(same, same, same)),
    "big": Workload(200, _light(make_array, same, reduce_array)),
    "tiny-unfused": Workload(5000, _light(same, same, same, workers=1)),
    "big-unfused": Workload(200, _light(make_array, same, reduce_array, workers=1)),
    "job": Workload(0, ()),
    "skew": Workload(400, (Step(short_sleep), Step(long_sleep), Step(short_sleep)), cpus=8, long=True),
    "gpu": Workload(
        480,
        (Step(prepare), Step(infer, gpus=1, workers=GPU_WORKERS, setup_s=5), Step(write_span)),
        cpus=4,
        gpus=GPU_WORKERS,
        long=True,
    ),
}


def gpu_busy_share(scratch):
    """The share of the time from the last worker's first call to the first worker's last that was spent in calls."""
    spans = [json.loads(path.read_text()) for path in Path(scratch, "spans").iterdir()]
    pids = {pid for pid, _, _ in spans}
    start = max(min(began for pid, began, _ in spans if pid == worker) for worker in pids)
    end = min(max(ended for pid, _, ended in spans if pid == worker) for worker in pids)
    busy = sum(max(0, min(ended, end) - max(began, start)) for _, began, ended in spans)
    return busy / (GPU_WORKERS * (end - start))


def write_corpus(source, folder, megabytes):
    """Copies of the JSONL files in `source`. Returns how many rows have enough words."""
    originals = [path.read_bytes() for path in sorted(Path(source).glob("*.jsonl"))]
    if not originals:
        raise SystemExit(f"{source} has no .jsonl files")
    kept = [
        sum(
            len((json.loads(line).get("text") or "").split()) >= MIN_WORDS
            for line in data.splitlines()
            if line
        )
        for data in originals
    ]
    folder.mkdir()
    size = rows = n = 0
    while size < megabytes * 10**6:
        size += (folder / f"{n:05}.jsonl").write_bytes(originals[n % len(originals)])
        rows += kept[n % len(originals)]
        n += 1
    return rows
