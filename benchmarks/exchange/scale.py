"""CPU time, peak memory, disk space and requests of a global stage, at several sizes of generated JSONL.

Each run is a reader, the stage and a writer on the `local` backend, in a process of its own. That process is the
driver and the only worker, so its peak bounds both. A request is one read or write of a work file.

Exits with 1 if the process passes 1 GB, if the wrong number of rows remains, or if the CPU time per byte at the
largest size is over 30% more than at the size before. It needs Linux, and five times the largest size on disk.
"""

import argparse
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from curator_exec import Pipeline, stage
from curator_exec_stages import (
    ExactDedup,
    FuzzyDedup,
    GroupBy,
    Join,
    JsonlReader,
    JsonlWriter,
    LimitPerKey,
    LineDedup,
    Mix,
    Pack,
    ScoreFilter,
    Shuffle,
    SubstringDedup,
    TokenWriter,
)


def as_tokens(batch):
    """Stands in for a tokenizer, whose time would hide that of packing: every four bytes are a token."""
    import numpy as np
    import pyarrow as pa

    texts = [text.encode() for text in batch.column("text")]
    ids = np.frombuffer(b"".join(text[::4] for text in texts), np.uint8).astype(np.int32)
    ends = np.cumsum([0, *(len(text[::4]) for text in texts)], dtype=np.int32)
    return batch.with_column("tokens", pa.ListArray.from_arrays(ends, ids))


# For the input's path: the stage. For the input's rows and its distinct sources: the rows that must remain.
STAGES = {
    "FuzzyDedup": (lambda path: FuzzyDedup(), lambda rows, distinct: distinct),
    "LineDedup": (lambda path: LineDedup(), None),
    "SubstringDedup": (lambda path: SubstringDedup(), lambda rows, distinct: rows),
    "Shuffle": (lambda path: Shuffle(), lambda rows, distinct: rows),
    "ExactDedup": (lambda path: ExactDedup(text_field="source"), lambda rows, distinct: distinct),
    "LimitPerKey": (lambda path: LimitPerKey("source", 1, best="id"), lambda rows, distinct: distinct),
    "GroupBy": (lambda path: GroupBy("source", lambda rows: rows[-1]), lambda rows, distinct: distinct),
    "Join": (lambda path: Join(path, "source", other_on="id", prefix="other_"), lambda rows, distinct: rows),
    "ScoreFilter": (lambda path: ScoreFilter("source", top=0.5), lambda rows, distinct: -(-rows // 2)),
    "Mix": (
        lambda path: Mix({0: 0.5, 1: 0.5}, by="half", max_epochs=2),
        lambda rows, distinct: rows // 2 * 4,
    ),
    "Pack": (lambda path: Pack(2048, method="best_fit"), None),
}
LETTERS = b"abcdefghijklmnopqrstuvwxyz      " * 8  # A word and its space take 6.6 bytes.


def text_of(source, length):
    """Random words as they stand in JSON, with a line break after about every twelve."""
    return (
        random.Random(source)
        .randbytes(length)
        .translate(LETTERS)
        .replace(b"a ", b"\\n")
        .replace(b"b ", b"\\n")
    )


def generate(path, size, length, copies, hot):
    """Returns how many rows there are, and how many are not a near copy of an earlier one, their `source`."""
    rng, sources, rows = random.Random(0), 0, 0
    with open(path, "wb") as file:
        while size > 0:
            if not sources or (draw := rng.random()) >= copies + hot:
                source, sources = sources, sources + 1
            else:
                source = 0 if draw < hot else rng.randrange(sources)
            text = text_of(source, length)
            size -= file.write(
                b'{"id":%d,"half":%d,"source":%d,"text":"%b n%d"}\n' % (rows, rows % 2, source, text, rows)
            )
            rows += 1
    return rows, sources


def measure(name, source):
    requests = 0
    with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
        work = Path(scratch, "checkpoint", "work")

        def count(event, arguments, prefix=str(work)):
            nonlocal requests
            requests += event == "open" and str(arguments[0]).startswith(prefix)

        sys.addaudithook(count)
        before, writer = ([stage(as_tokens)], TokenWriter) if name == "Pack" else ([], JsonlWriter)
        stages = [JsonlReader(source), *before, STAGES[name][0](source), writer(Path(scratch, "out"))]
        pipeline = Pipeline("scale", stages)
        start, wall = time.process_time(), time.monotonic()
        result = pipeline.run(backend="local", collect=False, checkpoint_dir=work.parent)
        return {
            "batches": result.stages[f"{name}.index"].tasks_in,
            "rows out": result.stages[name].rows_out,
            "CPU s": round(time.process_time() - start, 1),
            "wall s": round(time.monotonic() - wall),
            "peak MB": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6),
            "requests": requests,
            "work MB": round(sum(file.stat().st_size for file in work.rglob("*")) / 1e6),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=["FuzzyDedup", "Shuffle"])
    parser.add_argument("--megabytes", nargs="+", type=float, default=[100, 1000, 10_000])
    parser.add_argument("--length", type=int, default=3000, help="the bytes in each text")
    parser.add_argument(
        "--copies", type=float, default=0.1, help="the share of rows that copy any earlier one"
    )
    parser.add_argument("--hot", type=float, default=0, help="the share of rows that copy the first one")
    args = parser.parse_args()
    passed, costs = True, {name: [] for name in args.stages}
    for megabytes in sorted(args.megabytes):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "documents.jsonl")
            rows, distinct = generate(source, megabytes * 1e6, args.length, args.copies, args.hot)
            for name in args.stages:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    found = pool.submit(measure, name, source).result()
                figures = ", ".join(f"{value:,} {unit}" for unit, value in found.items())
                print(f"{name}, {megabytes:g} MB, {rows:,} rows: {figures}", flush=True)
                due = STAGES[name][1]
                passed &= found["peak MB"] < 1000 and (not due or found["rows out"] == due(rows, distinct))
                costs[name].append(found["CPU s"] / megabytes)
    linear = all(cost[-1] <= 1.3 * cost[-2] for cost in costs.values() if len(cost) > 1)
    sys.exit(0 if passed and linear else 1)


if __name__ == "__main__":
    main()
