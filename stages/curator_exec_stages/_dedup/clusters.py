"""The rounds that find the candidate pairs of `SemanticDedup`.

1. Each group of batches gives a sample of its vectors.
2. One job clusters the sample by k-means.
3. Each vector goes to several of its nearest clusters, as a close pair often lies across a border.
4. In each cluster, a row is paired with the closest earlier one.

The search runs on vectors that are rounded to whole numbers, small enough for float32 to add them up exactly. So its
result depends on neither the processor, nor threads, nor the size of a batch.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import faiss
import numpy as np
import xxhash
from numpy.typing import NDArray

from curator_exec import CuratorError
from curator_exec_stages._base.exchange import rounds
from curator_exec_stages._base.exchange.removal import Group, Rows, addressed_to
from curator_exec_stages._base.exchange.rounds import Program, job
from curator_exec_stages._base.exchange.runs import Run, Share, Table, flat, mix, ranges_of, write_run
from curator_exec_stages._base.exchange.sorting import read_sorted
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._dedup.index import Matching
from curator_exec_stages._dedup.vectors import Embedded, Vectors, require_one_width, stored_vectors

Codes = NDArray[np.int8]

_MOST_VECTORS = 100_000_000
_CLUSTER_SIZE, _MOST_CLUSTERS = 2000, 16384
_SAMPLES_PER_CLUSTER, _K_MEANS_STEPS = 10, 4
_LENGTH = 4000  # A product of two vectors of this length is below 2**24.
_ROUNDING = 0.005  # More than the codes of two close vectors change their cosine by.
_BLOCK = 512
# A row is compared with so many of the latest rows in its cluster: of those that have a candidate, and of the others.
_MATCHED_HELD, _UNMATCHED_HELD = 2048, 65536
_PAIRS_IN_A_RUN = 1 << 20


def pairs_in_clusters(
    groups: Sequence[Group[Embedded]], matching: Matching, first_row: int
) -> Program[list[Run]]:
    """The runs with the candidate pairs, addressed to their earlier rows."""
    parts = [part for group in groups for part in group.parts]
    require_one_width(parts, matching.fields[0])
    if (vectors := sum(part.vectors for part in parts)) > _MOST_VECTORS:
        raise CuratorError(f"SemanticDedup takes at most {_MOST_VECTORS:,} rows, and got {vectors:,}")
    probes, centres = _probes(matching.threshold), ""
    # With fewer, it is less work to compare all rows.
    if (clusters := min(vectors * probes // _CLUSTER_SIZE, _MOST_CLUSTERS)) > probes**2:
        share = clusters * _SAMPLES_PER_CLUSTER / vectors
        samples = yield [job(sample, group, share) for group in groups]
        (centres,) = yield [job(train, samples, clusters)]
    shares = yield from ranges_of(flat((yield [job(assign, group, centres, probes) for group in groups])))
    least = matching.threshold - _ROUNDING
    return flat((yield [job(pair, share, least, groups[0].bits, first_row) for share in shares]))


def sample(store: Store, group: Group[Embedded], share: float) -> str:
    """The job that stores about this share of the group's different vectors, chosen by their hashes."""
    chosen: dict[int, bytes] = {}
    for _, codes in _codes(store, group):
        hashed = ((xxhash.xxh3_64_intdigest(code), code) for code in codes)
        chosen |= {digest: code.tobytes() for digest, code in hashed if digest < share * 2**64}
    return store.save("sample", chosen)


def train(store: Store, samples: Sequence[str], clusters: int) -> str:
    """The job that stores the clusters' centres. It gives "" if nearly all vectors are equal."""
    chosen: dict[int, bytes] = {}
    for name in samples:
        chosen |= store.load(name)
    if not chosen:
        return ""
    codes = np.frombuffer(b"".join(chosen[digest] for digest in sorted(chosen)), np.int8).reshape(
        len(chosen), -1
    )
    centres = _rounded(codes[:clusters])
    for _ in range(_K_MEANS_STEPS):
        sums = centres.astype(float) / _LENGTH  # A centre that no vector is nearest to stays.
        for start in range(0, len(codes), _CLUSTER_SIZE):
            points = _rounded(codes[start : start + _CLUSTER_SIZE])
            for centre, point in zip(_nearest(points, centres, 1)[1][:, 0].tolist(), points, strict=True):
                sums[centre] += point
        centres = _rounded(sums)
    return store.save("centres", centres)


