"""The work files of fuzzy dedup: the keys of a batch's texts, and the shingles by which pairs are verified."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from curator_exec_stages._base.exchange.removal import ENTRY, store_entries
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._dedup import bands, minhash
from curator_exec_stages._dedup.ngrams import Hashes

_ROWS_IN_A_RUN = 1 << 15  # Keys take more memory than short texts do.


class Shingles:
    """The shingles of one batch's rows."""

    def __init__(self, store: Store, name: str) -> None:
        ends, hashes = store.read(name)
        self.ends = np.frombuffer(ends, "<i8")
        self.hashes = np.frombuffer(hashes, "<u8")

    def __getitem__(self, row: int) -> Hashes:
        return self.hashes[self.ends[row] : self.ends[row + 1]]


def index_texts(
    store: Store, texts: Sequence[str | None], ngram: int, threshold: float
) -> tuple[tuple[str, ...], str]:
    """Store both, and return the names of the runs of keys and of the file of shingles."""
    present = [row for row, text in enumerate(texts) if text]
    keys: list[str] = []
    sizes, hashes = np.zeros(len(texts) + 1, "<i8"), []
    for start in range(0, len(present), _ROWS_IN_A_RUN):
        rows, entries = present[start : start + _ROWS_IN_A_RUN], []
        for found in minhash.shingled([texts[row] or "" for row in rows], ngram):
            own, rows = rows[: len(found.sizes)], rows[len(found.sizes) :]
            entries.append(bands.fuzzy_entries(found, own, threshold))
            sizes[1:][own] = found.sizes
            hashes.append(found.hashes.astype("<u8", copy=False))
        keys += store_entries(store, np.concatenate(entries, dtype=ENTRY))
    return tuple(keys), store.write("shingles", [np.cumsum(sizes).tobytes(), b"".join(hashes)])
