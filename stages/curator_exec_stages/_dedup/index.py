"""How rows are matched, and a batch's work files."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from curator_exec import count
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.store import Store, size_of
from curator_exec_stages._base.fields import survey_fields
from curator_exec_stages._base.keys import key_digests
from curator_exec_stages._base.storage import digest
from curator_exec_stages._dedup.labels import labels_of
from curator_exec_stages._dedup.texts import texts_of
from curator_exec_stages._documents.batch import DocumentBatch

if TYPE_CHECKING:  # The driver plans with these classes, and needs no NumPy for that.
    from curator_exec_stages._dedup.ngrams import Hashes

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
        from curator_exec_stages._dedup import minhash

        return minhash.jaccard(first, second)

    def index(self, store: Store, batch: DocumentBatch, rows: str) -> Indexed:
        """Store what is needed to match the rows of `batch`. `rows` is the file that holds the batch, if any."""
        from curator_exec_stages._base.exchange.removal import hashed_entries, store_entries
        from curator_exec_stages._dedup.shingles import index_texts

        shingles = ""
        if self.ngram is None:
            entries = hashed_entries(self._digests(batch))
            keys, with_text = store_entries(store, entries), len(entries)
        else:
            texts = texts_of(batch, self.fields)
            keys, shingles = index_texts(store, texts, self.ngram, self.threshold)
            with_text = sum(map(bool, texts))
        if with_text < len(batch):
            count("rows_without_text", len(batch) - with_text)
        return self._part(store, batch, rows, keys, shingles)

    def _digests(self, batch: DocumentBatch) -> list[bytes | None]:
        return key_digests(batch, self.fields, blank=(None, ""))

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


class ExactMatching(Matching):
    """That of exact dedup without an index. Its digests are quicker to make, and do not mix with `key_digests`."""

    def _digests(self, batch: DocumentBatch) -> list[bytes | None]:
        from curator_exec_stages._dedup.json_digests import json_digests

        return json_digests(batch, self.fields[0]) if len(self.fields) == 1 else super()._digests(batch)


@attrs.frozen(kw_only=True, slots=False)
class Indexed(Part):
    """A stored batch, and the files with its rows' shingles and labels. A file that is not needed is "".

    Attributes:
        signature: That of the `Matching` that it was indexed for.
    """

    shingles: str
    labels: str
    signature: str = ""
