"""CPU time and peak memory of five jobs, beside the fastest native tool for each.

Both count the whole process tree, from start to exit. Memory is the sum of the processes' proportional set sizes. The
two sides take turns, and their outputs are compared. It needs Linux, the `dev` extra, and `pip install rensa`.

Exits with 1 if a job takes more than 1.5 times the other tool's CPU time.
"""

import argparse
import compileall
import contextlib
import ctypes
import hashlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from corpus import write_corpus
from jobs import PEERS

import curator_exec
import curator_exec_backends
import curator_exec_stages

TARGET = 1.5
PR_SET_CHILD_SUBREAPER = 36


def tree_megabytes():
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


def measure(arguments):
    """The CPU seconds and the peak megabytes of one run of jobs.py."""
    seconds = peak = 0
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, Path(__file__).with_name("jobs.py"), *arguments]
        job = subprocess.Popen(command, stdout=log, stderr=log)
        with contextlib.suppress(ChildProcessError):  # Raised once the last process has ended.
            while True:
                pid, status, used = os.wait4(-1, os.WNOHANG)
                if not pid:
                    peak = max(peak, tree_megabytes())
                    time.sleep(0.1)
                    continue
                seconds += used.ru_utime + used.ru_stime
                if pid == job.pid:
                    job.returncode = os.waitstatus_to_exitcode(status)
        if job.returncode:
            log.seek(0)
            sys.exit(f"{arguments[1]} failed on {arguments[0]}:\n{log.read()}")
    return seconds, peak


def contents(job, output):
    """What the two sides' outputs must agree on, however they are cut into files."""
    if job == "tokens":
        digest = hashlib.sha256()
        for path in sorted(output.glob("*.bin")):
            digest.update(path.read_bytes())
        return digest.hexdigest()
    if job == "parquet":
        from pyarrow import parquet

        return sorted(parquet.read_table(output, columns=["id"])["id"].to_pylist())
    if job == "fuzzy":  # The other side removes rows that are not duplicates.
        return None
    lines = (line for path in output.glob("*.jsonl") for line in path.read_bytes().splitlines())
    return sorted(json.loads(line)["id"] for line in lines)


def compare(job, options, corpus, scratch):
    """Print the job's line of the table, and return the ratio of the CPU times."""
    runs = {tool: [] for tool in (options.backend, PEERS[job][0])}
    tokenizer = [options.tokenizer or gpt2_tokenizer()] if job == "tokens" else []
    for _ in range(options.repeats):
        for tool, found in runs.items():
            shutil.rmtree(scratch / tool, ignore_errors=True)
            found.append(measure([job, tool, corpus, scratch / tool, *tokenizer]))
    if len({repr(contents(job, scratch / tool)) for tool in runs}) > 1:
        sys.exit(f"the two outputs of {job} differ")
    (ours, our_peak), (theirs, their_peak) = (
        map(statistics.median, zip(*found, strict=True)) for found in runs.values()
    )
    cells = f"{ours:.1f} | {theirs:.1f}, {PEERS[job][0]} | {ours / theirs:.2f}"
    print(f"| {job} | {cells} | {our_peak:,.0f} / {their_peak:,.0f} |", flush=True)
    return ours / theirs


def gpt2_tokenizer():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("openai-community/gpt2", "tokenizer.json")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a folder of JSONL files, from which the corpus is made")
    parser.add_argument(
        "--corpus", type=Path, help="a folder to keep the corpus in; if it exists, it is used"
    )
    parser.add_argument("--megabytes", type=float, default=300)
    parser.add_argument("--short", action="store_true", help="make rows of one or two sentences")
    parser.add_argument("--jobs", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--backend", default="multiprocess")
    parser.add_argument("--tokenizer", help="the path of GPT-2's tokenizer.json; by default it is downloaded")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for package in (curator_exec, curator_exec_backends, curator_exec_stages):
        compileall.compile_dir(package.__path__[0], quiet=1)  # As pip has done for the other tools.
    # A worker that outlives its parent then becomes our child, so its time is counted too.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    with tempfile.TemporaryDirectory() as scratch:
        corpus = options.corpus or Path(scratch, "corpus")
        if not corpus.exists():
            if not options.text:
                parser.error("give --text, or a --corpus that exists")
            write_corpus(options.text, corpus, options.megabytes, options.short)
        print("| Job | Ours, CPU s | Other tool | Ratio | Peak MB, ours / theirs |\n|---|--:|--:|--:|--:|")
        ratios = [compare(job, options, corpus, Path(scratch)) for job in options.jobs]
    sys.exit(max(ratios) > TARGET)


if __name__ == "__main__":
    main()
