"""How rows are matched, and a batch's work files."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from curator_exec import count
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.removal import ENTRY, hashed_entries, store_entries
from curator_exec_stages._base.exchange.store import Store, size_of
from curator_exec_stages._base.fields import survey_fields
from curator_exec_stages._base.keys import key_digests
from curator_exec_stages._base.storage import digest
from curator_exec_stages._dedup import bands, minhash
from curator_exec_stages._dedup.labels import labels_of
from curator_exec_stages._dedup.ngrams import Hashes
from curator_exec_stages._dedup.texts import texts_of
from curator_exec_stages._documents.batch import DocumentBatch

_ROWS_IN_A_RUN = 1 << 15  # Keys take more memory than short texts do.
_VERSION = 2  # Raise it when a batch would be indexed in another way.


@attrs.frozen(kw_only=True)
class Matching:
    """What workers need to know of a dedup stage.

    Attributes:
        ngram: None for exact dedup.
        id_field: None if no record is kept.
    """

    fields: tuple[str, ...]
    threshold: float
    ngram: int | None
    id_field: str | None

    @property
    def signature(self) -> str:
        """Equal for the batches whose keys and labels can be used together."""
        return digest(repr((_VERSION, type(self).__name__, *attrs.astuple(self))))

    @property
    def is_verified(self) -> bool:
        """Whether the rows that the search pairs are only candidates, which `similarity` decides on."""
        return self.ngram is not None

    def similarity(self, first: Hashes, second: Hashes) -> float:
        """Of two rows, from their shingles."""
        return minhash.jaccard(first, second)

    def index(self, store: Store, batch: DocumentBatch, rows: str) -> Indexed:
        """Store what is needed to match the rows of `batch`. `rows` is the file that holds the batch, if any."""
        shingles = ""
        if self.ngram is None:
            entries = hashed_entries(key_digests(batch, self.fields, blank=(None, "")))
            keys, with_text = store_entries(store, entries), len(entries)
        else:
            texts = texts_of(batch, self.fields)
            keys, shingles = _index_texts(store, texts, self.ngram, self.threshold)
            with_text = sum(map(bool, texts))
        if with_text < len(batch):
            count("rows_without_text", len(batch) - with_text)
        return self._part(store, batch, rows, keys, shingles)

    def _part(
        self, store: Store, batch: DocumentBatch, rows: str, keys: tuple[str, ...], shingles: str
    ) -> Indexed:
        labels = "" if self.id_field is None else store.save("labels", list(labels_of(batch, self.id_field)))
        return Indexed(
            rows=rows,
            size=len(batch),
            weight=sum(map(size_of, (*keys, shingles, labels))),
            keys=keys,
            findings=survey_fields(batch, self.fields),
            shingles=shingles,
            labels=labels,
            signature=self.signature,
        )


@attrs.frozen(kw_only=True, slots=False)
class Indexed(Part):
    """A stored batch, and the files with its rows' shingles and labels. A file that is not needed is "".

    Attributes:
        signature: That of the `Matching` that it was indexed for.
    """

    shingles: str
    labels: str
    signature: str = ""


class Shingles:
    """The shingles of one batch's rows."""

    def __init__(self, store: Store, name: str) -> None:
        ends, hashes = store.read(name)
        self.ends = np.frombuffer(ends, "<i8")
        self.hashes = np.frombuffer(hashes, "<u8")

    def __getitem__(self, row: int) -> Hashes:
        return self.hashes[self.ends[row] : self.ends[row + 1]]


def _index_texts(
    store: Store, texts: Sequence[str | None], ngram: int, threshold: float
) -> tuple[tuple[str, ...], str]:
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
