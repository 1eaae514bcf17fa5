"""The jobs whose runs are stored in runs_0_2.tar.xz, and the script that stored them.

The archive was made by `python jobs_0_2.py` with release 0.2.0 (commit 4c9b399) on the path. Do not make it again
with later code: it stands for the checkpoints, work files, caches and output folders that users have on their disks.
The stages defined here are part of what was stored, so they must stay as they are too.
"""

import contextlib
import io
import json
import os
import pkgutil
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import curator_exec_stages as library
from curator_exec import Barrier, Branch, Pipeline, stage

# A checkpoint holds absolute paths. On Linux this one is the current folder, wherever that is.
HERE = "/proc/self/cwd"
CHAT_PORT = 18437  # A cached reply is known by its request, and the request names the server.

_EXCHANGE = "curator_exec_stages._base.exchange.stage"
_INDEX, _WORK = f"{_EXCHANGE}:SetAside", f"{_EXCHANGE}:Work"
_WRITE = "curator_exec_stages:JsonlWriter"
# Each stored run: its job, and the class of release 0.2.0 and the call of its `process` at which it was killed.
# The runs that are named after their job finished.
KILLED = {
    "plain-writing": ("plain", _WRITE, 4),
    "own-before-barrier": ("own", "curator_exec._authoring.function:FunctionStage", 4),
    "own-after-barrier": ("own", "curator_exec._authoring.function:FunctionStage", 9),
    "dedup-indexing": ("dedup", _INDEX, 4),
    "dedup-exact-pairing": ("dedup", _WORK, 1),
    "dedup-fuzzy-indexing": ("dedup", _INDEX, 10),
    "dedup-fuzzy-pairing": ("dedup", _WORK, 2),
    "dedup-writing": ("dedup", _WRITE, 4),
    "rounds-early": ("rounds", _WORK, 3),
    "rounds-late": ("rounds", _WORK, -2),
    "limit-indexing": ("limit", _INDEX, 4),
    "limit-counting": ("limit", _WORK, 3),
    "limit-writing": ("limit", _WRITE, 4),
    "shuffle-indexing": ("shuffle", _INDEX, 4),
    "shuffle-scattering": ("shuffle", _WORK, 3),
    "shuffle-writing": ("shuffle", _WRITE, 3),
    "reshard-indexing": ("reshard", _INDEX, 4),
    "reshard-writing": ("reshard", _WRITE, 3),
    "branch-indexing": ("branch", _INDEX, 4),
    "branch-writing": ("branch", "curator_exec_stages._dedup.steps:Remove", 4),
    "images-hashing": ("images", "curator_exec_stages._images.finding:HashImages", 3),
}
IN_SMALL_JOBS = ("rounds", "limit", "shuffle")  # These run with `SMALL_JOB_BYTES`, to take several rounds.
SMALL_JOB_BYTES = 8192


class Measured:
    def __init__(self, value):
        self.value = value

    def doubled(self):
        return 2 * self.value


@stage
def measure(number):
    return Measured(number * number)


class Reverse(Barrier):
    def regroup(self, tasks):
        return reversed(tasks)


@stage
def store(task):
    Path(f"{HERE}/output").mkdir(exist_ok=True)
    Path(f"{HERE}/output/{task.value}.jsonl").write_text(f"{task.doubled()}\n")
    return task.value


def add_length(row):
    return {**row, "length": len(row["text"])}


@stage(on_error="skip")
def refuse_third_file(batch):
    if batch.name == "2":
        raise ValueError("not this one")
    return batch


def stages_of(job):
    read, write = library.JsonlReader(f"{HERE}/input"), library.JsonlWriter(f"{HERE}/output")
    long_enough = library.WordCountFilter(min_words=5)
    match job:
        case "plain":
            return [read, long_enough, write]
        case "append":
            return [read, library.JsonlWriter(f"{HERE}/output", mode="append", partition_by="site")]
        case "own":
            return [measure, Reverse(), store]
        case "dedup":
            exact = library.ExactDedup(removed_path=f"{HERE}/exact.jsonl")
            return [read, long_enough, exact, _fuzzy(), write]
        case "rounds":
            return [read, _fuzzy(), write]
        case "limit":
            return [read, library.LimitPerKey("site", 9), write]
        case "shuffle":
            return [library.ParquetReader(f"{HERE}/tables"), library.Shuffle(seed=3), write]
        case "reshard":
            return [read, library.MapRows(add_length), library.Reshard(rows=13), write]
        case "branch":
            branches = {
                "all": [library.JsonlWriter(f"{HERE}/output-all")],
                "rows": [library.WordCountFilter(max_words=4)],
                "unique": [library.ExactDedup(), write],
            }
            return [read, Branch(branches)]
        case "images":
            return [library.ImageReader(f"{HERE}/images"), library.ImageDuplicatesFinder(f"{HERE}/output")]
        case "chat":
            url = f"http://127.0.0.1:{CHAT_PORT}/v1"
            return [
                read,
                library.ChatStage("Say {id}", model="m", base_url=url, cache_dir=f"{HERE}/cache"),
                write,
            ]
        case "map":
            return [read, library.MapRows(add_length, cache_dir=f"{HERE}/cache"), write]
        case "failing":
            return [read, refuse_third_file, write]


