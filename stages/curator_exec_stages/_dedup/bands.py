"""Turns MinHash signatures into keys. Rows that share a key are candidates, and a 128-bit sketch ranks them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._base.exchange.removal import ENTRY
from curator_exec_stages._base.exchange.runs import mix
from curator_exec_stages._dedup.minhash import NUM_HASHES, Shingled, signatures
from curator_exec_stages._dedup.ngrams import Hashes, odd_constants

Entries = NDArray[Any]
SKETCH_BITS = NUM_HASHES
_RECALL_AT_THRESHOLD = 0.995
_WIDE = 4


def fuzzy_entries(texts: Shingled, rows: Sequence[int], threshold: float) -> Entries:
    """One entry per band of each text's signature, and one for the whole text.

    Pages built on one template crowd each other out of the buckets of ordinary bands. The wide bands and
    the whole text give the closest copies among them buckets of their own.
    """
    minima, width = signatures(texts), band_width(threshold)
    factors = odd_constants(2 * NUM_HASHES)[NUM_HASHES:, None]
    narrow = _bands(minima * factors, width)
    whole = np.add.reduceat(texts.hashes, texts.starts)
    keys = mix(np.vstack([narrow, _bands(narrow, _WIDE), whole])).T
    bits = (minima * factors.astype(np.uint32)).view(np.int32) < 0
    sketches = np.packbits(np.ascontiguousarray(bits.T), axis=1).view("<u8")
    entries = np.empty(keys.shape, ENTRY)
    entries["key"] = keys
    entries["row"] = np.array(rows)[:, None]
    entries["low"], entries["high"] = sketches[:, :1], sketches[:, 1:]
    return entries.ravel()


def band_width(threshold: float) -> int:
    """The widest band with which a pair at `threshold` still almost surely shares one."""
    fitting = (
        width
        for width in range(NUM_HASHES, 0, -1)
        if 1 - (1 - threshold**width) ** (NUM_HASHES // width) >= _RECALL_AT_THRESHOLD
    )
    return next(fitting, 1)


def least_agreement(threshold: float) -> int:
    """The number of sketch bits in which a pair at `threshold` almost surely agrees."""
    chance = (1 + threshold) / 2
    return math.floor(SKETCH_BITS * chance - 3.5 * math.sqrt(SKETCH_BITS * chance * (1 - chance)))


def _bands(values: Hashes, width: int) -> Hashes:
    count = len(values) // width
    sums: Hashes = values[: count * width].reshape(count, width, values.shape[1]).sum(axis=1, dtype=np.uint64)
    return sums
