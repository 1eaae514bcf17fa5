"""The job whose interrupted runs are stored in runs_0_1.tar.xz, and the script that stored them.

The archive was made by `python jobs_0_1.py` with release 0.1.0 (commit 6bc002d) on the path. Do not make it again
with later code: it stands for the checkpoints and work files that users have on their disks.
"""

import json
import os
import random
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from curator_exec import Pipeline
from curator_exec_stages import ExactDedup, FuzzyDedup, JsonlReader, JsonlWriter, WordCountFilter

# A checkpoint holds absolute paths. On Linux this one is the current folder, wherever that is.
HERE = "/proc/self/cwd"
# Where each run was killed: in which class of release 0.1.0, and at which call of its `process`.
KILLED = {
    "reading": ("Index", 4),
    "exact-pairing": ("Pair", 1),
    "indexing": ("Index", 10),
    "reference": ("IndexReference", 5),
    "fuzzy-pairing": ("Pair", 2),
    "writing": ("Remove", 10),
    "finished": ("Remove", 0),
}


def run(**options):
    stages = [
        JsonlReader(f"{HERE}/input"),
        WordCountFilter(min_words=5),
        ExactDedup(removed_path=f"{HERE}/exact.jsonl"),
        FuzzyDedup(
            reference=f"{HERE}/reference", removed_path=f"{HERE}/fuzzy.jsonl", work_dir=f"{HERE}/work"
        ),
        JsonlWriter(f"{HERE}/output"),
    ]
    return Pipeline("released", stages).run(**{"backend": "local", "progress": False, **options})


def write_input(folder):
    """Six files. Each has new texts, and copies and near copies of texts in every earlier file."""

    def text(seed, shift=0):
        rng = random.Random(seed)
        alphabet = ["abcdefgh", "абвгдеёж", "कखगाि", "中文字词", "e\u0301a\u0300Ü"][seed % 5]
        words = ["".join(rng.choices(alphabet, k=4)) for _ in range(120)]
        return " ".join(words[shift : shift + 64])

    files = {"reference/old.jsonl": [text(23), text(54)]}
    for n in range(6):
        files[f"input/{n}.jsonl"] = [
            *(text(10 * n + k) for k in range(1, 5)),
            "too short",
            text(100, shift=4 * n),  # A chain: each is like the one before it, and unlike the first.
            *(text(10 * earlier + 1) for earlier in range(n)),
            *(f"{text(10 * earlier + 2)} copy{n}" for earlier in range(n)),
        ]
    for name, texts in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = ({"id": f"{path.stem}-{line}", "text": text} for line, text in enumerate(texts, 1))
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
        os.utime(path, (1_700_000_000, 1_700_000_000))


def run_until_killed(kind, fatal_call):
    from curator_exec_stages._dedup import steps

    process, calls = getattr(steps, kind).process, []

    def process_or_die(self, task):
        calls.append(task)
        if len(calls) == fatal_call:
            os._exit(9)
        return process(self, task)

    getattr(steps, kind).process = process_or_die
    run(checkpoint_dir=f"{HERE}/checkpoint")


def store_runs():
    def neutral(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)

    with tarfile.open(Path(__file__).with_name("runs_0_1.tar.xz"), "w:xz") as archive:
        for name in KILLED:
            with tempfile.TemporaryDirectory() as folder:
                write_input(Path(folder))
                status = subprocess.run(
                    [sys.executable, os.path.abspath(__file__), name], cwd=folder
                ).returncode
                assert status == (0 if name == "finished" else 9)
                archive.add(folder, name, filter=neutral)


if __name__ == "__main__":
    run_until_killed(*KILLED[sys.argv[1]]) if sys.argv[1:] else store_runs()
