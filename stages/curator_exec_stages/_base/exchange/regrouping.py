"""Regrouping records by a 64-bit key: a radix partition over files.

A run is a file whose 64 blocks hold the records of 64 equal ranges of keys. No job reads from more than 64
runs while there are more than that: runs are first merged, 64 at a time, into runs over narrower ranges. So a
round makes a bounded number of requests per file, and the number of rounds grows as the logarithm of the data.

Records with equal keys stay in the order of their runs. A job never holds more than about `JOB_BYTES`, however
many records share a key.

This is the driver's part, which handles only the names of files and so needs no NumPy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from curator_exec_stages._base.exchange import shares as layout
from curator_exec_stages._base.exchange.rounds import Program, job
from curator_exec_stages._base.exchange.shares import Run, Share, bits_to_split, flat, total_size
from curator_exec_stages._base.exchange.store import Store


def ranges_of(runs: Sequence[Run]) -> Program[list[Share]]:
    """The records of `runs` in ranges of keys, in order. A job can hold one, unless the keys are uneven."""
    return list((yield from regroup(runs, bits_to_split(total_size(runs)))).values())


def regroup(runs: Sequence[Run], bits: int) -> Program[dict[int, Share]]:
    """The share of each range of keys that agree in their first `bits`, by those bits and in their order.

    A range that is known to be empty is left out.
    """
    shares: dict[int, Share] = {}
    # By (depth, prefix): the runs whose keys all start with those `depth` bits.
    ranges = {(0, 0): list(runs)}
    while ranges:
        merges: list[tuple[int, int, Share]] = []
        for (depth, prefix), own in ranges.items():
            left = bits - depth
            if not left or (left <= layout.FAN_BITS and len(own) <= 1 << layout.FAN_BITS):
                shares.update(_split(own, prefix, left) if own else ())
                continue
            groups = [
                own[at : at + (1 << layout.FAN_BITS)] for at in range(0, len(own), 1 << layout.FAN_BITS)
            ]
            split = bits_to_split(max(map(total_size, groups), default=0))
            if len(groups) == 1:  # Few runs, and too many ranges for their blocks.
                split = max(split, left - layout.FAN_BITS)
            split = min(split, left, layout.FAN_BITS)
            merges += [(depth + split, *part) for group in groups for part in _split(group, prefix, split)]
        merged = yield [job(_merge, share, depth) for depth, _, share in merges]
        ranges = defaultdict(list)
        for (depth, prefix, _), new in zip(merges, merged, strict=True):
            ranges[depth, prefix] += new
    return dict(sorted(shares.items()))


def _split(runs: Sequence[Run], prefix: int, bits: int) -> Iterator[tuple[int, Share]]:
    shared, width = tuple(runs), 1 << (layout.FAN_BITS - bits)
    for index in range(1 << bits):
        yield prefix << bits | index, Share(shared, range(index * width, (index + 1) * width))


def _merge(store: Store, share: Share, depth: int) -> list[Run]:
    from curator_exec_stages._base.exchange.runs import read_share, write_run

    return flat(write_run(store, records, depth) for records in read_share(store, share))
