"""CPU time and peak memory of the stages for media, each at two sizes of generated input.

Each run is on the `local` backend in a process of its own, so its peak bounds the driver and the worker. Exits with 1 if
memory grows by more than half from the smaller size to the larger. It needs Linux, and 3 GB of disk at scale 1.
"""

import argparse
import io
import multiprocessing
import random
import resource
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import curator_exec_stages as stages
from curator_exec import Pipeline
from curator_exec_stages._images.fingerprints import Fingerprint, Hashes


def run(*steps, inputs=None):
    return Pipeline("media", steps).run(inputs, backend="local", collect=False, progress=False)


def make_tar(path, megabytes):
    with tarfile.open(path, "w") as tar:
        for number in range(int(megabytes * 1e6) // 32_000):
            files = {"jpg": random.randbytes(29_000), "txt": b"A ferry", "json": b'{"width": %d}' % number}
            for field, content in files.items():
                member = tarfile.TarInfo(f"{number:09d}.{field}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def copy_tar(path, megabytes):
    run(stages.WebDatasetReader(path), stages.WebDatasetWriter(path.with_name("out")))


def copy_tar_with_webdataset(path, megabytes):
    import webdataset

    with webdataset.TarWriter(str(path.with_name("out.tar"))) as writer:
        for sample in webdataset.WebDataset(str(path), shardshuffle=False):
            writer.write(sample)


def make_files(path, megabytes):
    path.mkdir()
    for number in range(int(megabytes / 5)):
        (path / f"{number}.bin").write_bytes(random.randbytes(5_000_000))


def files_to_parquet(path, megabytes):
    run(stages.FileReader(path), stages.ParquetWriter(path.with_name("out")))


def match_images(path, images):
    """A tenth of the images are near copies, and hashing is left out."""

    def batches(rng):
        for start in range(0, int(images), 1000):
            hashes = [rng.randbytes(40) for _ in range(900)]
            hashes += [bytes([hashed[0] ^ 5]) + hashed[1:] for hashed in hashes[:100]]
            found = (Fingerprint(str(n), 1, 1, h[:16], h, bytes(192)) for n, h in enumerate(hashes, start))
            yield Hashes(str(start), tuple(found))

    _, _, *steps = stages.ImageDuplicatesFinder(path).decompose()
    run(*steps, inputs=batches(random.Random(0)))


JOBS = {
    "tar": (make_tar, copy_tar, (200, 1000), "MB"),
    "tar-webdataset": (make_tar, copy_tar_with_webdataset, (200, 1000), "MB"),
    "files": (make_files, files_to_parquet, (200, 1000), "MB"),
    "match": (None, match_images, (200_000, 1_000_000), "images"),
}


def measure(name, path, size):
    start = time.process_time()
    JOBS[name][1](path, size)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    args, is_flat = parser.parse_args(), True
    for name in args.jobs:
        make, _, sizes, unit = JOBS[name]
        peaks = []
        for size in (size * args.scale for size in sizes):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "input.tar" if make is make_tar else "input")
                if make:
                    make(path, size)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, peak = pool.submit(measure, name, path, size).result()
            print(f"{name}, {size:,.0f} {unit}: {seconds:.1f} CPU s, peak {peak:.0f} MB", flush=True)
            peaks.append(peak)
        is_flat &= peaks[1] <= 1.5 * peaks[0]
    sys.exit(0 if is_flat else 1)


if __name__ == "__main__":
    main()
