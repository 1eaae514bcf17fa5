"""The workers' part of an index: they add a batch's keys to it, and read its keys for a run."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from curator_exec_stages._base.exchange import rounds, runs
from curator_exec_stages._base.exchange.groups import Pruning
from curator_exec_stages._base.exchange.parts import grouped
from curator_exec_stages._base.exchange.removal import ENTRY, Rows, store_entries
from curator_exec_stages._base.exchange.rounds import Program, job
from curator_exec_stages._base.exchange.store import Store, size_of
from curator_exec_stages._base.keys import key_digests
from curator_exec_stages._dedup.hash_set import HashSet
from curator_exec_stages._dedup.index import Indexed, Matching
from curator_exec_stages._dedup.lasting.catalog import NO_FILE, Batch, Earlier
from curator_exec_stages._documents.batch import DocumentBatch, rows_by_origin
from curator_exec_stages._documents.origin import InMemory

# A file of keys has two blocks: the entries, and one of these for each row.
_STATE = np.dtype([("source", "<u4"), ("dropped", "?")])


@attrs.frozen(kw_only=True, slots=False)
class Sourced(Indexed):
    """`sources` has, for each source of the batch's rows, the sum of their texts' digests."""

    sources: tuple[tuple[str, int], ...]


@attrs.frozen(kw_only=True)
class LastingMatching(Matching):
    """That of a stage with an index."""

    def index(self, store: Store, batch: DocumentBatch, rows: str) -> Indexed:
        digests = [int.from_bytes((digest or b"")[:16]) for digest in key_digests(batch, self.fields)]
        sources = tuple((name, sum(digests[row] for row in own)) for name, own in _by_source(batch).items())
        part = super().index(store, batch, rows)
        return Sourced(**attrs.asdict(part, recurse=False), sources=sources)


@attrs.frozen(kw_only=True)
class LastingPruning(Pruning):
    """A batch to be read back, whose keys are then to go into the index."""

    part: Sourced


def with_parts(tasks: Sequence[Pruning], parts: Sequence[Any]) -> list[LastingPruning]:
    """Each of a program's last tasks, with the part that it is for."""
    own = (part for part in parts if part.rows)
    return [
        LastingPruning(**attrs.asdict(task, recurse=False), part=part)
        for task, part in zip(tasks, own, strict=True)
    ]


def for_index(store: Store, part: Sourced, batch: DocumentBatch, dropped: Rows) -> tuple[Batch, list[int]]:
    """Store a batch's keys as the index keeps them. Also returns how many rows each of its sources lost."""
    states, sources = np.zeros(len(batch), _STATE), _by_source(batch)
    states["dropped"][dropped] = True
    for number, rows in enumerate(sources.values()):
        states["source"][rows] = number
    entries = b"".join(table.fields.tobytes() for table in runs.read_whole(store, part.keys))
    keys = store.write("keys", [entries, states.tobytes()])
    lost = np.bincount(states["source"][dropped], minlength=len(sources)).tolist()
    return Batch(len(batch), list(sources), keys, part.shingles, part.labels), lost


def select(earlier: Sequence[Earlier], parts: Sequence[Indexed]) -> Program[list[Indexed]]:
    """The index's batches as parts of a reference set.

    If the new keys are few, the index's other keys stay out of the exchange, and so do most of its batches.
    """
    new, wanted = [name for part in parts if part.rows for name in part.keys], ""
    if earlier and sum(map(size_of, new)) <= rounds.JOB_BYTES:
        (wanted,) = yield [job(collect_keys, new)]
    found = yield [job(read_entries, group, wanted) for group in grouped(earlier)]
    return list(itertools.chain.from_iterable(found))


def collect_keys(store: Store, names: Sequence[str]) -> str:
    """The job that puts the keys of these runs in one file."""
    return store.write("wanted", [b"".join(table.keys.tobytes() for table in runs.read_whole(store, names))])


def read_entries(store: Store, batches: Sequence[Earlier], wanted: str) -> list[Indexed]:
    """The job that takes the entries that count out of some of the index's batches."""
    new_keys = HashSet(np.frombuffer(store.read(wanted)[0], "<u8")) if wanted else None

    def read(batch: Earlier) -> Indexed:
        blocks = store.read(batch.keys[0])
        entries, states = np.frombuffer(blocks[0], ENTRY), np.frombuffer(blocks[1], _STATE)
        if new_keys is not None:
            entries = entries[new_keys.find(entries["key"])]
        counts = np.array(batch.counting)[states["source"]] & (batch.with_dropped | ~states["dropped"])
        keys = store_entries(store, entries[counts[entries["row"]]])
        weight = sum(map(size_of, (*keys, batch.shingles, batch.labels)))
        return Indexed(
            rows="",
            size=batch.size,
            weight=weight,
            keys=keys,
            findings=(),
            shingles=batch.shingles,
            labels=batch.labels,
        )

    return [part for part in store.map(read, batches) if part.keys]


def _by_source(batch: DocumentBatch) -> dict[str, list[int]]:
    sources: dict[str, list[int]] = {}
    for origin, rows in rows_by_origin(batch):
        sources.setdefault(NO_FILE if isinstance(origin, InMemory) else origin.path, []).extend(rows)
    return sources
