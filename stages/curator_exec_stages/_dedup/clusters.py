"""The rounds that find the candidate pairs of `SemanticDedup`.

1. Each group of batches gives a sample of its vectors.
2. One job clusters the sample.
3. Each vector goes to several of its nearest clusters, as a close pair often lies across a border.
4. In each cluster, a row is paired with the closest earlier one.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import faiss
import numpy as np
import xxhash
from numpy.typing import NDArray

from curator_exec import CuratorError
from curator_exec_stages._base.exchange import rounds
from curator_exec_stages._base.exchange.groups import Group
from curator_exec_stages._base.exchange.regrouping import ranges_of
from curator_exec_stages._base.exchange.removal import Rows, addressed_to
from curator_exec_stages._base.exchange.rounds import Program, job
from curator_exec_stages._base.exchange.runs import Table, mix, write_run
from curator_exec_stages._base.exchange.shares import Run, Share, flat
from curator_exec_stages._base.exchange.sorting import read_sorted
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._dedup import centres
from curator_exec_stages._dedup.centres import LENGTH, USUAL_PROBES, nearest, rounded
from curator_exec_stages._dedup.index import Matching
from curator_exec_stages._dedup.vectors import Embedded, require_one_width, stored_vectors

Codes = NDArray[np.int8]

_MOST_VECTORS = 100_000_000
_ROWS_PER_CLUSTER, _SAMPLES_PER_CLUSTER = 500, 16
_MOST_CLUSTERS, _MOST_PROBES = 8192, 32
_ROUNDING = 0.005  # More than the codes of two close vectors change their cosine by.
_BLOCK, _CODED_AT_ONCE = 512, 2048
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
    stored, probes = "", 1
    # With fewer, it is less work to compare all rows.
    if (clusters := min(vectors // _ROWS_PER_CLUSTER, _MOST_CLUSTERS)) > USUAL_PROBES**2:
        samples = yield [job(sample, group, clusters * _SAMPLES_PER_CLUSTER / vectors) for group in groups]
        ((stored, probes),) = yield [job(train, samples, matching.threshold, vectors)]
    shares = yield from ranges_of(flat((yield [job(assign, group, stored, probes) for group in groups])))
    least = matching.threshold - _ROUNDING
    return flat((yield [job(pair, share, least, groups[0].bits, first_row) for share in shares]))


def sample(store: Store, group: Group[Embedded], share: float) -> str:
    """The job that stores about this share of the group's different vectors, chosen by their hashes."""
    chosen: dict[int, bytes] = {}
    for _, codes in _codes(store, group):
        hashed = ((xxhash.xxh3_64_intdigest(code), code) for code in codes)
        chosen |= {digest: code.tobytes() for digest, code in hashed if digest < share * 2**64}
    return store.save("sample", chosen)


def train(store: Store, samples: Sequence[str], threshold: float, vectors: int) -> tuple[str, int]:
    """The job that stores the clusters' centres, and says to how many a vector goes. "" stands for one cluster."""
    chosen: dict[int, bytes] = {}
    for name in samples:
        chosen |= store.load(name)
    if (clusters := len(chosen) // _SAMPLES_PER_CLUSTER) <= USUAL_PROBES**2:
        return "", 1
    codes = np.frombuffer(b"".join(chosen[key] for key in sorted(chosen)), np.int8).reshape(len(chosen), -1)
    others = rounded(codes[1::2])
    found = centres.fit(rounded(codes[::2]), others, clusters)
    probes = centres.probes_needed(others, found, threshold)
    if probes**2 >= clusters and vectors <= _UNMATCHED_HELD:
        return "", 1
    return store.save("centres", found), min(probes, _MOST_PROBES)


def assign(store: Store, group: Group[Embedded], stored: str, probes: int) -> list[Run]:
    """The job that sends each of the group's vectors to its nearest clusters, or to the only one."""
    found = store.load(stored) if stored else None
    runs: list[Run] = []
    waiting: list[Table] = []
    for rows, codes in _codes(store, group):
        only_one = np.zeros((len(rows), 1), int)
        clusters = only_one if found is None else centres.nearest_centres(rounded(codes), found, probes)
        records = np.empty(clusters.shape, [("key", "<u8"), ("row", "<i8"), ("code", f"V{codes.shape[1]}")])
        records["key"], records["row"] = mix(clusters.astype(np.uint64)), rows[:, None]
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
        vectors = rounded(block["code"].copy().view(np.int8).reshape(len(block), -1))
        within = faiss.pairwise_distances(vectors, vectors, faiss.METRIC_INNER_PRODUCT)
        within[~np.tri(len(block), k=-1, dtype=bool)] = -np.inf
        products, closest = within.max(axis=1), block["row"][within.argmax(axis=1)]
        if held is not None:
            further, places = nearest(vectors, held, 1)
            closest = np.where(further[:, 0] >= products, rows[places[:, 0]], closest)
            products = np.maximum(products, further[:, 0])
        matched = products >= least * LENGTH**2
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


def _codes(store: Store, group: Group[Embedded]) -> Iterator[tuple[Rows, Codes]]:
    """The numbers of the group's rows that have a vector, and those vectors in a byte for each number."""
    for part, start in zip(group.parts, group.starts, strict=False):
        if part.vectors:
            rows, vectors = stored_vectors(store, part)
            for at in range(0, len(rows), _CODED_AT_ONCE):
                some = vectors[at : at + _CODED_AT_ONCE]
                codes = np.rint(some / np.abs(some).max(axis=1, keepdims=True) * 127).astype(np.int8)
                yield rows[at : at + _CODED_AT_ONCE] + start, codes
