"""Peak memory per process while ExactDedup and FuzzyDedup run over one large generated JSONL file.

Exits with 1 if a process passes 1 GB, or if the number of rows that remain is wrong. It needs Linux, and
about six times the data's size in the temporary folder. With an engine, it sees only the processes of a
cluster that the run itself starts.
"""

import argparse
import contextlib
import json
import multiprocessing
import re
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from curator_exec import Pipeline
from curator_exec_stages import ExactDedup, FuzzyDedup, JsonlReader, JsonlWriter

LIMIT = 1e9


def generate(path, size, words, copies):
    """Documents of random words; with `copies`, one such document with a different last word each time."""
    rng = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    vocabulary = np.array(["".join(rng.choice(letters, rng.integers(3, 9))) for _ in range(50_000)], object)
    written = number = 0
    with open(path, "w") as file:
        while written < size:
            if number == 0 or not copies:
                body = " ".join(vocabulary[rng.integers(len(vocabulary), size=words - 1)].tolist())
            written += file.write(json.dumps({"id": number, "text": f"{body} n{number}"}) + "\n")
            number += 1


def sample(peaks):
    """Note each process's high-water mark of resident memory, which the kernel keeps between samples."""
    me = psutil.Process()
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(OSError, psutil.Error):
            if mark := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peaks[process.pid] = (int(mark[1]) * 1024, process.name(), sum(process.cpu_times()[:2]))


def watch(peaks, done):
    while not done.wait(0.5):
        sample(peaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="local")
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--words", type=int, default=450, help="words in each document")
    parser.add_argument("--copies", action="store_true", help="make all the documents near copies of one")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "documents.jsonl")
        with multiprocessing.Pool(1) as pool:
            pool.apply(generate, (source, args.megabytes * 1e6, args.words, args.copies))
        stages = [JsonlReader(source), ExactDedup(), FuzzyDedup(), JsonlWriter(Path(scratch, "out"))]
        peaks, done = {}, threading.Event()
        threading.Thread(target=watch, args=(peaks, done), daemon=True).start()
        start = time.monotonic()
        result = Pipeline("dedup-memory", stages).run(backend=args.backend, collect=False)
        seconds = time.monotonic() - start
        done.set()
        sample(peaks)
    rows, kept = result.stages["ExactDedup"].rows_in, result.stages["FuzzyDedup"].rows_out
    cpu = sum(used for _, _, used in peaks.values())
    print(f"{args.megabytes:g} MB on {args.backend}: {rows} rows in, {kept} out")
    print(f"{seconds:.0f} s, {cpu:.0f} CPU s")
    print(f"pairs compared exactly: {result.stages['FuzzyDedup'].metrics.get('pairs_compared', 0):.0f}")
    for peak, name, _ in sorted(peaks.values(), reverse=True)[:5]:
        print(f"  {peak / 1e6:6.0f} MB  {name}")
    sys.exit(0 if max(peaks.values())[0] <= LIMIT and kept == (1 if args.copies else rows) else 1)


if __name__ == "__main__":
    main()
