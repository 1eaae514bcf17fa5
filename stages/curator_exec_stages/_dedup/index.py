"""A batch to its intermediate files."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path

from curator_exec import count
from curator_exec_stages._dedup import keys, minhash, store
from curator_exec_stages._dedup.labels import labels_of
from curator_exec_stages._dedup.options import Options
from curator_exec_stages._dedup.plan import Part, Segment
from curator_exec_stages._documents import DocumentBatch

_SEGMENT_ROWS = 1 << 15  # Keys take more memory than short texts do.


def index_batch(folder: Path, batch: DocumentBatch, options: Options, *, keep_rows: bool) -> Part:
    """Store what is needed to match the rows of `batch`, and the batch too if it is to be passed on."""
    texts = batch.column(options.text_field)
    for row, text in enumerate(texts):
        if not (text is None or isinstance(text, str)):
            raise TypeError(
                f"{batch.locate(row)}: field {options.text_field!r} holds {type(text).__name__}, not text"
            )
    if blank := sum(not text for text in texts):
        count("rows_without_text", blank)
    labels = labels_of(batch, options.id_field)
    segments = []
    for start in range(0, len(texts), _SEGMENT_ROWS):
        own_labels = itertools.islice(labels, _SEGMENT_ROWS)
        label_file = store.write(folder, "labels", own_labels) if options.removed_path else ""
        segments.append(_index_texts(folder, texts[start : start + _SEGMENT_ROWS], options, label_file))
    has_field = any(text is not None for text in texts) or any(options.text_field in row for row in batch)
    rows_file = store.write(folder, "rows", [pickle.dumps(batch, protocol=5)]) if keep_rows else ""
    return Part(rows_file, tuple(segments), has_field)


def _index_texts(folder: Path, texts: Sequence[str | None], options: Options, labels: str) -> Segment:
    rows = [row for row, text in enumerate(texts) if text]
    present = [text for text in texts if text]
    pieces: list[keys.Entries] = []

    def shingles_by_row(ngram: int) -> Iterator[bytes]:
        done = written = 0
        for sets in minhash.shingle_sets(present, ngram):
            own = rows[done : done + len(sets)]
            pieces.append(keys.fuzzy_entries(sets, own, options.threshold))
            done += len(sets)
            for row, shingles in zip(own, sets, strict=True):
                yield from [b""] * (row - written)
                yield shingles.astype("<u8", copy=False).tobytes()
                written = row + 1

    if options.ngram is None:
        shingles = ""
        pieces.append(keys.exact_entries(present, rows))
    else:
        shingles = store.write(folder, "shingles", shingles_by_row(options.ngram))
    key_file = store.write(folder, "keys", keys.slotted(pieces))
    return Segment(len(texts), sum(map(len, pieces)), key_file, shingles, labels)
