"""Kills workers, nodes and the driver of a real job at random, and checks that no row is lost or doubled.

    python benchmarks/chaos.py [--runs 30] [--first-seed 0] [--backends ...]

Each run reads JSONL, passes it through a slow stage and writes it, with a checkpoint, on a simulated cluster. The
seed decides the faults, and after how many written files each strikes. Half of them wait for a file to be
half-written. A killed driver is started again. Linux only.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ENGINES = ["ray_data", "ray_actor_pool", "xenna"]
FILES, ROWS, FAULTS = 24, 300, 3
PATIENCE_S = 900


def drive(folder, backend):
    """The job. It runs in a process of its own."""
    from curator_exec import Pipeline, ProcessingStage, Resources
    from curator_exec_stages import JsonlReader, JsonlWriter

    class Mark(ProcessingStage):
        def setup(self, worker):
            fsync = os.fsync

            def slow_disk(descriptor):  # Keeps each file half-written for long enough to be hit.
                (folder / "writing" / str(os.getpid())).touch()
                time.sleep(0.15)
                (folder / "writing" / str(os.getpid())).unlink(missing_ok=True)
                fsync(descriptor)

            os.fsync = slow_disk
            (folder / "workers" / str(os.getpid())).write_text(worker.node_id)

        def process(self, batch):
            time.sleep(0.05)
            return batch.with_column(self.name, [2 * number for number in batch.column("id")])

    # Two steps with the object store between them: the reader with "first", and "second" with the writer.
    larger = Resources(cpus=1.5)
    stages = [
        JsonlReader(folder / "in"),
        Mark().with_(name="first"),
        Mark().with_(name="second", resources=larger),
        JsonlWriter(folder / "out").with_(resources=larger),
    ]
    Pipeline("chaos", stages).run(
        backend=backend, checkpoint_dir=folder / "state", collect=False, progress=False
    )


class Monkey:
    """One seeded run."""

    def __init__(self, cluster, folder, backend, seed):
        self.cluster, self.folder, self.backend, self.random = cluster, folder, backend, random.Random(seed)
        self.struck = Counter()
        for name in ("in", "workers", "writing"):
            (folder / name).mkdir()
        for n in range(FILES):
            rows = (json.dumps({"id": n * ROWS + row, "text": "x" * 400}) + "\n" for row in range(ROWS))
            (folder / "in" / f"{n:02}.jsonl").write_text("".join(rows))

    def run(self):
        """Returns what went wrong, if anything."""
        faults = [
            (
                after,
                self.random.choice(["worker", "worker", "driver", "driver", "node"]),
                self.random.random() < 0.5,
            )
            for after in sorted(self.random.sample(range(FILES - 4), FAULTS))
        ]
        self._start_driver()
        try:
            for after, kind, in_write in faults:
                self._await(lambda after=after: self._workers("workers") and len(self._written()) >= after)
                writers = self._await(lambda: self._workers("writing")) if in_write else None
                if self.driver.poll() is None and (victims := writers or self._workers("workers")):
                    getattr(self, f"_kill_{kind}")(victims[int(self.random.random() * len(victims))])
                    self.struck[f"{kind} in a write" if writers else kind] += 1
            if self.driver.wait(PATIENCE_S):
                return f"the driver failed:\n{(self.folder / 'log').read_text()[-3000:]}"
        except subprocess.TimeoutExpired:
            return f"the driver hung:\n{(self.folder / 'log').read_text()[-3000:]}"
        finally:
            self.driver.kill()
            self.driver.wait()
        rows = [json.loads(line) for path in self._written() for line in path.read_text().splitlines()]
        expected = [
            {"id": n, "text": "x" * 400, "first": 2 * n, "second": 2 * n} for n in range(FILES * ROWS)
        ]
        if sorted(rows, key=lambda row: row["id"]) != expected:
            return f"{len(rows)} rows with {len({row['id'] for row in rows})} ids, not {len(expected)}"
        return None

    def _start_driver(self):
        with open(self.folder / "log", "a") as log:
            command = [sys.executable, __file__, "--drive", self.folder, "--backends", self.backend]
            self.driver = subprocess.Popen(command, stdout=log, stderr=log)

    def _await(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not (found := condition()) and self.driver.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("driver", PATIENCE_S)
            time.sleep(0.02)
        return found

    def _written(self):
        return list((self.folder / "out").glob("*.jsonl"))

    def _workers(self, kind):
        """The job's own live workers, which have each left their id in a folder."""
        pids = []
        for name in sorted(os.listdir(self.folder / kind)):
            with contextlib.suppress(OSError):
                if Path(f"/proc/{name}/cmdline").read_bytes().startswith(b"ray::"):
                    pids.append(int(name))
        return pids

    def _kill_worker(self, pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        (self.folder / "workers" / str(pid)).unlink(missing_ok=True)
        (self.folder / "writing" / str(pid)).unlink(missing_ok=True)

    def _kill_driver(self, _):
        self.driver.kill()
        self.driver.wait()
        for kind in ("workers", "writing"):
            for path in (self.folder / kind).iterdir():
                path.unlink(missing_ok=True)
        self._start_driver()

    def _kill_node(self, pid):
        node_id = (self.folder / "workers" / str(pid)).read_text()
        name = next((name for name, known in self.cluster.ids.items() if known == node_id), "a")
        self.cluster.kill_node(name, wait=False)
        self.cluster.add_node(name, cpus=2)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--backends", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--drive", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.drive:
        return drive(args.drive, args.backends[0])
    from curator_exec_backends.testing import SimulatedCluster

    failed = 0
    with SimulatedCluster() as cluster:
        for name in "ab":
            cluster.add_node(name, cpus=2)
        for backend in args.backends:
            struck, clean = Counter(), 0
            for seed in range(args.first_seed, args.first_seed + args.runs):
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                    monkey, started = Monkey(cluster, Path(folder), backend, seed), time.monotonic()
                    problem = monkey.run()
                struck += monkey.struck
                clean, failed = clean + (not problem), failed + bool(problem)
                took = time.monotonic() - started
                print(
                    f"{backend} seed {seed}, {took:.0f} s, {dict(monkey.struck)}: {problem or 'ok'}",
                    flush=True,
                )
            print(f"{backend}: {clean} of {args.runs} runs were exact. Kills: {dict(sorted(struck.items()))}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