def _fuzzy():
    return library.FuzzyDedup(
        reference=f"{HERE}/reference", removed_path=f"{HERE}/fuzzy.jsonl", work_dir=f"{HERE}/work"
    )


def run(job, **options):
    inputs = range(1, 7) if job == "own" else None
    return Pipeline(job, stages_of(job)).run(inputs, **{"backend": "local", "progress": False, **options})


def write_input(folder, job):
    """Six files. Each has new texts, and copies and near copies of texts in every earlier file."""

    def text(seed):
        rng = random.Random(seed)
        return " ".join("".join(rng.choices("abcdefgh", k=4)) for _ in range(64))

    def rows(name, texts):
        return [{"id": f"{name}-{n}", "site": f"s{n % 3}", "text": t} for n, t in enumerate(texts, 1)]

    def save(name, content):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        os.utime(folder / name, (1_700_000_000, 1_700_000_000))

    def lines(found):
        return "".join(json.dumps(row) + "\n" for row in found).encode()

    save("reference/old.jsonl", lines(rows("old", [text(23), text(54)])))
    for n in range(6):
        found = rows(
            n,
            [
                *(text(10 * n + k) for k in range(1, 5)),
                "too short",
                *(text(10 * earlier + 1) for earlier in range(n)),
                *(f"{text(10 * earlier + 2)} copy{n}" for earlier in range(n)),
            ],
        )
        if job == "shuffle":
            save(f"tables/{n}.parquet", _as_parquet(found))
        elif job == "images":
            save(f"images/{n}.tar", _as_pictures(n))
        else:
            save(f"input/{n}.jsonl", lines(found))


def _as_parquet(rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def _as_pictures(number):
    from PIL import Image

    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, seed in ((f"own{number}.png", number), (f"shared{number}.png", 100)):
            noise = Image.frombytes("L", (8, 8), random.Random(seed).randbytes(64))
            noise.resize((32, 32)).save(picture := io.BytesIO(), "PNG")
            member = tarfile.TarInfo(name)
            member.size = picture.tell()
            archive.addfile(member, io.BytesIO(picture.getvalue()))
    return content.getvalue()


@contextlib.contextmanager
def chat_server():
    """Answers each prompt with that prompt in capitals. Yields the list of the prompts that it was sent."""
    prompts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            prompts.append(prompt := request["messages"][-1]["content"])
            choice = {"message": {"role": "assistant", "content": prompt.upper()}, "finish_reason": "stop"}
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", CHAT_PORT), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield prompts
        finally:
            server.shutdown()


def run_until_killed(job, kind=_WORK, fatal_call=0, checkpointed=True):
    """With the code of release 0.2.0. Prints how many calls `kind` had, if the run gets to its end."""
    from curator_exec._cli import failed
    from curator_exec_stages._base.exchange import rounds

    cls = pkgutil.resolve_name(kind)
    process, calls = cls.process, []

    def process_or_die(self, task):
        calls.append(task)
        if len(calls) == fatal_call:
            os._exit(9)
        return process(self, task)

    cls.process = process_or_die
    if job in IN_SMALL_JOBS:
        rounds.JOB_BYTES = SMALL_JOB_BYTES
    with chat_server() if job == "chat" else contextlib.nullcontext():
        checkpoint = f"{HERE}/checkpoint" if checkpointed else None
        result = run(job, checkpoint_dir=checkpoint, keep_failed=True)
    if job == "failing":
        failed.keep_failed(result.failures, "failed.pickle")
    print(len(calls))


def store_runs():
    def neutral(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)

    def store_run(name, job, *runs):
        with tempfile.TemporaryDirectory() as folder:
            write_input(Path(folder), job)
            # Pickled code holds the name of its file, which must not be a path of this machine.
            script = shutil.copy(__file__, folder)
            for arguments in runs:
                call = f"import runpy; runpy.run_path('jobs_0_2.py')['run_until_killed']{(job, *arguments)}"
                env = {**os.environ, "TMPDIR": HERE}
                ran = subprocess.run(
                    [sys.executable, "-c", call], cwd=folder, env=env, stdout=subprocess.PIPE
                )
                assert ran.returncode == (9 if arguments[1] else 0), name
            os.remove(script)
            archive.add(folder, name, filter=neutral)
            return int(ran.stdout or 0)

    with tarfile.open(Path(__file__).with_name("runs_0_2.tar.xz"), "w:xz") as archive:
        jobs = dict.fromkeys([*(job for job, _, _ in KILLED.values()), "failing"])
        work_calls = {job: store_run(job, job, (_WORK, 0)) for job in jobs}
        for name, (job, kind, call) in KILLED.items():
            store_run(name, job, (kind, call if call > 0 else work_calls[job] + call))
        # The rest had no checkpoint.
        whole, killed = (_WRITE, 0, False), (_WRITE, 4, False)
        store_run("folder", "plain", whole)
        store_run("folder-first-run-killed", "plain", killed)
        store_run("folder-second-run-killed", "plain", whole, killed)
        store_run("append", "append", whole, whole)
        store_run("chat", "chat", whole)
        store_run("map", "map", whole)


if __name__ == "__main__":
    store_runs()
