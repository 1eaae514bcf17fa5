"""Stores a batch's embeddings in a work file, and computes the exact cosine of two of them."""

from __future__ import annotations

import math
from collections.abc import Iterable

import attrs
import numpy as np
from numpy.typing import NDArray

from curator_exec import count
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._base.fields import FieldError
from curator_exec_stages._dedup.index import Indexed, Matching
from curator_exec_stages._dedup.labels import labels_of, read_label
from curator_exec_stages._dedup.ngrams import Hashes, Offsets
from curator_exec_stages._dedup.shingles import Shingles
from curator_exec_stages._documents.arrays import list_items, row_of_item
from curator_exec_stages._documents.batch import DocumentBatch

Vectors = NDArray[np.float32]
_MOST_NUMBERS = 16384


@attrs.frozen(kw_only=True, slots=False)
class Embedded(Indexed):
    """A batch whose file of shingles holds its vectors instead, as pairs of float32.

    Attributes:
        vectors: How many of its rows have one that is not all zeros.
        width, first: The length of its vectors, or 0, and the label of the first row that has one.
    """

    vectors: int
    width: int
    first: bytes


@attrs.frozen(kw_only=True)
class VectorMatching(Matching):
    """That of `SemanticDedup`."""

    @property
    def is_verified(self) -> bool:
        return True

    def similarity(self, first: Hashes, second: Hashes) -> float:
        ours, theirs = first.view("<f4").astype(float), second.view("<f4").astype(float)
        # NumPy's own sum is the same on every machine, and makes the cosine of equal vectors exactly 1.
        return float((ours * theirs).sum()) / math.sqrt((ours * ours).sum() * (theirs * theirs).sum())

    def index(self, store: Store, batch: DocumentBatch, rows: str) -> Indexed:
        present, vectors = _vectors_in(batch, self.fields[0])
        first = next(labels_of(batch.take(present[:1]), "id"), b"")
        has_direction, width = vectors.any(axis=1), vectors.shape[1]
        present, vectors = present[has_direction], np.pad(vectors[has_direction], ((0, 0), (0, width % 2)))
        if len(present) < len(batch):
            count("rows_without_embedding", len(batch) - len(present))
        sizes = np.zeros(len(batch) + 1, "<i8")
        sizes[1:][present] = vectors.shape[1] // 2
        name = store.write("shingles", [np.cumsum(sizes).tobytes(), vectors.tobytes()])
        part = attrs.asdict(self._part(store, batch, rows, (), name), recurse=False)
        return Embedded(**part, vectors=len(present), width=width, first=first)


def stored_vectors(store: Store, part: Embedded) -> tuple[Offsets, Vectors]:
    """The positions of the rows that have a vector, and those vectors."""
    stored = Shingles(store, part.shingles)
    return np.flatnonzero(np.diff(stored.ends)), stored.hashes.view("<f4").reshape(part.vectors, -1)


def require_one_width(parts: Iterable[Embedded], field: str) -> None:
    """Raise if the vectors of two batches differ in length."""
    filled = [part for part in parts if part.width]
    for part in filled:
        if part.width != filled[0].width:
            ours, theirs = (read_label(each.first)[1] for each in (part, filled[0]))
            raise _other_width(field, ours, part.width, theirs, filled[0].width)


def _vectors_in(batch: DocumentBatch, field: str) -> tuple[Offsets, Vectors]:
    items, lengths = list_items(batch.array(field), field, batch.locate)
    if not len(present := np.flatnonzero(lengths)):
        return present, np.empty((0, 0), "<f4")
    first, width = int(present[0]), int(lengths[present[0]])
    for row in present[lengths[present] != width][:1].tolist():
        raise _other_width(field, batch.locate(row), lengths[row], batch.locate(first), width)
    if width > _MOST_NUMBERS:
        raise ValueError(
            f"{batch.locate(first)}: the field {field!r} has {width:,} numbers, and at most {_MOST_NUMBERS:,} fit"
        )
    with np.errstate(over="ignore"):
        numbers = items.astype("<f4", copy=False)
    if not (is_finite := np.isfinite(numbers)).all():
        at = int(is_finite.argmin())
        raise ValueError(
            f"{batch.locate(row_of_item(lengths, at))}: the field {field!r} holds {items[at]}, so it has no cosine"
        )
    return present, numbers.reshape(-1, width)


def _other_width(field: str, place: str, width: int, first_place: str, first_width: int) -> FieldError:
    return FieldError(
        f"{place}: the field {field!r} has {width:,} numbers, but it has {first_width:,} in {first_place}. "
        "Embed all rows with one model"
    )