def assign(store: Store, group: Group[Embedded], stored: str, probes: int) -> list[Run]:
    """The job that sends each of the group's vectors to its nearest clusters, or to the only one."""
    centres = store.load(stored) if stored else None
    runs: list[Run] = []
    waiting: list[Table] = []
    for rows, codes in _codes(store, group):
        if centres is None:
            nearest = np.zeros((len(rows), 1), int)
        else:
            nearest = _nearest(_rounded(codes), centres, min(probes, len(centres)))[1]
        records = np.empty(nearest.shape, [("key", "<u8"), ("row", "<i8"), ("code", f"V{codes.shape[1]}")])
        records["key"], records["row"] = mix(nearest.astype(np.uint64)), rows[:, None]
        records["code"] = codes.view(records.dtype["code"])
        waiting.append(Table(records.ravel()))
        if sum(table.fields.nbytes for table in waiting) > rounds.JOB_BYTES // 2:
            runs += write_run(store, Table.join(waiting))
            waiting = []
    return runs + (write_run(store, Table.join(waiting)) if waiting else [])


def pair(store: Store, share: Share, least: float, bits: int, first_row: int) -> list[Run]:
    """The job for a range of clusters. Rows before `first_row` are the reference set's, and need no candidates."""
    stretches = (
        records
        for table in read_sorted(store, share)
        for records in np.split(table.fields, np.flatnonzero(np.diff(table.keys)) + 1)
    )
    clusters = (_in_blocks(own) for _, own in itertools.groupby(stretches, lambda records: records["key"][0]))
    found = (pairs for blocks in clusters for pairs in _closest_earlier(blocks, least))
    runs: list[Run] = []
    while some := list(itertools.islice(found, _PAIRS_IN_A_RUN // _BLOCK)):
        pairs = np.concatenate(some)
        rows, earlier = pairs[pairs[:, 0] >= first_row].T
        runs += write_run(store, Table.of(key=addressed_to(earlier, bits), row=rows, earlier=earlier))
    return runs


def _closest_earlier(blocks: Iterable[NDArray[Any]], least: float) -> Iterator[Rows]:
    """For one cluster: (row, closest earlier row), wherever their cosine is `least` or more."""
    held: Any = None
    rows, is_matched = np.empty(0, np.int64), np.empty(0, bool)
    for block in blocks:
        vectors = _rounded(block["code"].copy().view(np.int8).reshape(len(block), -1))
        within = faiss.pairwise_distances(vectors, vectors, faiss.METRIC_INNER_PRODUCT)
        within[~np.tri(len(block), k=-1, dtype=bool)] = -np.inf
        products, closest = within.max(axis=1), block["row"][within.argmax(axis=1)]
        if held is not None:
            further, places = _nearest(vectors, held, 1)
            closest = np.where(further[:, 0] >= products, rows[places[:, 0]], closest)
            products = np.maximum(products, further[:, 0])
        matched = products >= least * _LENGTH**2
        yield np.stack([block["row"], closest], axis=1)[matched]
        held = vectors if held is None else np.concatenate([held, vectors])
        rows, is_matched = np.append(rows, block["row"]), np.append(is_matched, matched)
        if not (stays := _latest(is_matched, _MATCHED_HELD) | _latest(~is_matched, _UNMATCHED_HELD)).all():
            held, rows, is_matched = held[stays], rows[stays], is_matched[stays]


def _in_blocks(stretches: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """A cluster's records, cut in the same places however they were read."""
    rest: list[NDArray[Any]] = []
    for stretch in stretches:
        records = np.concatenate([*rest, stretch]) if rest else stretch
        *whole, last = np.split(records, range(_BLOCK, len(records), _BLOCK))
        yield from whole
        rest = [last]
    yield from rest


def _latest(flags: NDArray[np.bool_], most: int) -> NDArray[np.bool_]:
    return flags & (np.cumsum(flags[::-1])[::-1] <= most)


def _probes(threshold: float) -> int:
    """How many clusters a vector goes to. A pair at `threshold` then nearly always meets in one."""
    return min(max(math.ceil(16 * math.acos(threshold) - 0.5), 2), 16)


def _codes(store: Store, group: Group[Embedded]) -> Iterator[tuple[Rows, Codes]]:
    """The numbers of the group's rows that have a vector, and those vectors in a byte for each number."""
    for part, start in zip(group.parts, group.starts, strict=False):
        if part.vectors:
            rows, vectors = stored_vectors(store, part)
            for at in range(0, len(rows), _CLUSTER_SIZE):
                some = vectors[at : at + _CLUSTER_SIZE]
                codes = np.rint(some / np.abs(some).max(axis=1, keepdims=True) * 127).astype(np.int8)
                yield rows[at : at + _CLUSTER_SIZE] + start, codes


def _rounded(vectors: NDArray[Any]) -> Vectors:
    """Vectors of whole numbers with the same directions, and with about the length `_LENGTH`."""
    floats = vectors.astype(np.float32)
    floats *= _LENGTH / np.sqrt(np.square(floats).sum(axis=1, keepdims=True))
    return np.rint(floats, out=floats)


def _nearest(vectors: Vectors, others: Vectors, count: int) -> tuple[Vectors, Rows]:
    products, places = faiss.knn(vectors, others, count, faiss.METRIC_INNER_PRODUCT)
    return products, places
