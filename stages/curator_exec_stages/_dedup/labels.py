"""How the record names a row: by its id, and by its file and line.

A worker that reads the middle of a file does not know its line numbers. So workers store byte offsets, and
the driver counts the lines, going through each file about once.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._documents.origin import NUMBER_BITS, Origin

_encode = json.JSONEncoder(default=str).encode


def labels_of(batch: DocumentBatch, id_field: str) -> Iterator[bytes]:
    """Each row's label, as it is stored."""
    for row_id, place in zip(batch.column(id_field), batch._places, strict=True):
        index, number = divmod(place, 1 << NUMBER_BITS)
        origin = batch._origins[index]
        yield _encode([row_id, origin.path, origin.unit, origin.offset, number]).encode()


def read_label(label: bytes) -> tuple[Any, str]:
    """The id and the place in a stored label."""
    row_id, path, unit, offset, number = json.loads(label)
    return row_id, Origin(path, unit, offset).describe(number)
