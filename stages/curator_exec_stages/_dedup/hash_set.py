"""Looks up many hashes at once."""

from __future__ import annotations

import numpy as np

from curator_exec_stages._dedup.ngrams import Hashes, Offsets

_MOST_FILTER_BITS = 27


class HashSet:
    """A set of evenly spread 64-bit numbers."""

    def __init__(self, hashes: Hashes) -> None:
        self._hashes = np.sort(hashes)
        # A table of the hashes' first bits spares most look-ups the binary search.
        bits = min(len(hashes).bit_length() + 5, _MOST_FILTER_BITS)
        self._shift, self._filter = np.uint64(64 - bits), np.zeros(1 << bits, bool)
        self._filter[self._hashes >> self._shift] = True

    def __len__(self) -> int:
        return len(self._hashes)

    def find(self, hashes: Hashes) -> Offsets:
        """The positions of those of `hashes` that are in the set."""
        hits = np.flatnonzero(self._filter[(hashes >> self._shift).view(np.intp)])
        found = self._hashes.take(np.searchsorted(self._hashes, hashes[hits]), mode="clip")
        members: Offsets = hits[found == hashes[hits]]
        return members
