"""Times each workload on curator-exec's three engines, on NeMo Curator's three executors and on bare Ray.

    python benchmarks/executors/compare.py --text FOLDER_OF_JSONL

NeMo Curator gets an environment of its own, built on the first run with Python 3.11. Every run's outputs are
checked. Exits with 1 if a target is missed. Linux only; use an idle machine.
"""

import argparse
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
from workloads import WORKLOADS, write_corpus

ENGINES = ["ray_data", "ray_actor_pool", "xenna"]
PEER = ["torch==2.13.0", "nemo-curator==1.4.0"]
TARGETS = {
    "one": 1,
    "tiny": 20,
    "big": 3,
    "tiny-unfused": 5,
    "big-unfused": 1.5,
    "job": 2,
    "skew": 1.25,
    "gpu": 1,
}
NO_BARE = {"tiny-unfused", "big-unfused", "gpu"}  # Fusing these by hand would make them other workloads.


def peer_python(folder):
    python = folder / "bin" / "python"
    if not (folder / "lib/python3.11/site-packages/nemo_curator").exists():
        base = shutil.which("python3.11") or sys.exit("NeMo Curator's environment needs python3.11 on PATH")
        subprocess.run([base, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER], check=True)
    return python


def measure(python, side, runs, scratch, job_rows):
    """One process, with one cluster, for each shape of cluster that the runs need."""
    shape = lambda run: (WORKLOADS[run[1]].cpus, WORKLOADS[run[1]].gpus)  # noqa: E731
    for (cpus, gpus), group in itertools.groupby(sorted(runs, key=shape), shape):
        request = {"cpus": cpus, "gpus": gpus, "runs": list(group), "job_rows": job_rows}
        print(f"{side}: {len(request['runs'])} runs on {cpus} CPUs", file=sys.stderr)
        with open(scratch / "log", "w") as log:
            command = [python, harness.HERE / side, json.dumps(request)]
            done = subprocess.run(command, env=harness.child_environment(scratch), stdout=log, stderr=log)
        if done.returncode:
            print((scratch / "log").read_text()[-2000:], file=sys.stderr)


def median(runs, field):
    values = [run[field] for run in runs if field in run]
    return statistics.median(values) if values and not any("error" in run for run in runs) else None


def report(figures, names, engines):
    """Prints a Markdown table, and returns the targets that were missed."""
    missed = []
    print(
        "| Workload | Engine | Ours, s | Curator, s | Ratio | Target | Bare Ray, s | Peak MB, ours / Curator |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for name, engine in itertools.product(names, engines):
        ours, peer, bare = (
            [run for run in figures if (run["workload"], run["contender"]) == (name, contender)]
            for contender in (engine, f"curator {engine}", "bare")
        )
        mine, theirs = median(ours, "seconds"), median(peer, "seconds")
        target = 1 if (name, engine) == ("skew", "ray_data") else TARGETS[name]
        ratio = mine and theirs and theirs / mine
        show = lambda value, spec: "-" if value is None else format(value, spec)  # noqa: E731
        times = [
            show(median(runs, "seconds"), ".1f")
            + (f" ({busy:.1%} busy)" if (busy := median(runs, "gpu_busy")) else "")
            for runs in (ours, peer, bare)
        ]
        memory = " / ".join(show(median(runs, "peak_mb"), ".0f") for runs in (ours, peer))
        print(
            f"| {name} | {engine} | {times[0]} | {times[1]} | {show(ratio, '.2f')} | {target} | {times[2]} | {memory} |"
        )
        too_slow = (
            mine is None
            or (ratio and ratio < target)
            or ((name, engine) == ("one", "ray_actor_pool") and mine > 1.5)
        )
        if too_slow or (median(ours, "gpu_busy") or 1) < 0.95:
            missed.append(f"{name} on {engine}")
    for run in figures:
        if "error" in run:
            print(f"\n{run['workload']} failed on {run['contender']}: {run['error']}")
    return missed


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--text", type=Path, help="JSONL files for the real job, which is left out without them"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--repeats", type=int, default=3, help="runs of curator-exec and bare Ray")
    parser.add_argument(
        "--long-repeats", type=int, default=1, help="the same for skew and gpu, which mostly sleep"
    )
    parser.add_argument("--peer-repeats", type=int, default=1, help="runs of NeMo Curator; 0 leaves it out")
    parser.add_argument("--peer-env", type=Path, default=harness.HERE / ".venv-curator")
    parser.add_argument("--scratch", type=Path, help="keep the corpus, the log and each run's figures here")
    args = parser.parse_args()
    names = [name for name in args.workloads if name != "job" or args.text]
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(tempfile.mkdtemp(dir=args.scratch) if args.scratch else temporary)
        rows = write_corpus(args.text, scratch / "corpus", 500) if "job" in names else 0
        ours = [
            (contender, name)
            for name in names
            for _ in range(args.long_repeats if WORKLOADS[name].long else args.repeats)
            for contender in args.engines + ["bare"] * (name not in NO_BARE)
        ]
        measure(sys.executable, "our_side.py", ours, scratch, rows)
        if args.peer_repeats:
            theirs = [
                (f"curator {engine}", name) for name in names for engine in args.engines
            ] * args.peer_repeats
            measure(peer_python(args.peer_env), "curator_side.py", theirs, scratch, rows)
        figures = [json.loads(line) for line in (scratch / "figures.jsonl").read_text().splitlines()]
    if missed := report(figures, names, args.engines):
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
