"""Digests for exact dedup that are made of a text as JSON spells it, so that most texts need no decoding.

JSON has one shortest spelling for each text. A text in a file has it unless it holds the escape `\\u` or `\\/`, and
only such texts are decoded and spelt again.
"""

from __future__ import annotations

import contextlib
import hashlib

import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._base.keys import key_digests
from curator_exec_stages._documents import jsontext
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._documents.changed import base_and_changes
from curator_exec_stages._documents.paths import parse_path
from curator_exec_stages._documents.stores import JsonRows

_SAMPLE_BYTES = 32 << 10


def json_digests(batch: DocumentBatch, field: str) -> list[bytes | None]:
    """The SHA-256 of each row's value, or None for a null or an empty text. Values are equal as for `key_digests`."""
    if not (values := _as_in_file(batch, field)):
        return _decoded_digests(batch, field)
    is_shortest = _is_shortest_text(values)
    digests = [
        hashlib.sha256(value).digest() if is_ready else None
        for value, is_ready in zip(values, is_shortest.tolist(), strict=True)
    ]
    if others := np.flatnonzero(~is_shortest).tolist():
        for row, digest in zip(others, _decoded_digests(batch.take(others), field), strict=True):
            digests[row] = digest
    return digests


def _decoded_digests(batch: DocumentBatch, field: str) -> list[bytes | None]:
    return key_digests(batch, field, blank=(None, ""), spell=jsontext.encode)


def _as_in_file(batch: DocumentBatch, field: str) -> list[jsontext.Raw]:
    """Each row's value as JSON text, or nothing if the rows are in another form or most would be decoded anyway."""
    rows, changes = base_and_changes(batch._store)
    if isinstance(rows, JsonRows) and rows.text and parse_path(field).is_name and field not in changes:
        with contextlib.suppress(*jsontext.REFUSALS):
            sample = rows.text[: rows.text.find(b"\n", _SAMPLE_BYTES) + 1 or None]
            if _is_shortest_text(jsontext.raw_field(sample, field)).mean() > 0.5:
                return jsontext.raw_field(rows.text, field)
    return []


def _is_shortest_text(values: list[jsontext.Raw]) -> NDArray[np.bool_]:
    """Which values are sure to be the shortest spelling of a text that is not empty."""
    data, sizes = (
        np.frombuffer(b"".join(values), np.uint8),
        np.fromiter(map(len, values), np.int64, len(values)),
    )
    ends = sizes.cumsum()
    found: NDArray[np.bool_] = (data[ends - 1] == ord('"')) & (sizes > len('""'))
    escapes = np.flatnonzero(data == ord("\\"))
    longer = escapes[np.isin(data[escapes + 1], list(b"u/"))]
    found[np.searchsorted(ends, longer, "right")] = False
    return found
