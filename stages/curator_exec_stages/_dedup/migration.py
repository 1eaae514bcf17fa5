"""Resumes the dedup work of releases 0.1.0 and 0.2.0.

Their stored batches are always used. Where their duplicates were decided, later stages may have used the result,
so that is kept too, unless it would not be the result today. Otherwise the batches are indexed again.

Release 0.1.0 had tasks of its own, which are defined here, and it verified its pairs in the last step.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from curator_exec import claim_output
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._dedup import buckets, minhash
from curator_exec_stages._dedup.chains import MATCH
from curator_exec_stages._dedup.index import Indexed, Matching
from curator_exec_stages._dedup.record import Explanation
from curator_exec_stages._dedup.symbols import has_symbols
from curator_exec_stages._dedup.texts import texts_of
from curator_exec_stages._formats.reference import Reference


@attrs.frozen
class Segment:
    """Up to 32,768 of a batch's rows, and the files that describe them."""

    size: int
    entries: int
    keys: str
    shingles: str
    labels: str


@attrs.frozen
class Part:
    """One indexed batch, in the file `rows`; or a piece of the reference set, for which that is ""."""

    rows: str
    segments: tuple[Segment, ...]
    has_field: bool

    @property
    def num_rows(self) -> int:
        return sum(segment.size for segment in self.segments) if self.rows else 0


@attrs.frozen
class Partition:
    """One range of keys. `pairs` is the file with its candidate pairs, once they are found."""

    plan: str
    index: int
    total: int
    pairs: str = ""
    num_rows = 0


@attrs.frozen
class Removal:
    """A batch to be read back without its duplicates. `segments` are its places in the plan."""

    plan: str
    rows: str
    segments: tuple[int, ...]
    num_rows: int


def was_indexed(parts: Sequence[Any]) -> bool:
    """Whether release 0.2.0, when it planned its rounds for `parts`, used them as they were."""
    return all(isinstance(part, Indexed) for part in parts)


def has_labels(parts: Sequence[Any]) -> bool:
    """Whether `parts` were indexed for a record of removed rows."""
    return all(
        each.labels for part in parts for each in (part.segments if isinstance(part, Part) else [part])
    )


def has_other_words(
    store: Store, parts: Sequence[Any], matching: Matching, reference: Reference | None
) -> bool:
    """Whether a text has a symbol that counts as a word only since release 0.3.0. It reads up to the first."""
    if matching.ngram is None:
        return False
    batches: Iterable[Any] = (store.load(part.rows) for part in parts if part.rows)
    if listed := reference and reference.listed():
        batches = itertools.chain(
            batches, (b for piece in listed.pieces() for b in listed.reader.read(piece))
        )
    return any(text and has_symbols(text) for batch in batches for text in texts_of(batch, matching.fields))


class Plan:
    """Every part in input order, and the files of pairs. A row's number is its place in that order."""

    def __init__(self, store: Store, name: str) -> None:
        parts, self._pairs = json.loads(bytes(store.read(name)[0]))
        self.name = name
        self.parts = [Part(rows, tuple(Segment(*s) for s in some), has) for rows, some, has in parts]
        self._store, self._count_blocks = store, functools.cache(store.count_blocks)
        self._segments = [segment for part in self.parts for segment in part.segments]
        self._starts = [0, *itertools.accumulate(segment.size for segment in self._segments)]
        self._reference_rows = self._starts[-1] - sum(part.num_rows for part in self.parts)

    def verdicts(self, task: Removal, matching: Matching) -> NDArray[Any]:
        """The duplicates of one batch. They are also claimed for the record, if one is kept."""
        blocks = (self._block(name, segment) for segment in task.segments for name in self._pairs)
        pairs = buckets.distinct_pairs(np.frombuffer(b"".join(blocks), "<i8").reshape(-1, 2))
        found: list[tuple[int, int, float]] = []
        for row, earlier in pairs.tolist():
            if found and found[-1][0] == row:
                continue
            similarity = 1.0 if matching.ngram is None else self._similarity(row, earlier)
            if similarity >= matching.threshold:
                found.append((row, earlier, similarity))
        if found and matching.id_field is not None:
            name = self._store.write("matches", [json.dumps(found).encode()])
            claim_output(f"{found[0][0]:020} {self.name} {name}")
        start = self._starts[task.segments[0]] if found else 0
        return np.array([(r - start, e, s, e < self._reference_rows) for r, e, s in found], MATCH)

    def explanations(self, files: Iterable[str]) -> Iterator[Explanation]:
        """The matches in these files, which are in input order."""
        back = np.zeros(self._starts[-1], np.int64)  # For each row, how far back its survivor is.
        for name in files:
            for row, earlier, similarity in json.loads(bytes(self._store.read(name)[0])):
                kept = earlier - int(back[earlier])
                back[row] = row - kept
                yield Explanation(
                    self._label(row),
                    self._label(earlier),
                    self._label(kept),
                    similarity,
                    kept < self._reference_rows,
                )

    def _similarity(self, *rows: int) -> float:
        found = (self._block(segment.shingles, place) for segment, place in map(self._find, rows))
        return minhash.jaccard(*(np.frombuffer(block, "<u8") for block in found))

    def _label(self, row: int) -> bytes:
        segment, place = self._find(row)
        return bytes(self._block(segment.labels, place))

    def _find(self, row: int) -> tuple[Segment, int]:
        index = bisect.bisect_right(self._starts, row) - 1
        return self._segments[index], row - self._starts[index]

    def _block(self, name: str, index: int) -> memoryview:
        return self._store.read_block(name, index, self._count_blocks(name))


def explanations(store: Store, claims: Iterable[str]) -> Iterator[Explanation]:
    """The record that `Plan.verdicts` claimed, here or in the release."""
    if found := [claim.split() for claim in sorted(claims) if claim.endswith(".matches")]:
        yield from Plan(store, found[0][1]).explanations(name for _, _, name in found)
