"""SemanticDedup's CPU time, memory and recall on generated vectors in Parquet files. Needs the semantic extra.

A tenth of the rows are near another, with cosines spread evenly from just under the threshold to --closest. Recall is
measured on a sample of rows, each compared with all earlier ones. Exits with 1 if it is under 97%, or if a row of the
sample was removed without an earlier one at the threshold. It needs Linux, and six times the input's size on disk.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from curator_exec import Pipeline, stage
from curator_exec_stages import ParquetReader, SemanticDedup

ROWS_IN_A_FILE, NEAR_IN_A_FILE, SAMPLE = 10_000, 1000, 2000


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def fresh(number, args):
    """A file's own vectors. With topics they lean one way and lie in clumps, as the embeddings of texts do."""
    rng = np.random.default_rng([0, number])
    vectors = rng.standard_normal((ROWS_IN_A_FILE, args.width), np.float32)
    if args.topics:
        topics = np.random.default_rng(1).standard_normal((args.topics, args.width), np.float32) + 1
        vectors += topics[rng.zipf(1.2, ROWS_IN_A_FILE) % args.topics]
    return unit(vectors)


def vectors_of(number, args):
    """They end with neighbours of the first vectors of an earlier file, or of this one."""
    rng, vectors = np.random.default_rng([2, number]), fresh(number, args)
    originals = fresh(rng.integers(number + 1), args)[rng.permutation(ROWS_IN_A_FILE - NEAR_IN_A_FILE)]
    originals, away = originals[:NEAR_IN_A_FILE], vectors[-NEAR_IN_A_FILE:]
    away = unit(away - originals * (away * originals).sum(axis=1, keepdims=True))
    cosines = rng.uniform(args.threshold - 0.002, args.closest, (NEAR_IN_A_FILE, 1))
    vectors[-NEAR_IN_A_FILE:] = cosines * originals + np.sqrt(1 - cosines**2) * away
    vectors[: round(args.hot * ROWS_IN_A_FILE)] = unit(np.ones((1, args.width)))
    return vectors


def write(folder, files, args):
    for number in range(files):
        column = pa.FixedSizeListArray.from_arrays(vectors_of(number, args).ravel(), args.width)
        table = pa.table({"id": np.arange(ROWS_IN_A_FILE) + number * ROWS_IN_A_FILE, "embedding": column})
        pq.write_table(table, folder / f"{number:05}.parquet", use_dictionary=False)


def measure(folder, args):
    stages = [ParquetReader(folder), SemanticDedup(threshold=args.threshold), stage(lambda b: b.column("id"))]
    start = time.monotonic()
    kept = Pipeline("semantic", stages).run(backend=args.backend, progress=False).outputs
    used = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    cpu_s, peak_mb = (
        sum(one.ru_utime + one.ru_stime for one in used),
        max(one.ru_maxrss for one in used) / 1024,
    )
    figures = (
        f"{cpu_s:.0f} CPU s, {time.monotonic() - start:.0f} wall s, {peak_mb:.0f} MB in the largest process"
    )
    return np.hstack(kept), figures


def closest_earlier(folder, rows):
    def read():
        for path in sorted(folder.iterdir()):
            ids, column = (column.combine_chunks() for column in pq.read_table(path).columns)
            yield ids.to_numpy(), column.flatten().to_numpy().reshape(len(ids), -1)

    sample, closest = np.vstack([vectors[np.isin(ids, rows)] for ids, vectors in read()]), -1
    for ids, vectors in read():
        closest = np.maximum(closest, (sample @ vectors.T).max(axis=1, initial=-1, where=ids < rows[:, None]))
    return closest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--threshold", type=float, default=0.95)
    parser.add_argument("--closest", type=float, default=1.0)
    parser.add_argument("--topics", type=int, default=0, help="without topics, no direction is preferred")
    parser.add_argument("--hot", type=float, default=0, help="the share of rows that have one vector")
    parser.add_argument("--backend", default="multiprocess")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name), args.rows // ROWS_IN_A_FILE, args)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            kept, figures = pool.submit(measure, folder, args).result()
        near = np.flatnonzero(np.arange(args.rows) % ROWS_IN_A_FILE >= ROWS_IN_A_FILE - NEAR_IN_A_FILE)
        rows = np.sort(np.random.default_rng(3).permutation(near)[:SAMPLE])
        closest, removed = closest_earlier(folder, rows), ~np.isin(rows, kept)
    due, wrong = closest >= args.threshold, int((removed & (closest < args.threshold - 1e-6)).sum())
    print(f"{args.rows:,} rows, {len(kept):,} kept: {figures}")
    print(
        f"of {due.sum():,} sampled duplicates {removed[due].mean():.1%} were removed, and {wrong} other rows"
    )
    sys.exit(0 if removed[due].mean() >= 0.97 and not wrong else 1)


if __name__ == "__main__":
    main()
