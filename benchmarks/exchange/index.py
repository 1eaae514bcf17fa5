"""The time that dedup takes to build an index of generated JSONL, and then to check a little new data against it.

A tenth of the new rows are copies of rows from all over the index. Exits with 1 if other rows are dropped than those.
"""

import argparse
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from scale import generate, text_of

import curator_exec_stages
from curator_exec import Pipeline
from curator_exec_stages import JsonlReader, JsonlWriter


def write_new(path, size, length, old_rows):
    """Returns how many of its rows are new."""
    rng, rows = random.Random(1), int(size // length)
    sources = [rng.randrange(old_rows) if row % 10 == 0 else old_rows + row for row in range(rows)]
    texts = (b"%b n%d" % (text_of(n, length), n) for n in sources)
    path.write_bytes(b"".join(b'{"text":"%b"}\n' % text for text in texts))
    return sum(source >= old_rows for source in sources)


def run(name, source, backend):
    dedup = getattr(curator_exec_stages, name)(index=source.parent / name)
    stages = [JsonlReader(source), dedup, JsonlWriter(source.parent / f"{name}-{source.stem}")]
    start, wall = cpu_seconds(), time.monotonic()
    result = Pipeline("index", stages).run(backend=backend, progress=False)
    size = sum(file.stat().st_size for file in (source.parent / name).rglob("*"))
    print(
        f"{name}, {source.stat().st_size / 1e6:,.0f} MB: {cpu_seconds() - start:.1f} CPU s, "
        f"{time.monotonic() - wall:.1f} wall s; the index has {size / 1e6:,.0f} MB",
        flush=True,
    )
    return result.stages[name].rows_out


def cpu_seconds():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--new-megabytes", type=float, default=1)
    parser.add_argument("--length", type=int, default=3000, help="the bytes in each text")
    parser.add_argument("--backend", default="multiprocess")
    args = parser.parse_args()
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        old, new = Path(folder, "old.jsonl"), Path(folder, "new.jsonl")
        old_rows, _ = generate(old, args.megabytes * 1e6, args.length, 0, 0)
        due = write_new(new, args.new_megabytes * 1e6, args.length, old_rows)
        for name in ("ExactDedup", "FuzzyDedup"):
            passed &= (run(name, old, args.backend), run(name, new, args.backend)) == (old_rows, due)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
