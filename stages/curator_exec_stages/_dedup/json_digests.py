"""Digests for exact dedup that are made of a text as JSON spells it, so that most texts need no decoding.

JSON has one shortest spelling for each text. A text in a file has it unless it holds the escape `\\u` or `\\/`, and
only such texts are decoded and spelt again.
"""

from __future__ import annotations

import contextlib
import hashlib

import numpy as np

from curator_exec_stages._base.keys import key_digests
from curator_exec_stages._documents import jsontext
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._documents.changed import base_and_changes
from curator_exec_stages._documents.paths import parse_path
from curator_exec_stages._documents.stores import JsonRows

_STRETCH_BYTES = 256 << 10  # Each is gone through several times, so it should fit in the processor's cache.
_QUOTE, _ESCAPE, _UNICODE, _SLASH = b'"\\u/'


def json_digests(batch: DocumentBatch, field: str) -> list[bytes | None]:
    """The SHA-256 of each row's value, or None for a null or an empty text. Values are equal as for `key_digests`."""
    digests: list[bytes | None] = []
    rows, changes = base_and_changes(batch._store)
    if isinstance(rows, JsonRows) and parse_path(field).is_name and field not in changes:
        with contextlib.suppress(*jsontext.REFUSALS):
            for stretch in jsontext.stretches(rows.text, _STRETCH_BYTES):
                found = _undecoded_digests(jsontext.raw_field(stretch, field))
                digests += found
                # Where most texts must be decoded, as when all but ASCII is escaped, trying does not pay.
                if 2 * found.count(None) > len(found):
                    break
    digests += [None] * (len(batch) - len(digests))
    if others := [row for row, digest in enumerate(digests) if digest is None]:
        rest = batch if len(others) == len(batch) else batch.take(others)
        decoded = key_digests(rest, field, blank=(None, ""), spell=jsontext.encode)
        for row, digest in zip(others, decoded, strict=True):
            digests[row] = digest
    return digests


def _undecoded_digests(values: list[jsontext.Raw]) -> list[bytes | None]:
    """None for each value that is not sure to be the shortest spelling of a text, or is an empty one."""
    data, sizes = np.frombuffer(b"".join(values), np.uint8), np.array(list(map(len, values)))
    ends, escapes = sizes.cumsum(), np.flatnonzero(data == _ESCAPE)
    is_ready = (data[ends - 1] == _QUOTE) & (sizes > len('""'))
    escaped = data[escapes + 1]
    is_ready[np.searchsorted(ends, escapes[(escaped == _UNICODE) | (escaped == _SLASH)], "right")] = False
    pairs = zip(values, is_ready.tolist(), strict=True)
    return [hashlib.sha256(value).digest() if ready else None for value, ready in pairs]
