"""Assign a million lazily generated paths to a train and a test split, on a pool that follows the cluster."""

import argparse
import hashlib
import resource
import sys
from collections.abc import Iterator

from tqdm import tqdm

from curator_exec.pool import Pool

salt = b""


def load(text: str) -> None:
    """Runs once in each worker. This is where a model would be loaded."""
    global salt
    salt = text.encode()


def is_test(path: str) -> bool:
    return hashlib.sha256(salt + path.encode()).digest()[0] < 16


def paths(count: int) -> Iterator[str]:
    for number in range(count):
        yield f"corpus/{number // 1000:04}/{number:07}.wav"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", type=int, default=1_000_000)
    parser.add_argument("--backend", help="by default auto; `curator-exec backends` lists the others")
    args = parser.parse_args()
    with Pool(initializer=load, initargs=["v1"], backend=args.backend) as pool:
        results = pool.imap_unordered(is_test, paths(args.paths), chunksize=10)
        tests = sum(tqdm(results, total=args.paths))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"{args.paths} paths; {tests} go to the test split. This process peaked at {peak:.0f} MB.")


if __name__ == "__main__":
    main()
