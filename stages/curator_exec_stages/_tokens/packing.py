"""Tokens as flat arrays, cut into pieces. A packed row is a list of the numbers of its pieces."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._documents.batch import DocumentBatch


@attrs.frozen
class Pieces:
    """Texts, or pieces of texts, end to end. None is empty.

    Attributes:
        mask: One for each id, or None if no text has one.
        bounds: Where each piece starts, and where the last ends.
    """

    ids: NDArray[np.int32]
    mask: NDArray[np.int8] | None
    bounds: NDArray[np.int64]

    @classmethod
    def of(cls, ids: NDArray[Any], mask: bytes, lengths: NDArray[np.int64]) -> Pieces:
        return cls(
            ids.astype(np.int32),
            np.frombuffer(mask, np.int8) if mask else None,
            np.append(0, lengths.cumsum()),
        )

    @classmethod
    def join(cls, parts: Sequence[Pieces], *, with_mask: bool) -> Pieces:
        masks = (np.ones(len(part.ids), np.int8) if part.mask is None else part.mask for part in parts)
        lengths = np.concatenate([part.sizes for part in parts])
        ids = np.concatenate([part.ids for part in parts])
        return cls(ids, np.concatenate(list(masks)) if with_mask else None, np.append(0, lengths.cumsum()))

    @property
    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self.bounds)

    def no_longer_than(self, length: int) -> Pieces:
        """With each longer piece cut into full ones and a rest."""
        long = np.flatnonzero(self.sizes > length)
        cuts = [np.arange(self.bounds[at], self.bounds[at + 1], length) for at in long]
        return attrs.evolve(self, bounds=np.unique(np.concatenate([self.bounds, *cuts])))

    def between(self, start: int, stop: int) -> Pieces:
        """The tokens at these positions, which may lie outside. The pieces at the two ends are cut."""
        start, stop = max(start, 0), min(stop, len(self.ids))
        mask = None if self.mask is None else self.mask[start:stop]
        return Pieces(self.ids[start:stop], mask, np.unique(self.bounds.clip(start, stop)) - start)

    def starting_between(self, start: int, stop: int) -> Pieces:
        """The whole pieces that start at these positions."""
        return self.between(*self.bounds[np.searchsorted(self.bounds[:-1], [start, stop])].tolist())

    def as_batch(self, rows: Sequence[Sequence[int]]) -> DocumentBatch:
        """The batch whose rows hold these pieces."""
        import pyarrow as pa

        from curator_exec_stages._documents.arrays import list_array

        chosen, counts = np.fromiter(itertools.chain.from_iterable(rows), np.int64), list(map(len, rows))
        starts, lengths = self.bounds[chosen], self.sizes[chosen]
        ends = lengths.cumsum()
        places = np.repeat(starts - (ends - lengths), lengths) + np.arange(ends[-1])
        sizes = np.diff(ends[np.cumsum(counts) - 1], prepend=0)
        columns = {
            "tokens": list_array(self.ids[places], sizes),
            "lengths": list_array(lengths.astype(np.int32), counts),
        }
        if self.mask is not None:
            columns["loss_mask"] = list_array(self.mask[places], sizes)
        return DocumentBatch(pa.Table.from_arrays(list(columns.values()), list(columns)))


def concatenated(pieces: Pieces, length: int) -> tuple[Pieces, Sequence[Sequence[int]]]:
    """The pieces, cut wherever a row ends, and the rows."""
    row_starts = np.arange(0, len(pieces.ids), length)
    bounds = np.union1d(pieces.bounds, row_starts)
    firsts = [*np.searchsorted(bounds, row_starts).tolist(), len(bounds) - 1]
    return attrs.evolve(pieces, bounds=bounds), list(itertools.starmap(range, itertools.pairwise(firsts)))
