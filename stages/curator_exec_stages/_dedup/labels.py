"""How the record names a row: by its id, and by its file and line.

A worker that reads the middle of a file does not know its line numbers. So workers store byte offsets, and
the driver counts the lines, going through each file about once.
"""

from __future__ import annotations

import bisect
import contextlib
import json
from collections.abc import Iterator
from typing import Any

from curator_exec import storage
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._documents.origin import NUMBER_BITS, Origin, count_lines

_encode = json.JSONEncoder(default=str).encode


def labels_of(batch: DocumentBatch, id_field: str) -> Iterator[bytes]:
    """Each row's label, as it is stored."""
    for row_id, place in zip(batch.column(id_field), batch._places, strict=True):
        index, number = divmod(place, 1 << NUMBER_BITS)
        origin = batch._origins[index]
        yield _encode([row_id, origin.path, origin.unit, origin.offset, number]).encode()


class LabelReader:
    """Turns stored labels into ids and places."""

    def __init__(self) -> None:
        self._counted: dict[str, list[tuple[int, int]]] = {}  # By file: (offset, lines before it), sorted.

    def read(self, label: bytes) -> tuple[Any, str]:
        row_id, path, unit, offset, number = json.loads(label)
        if offset and storage.locate(path).local:
            with contextlib.suppress(OSError):  # The file may be on the workers' machines only.
                offset, number = 0, number + self._lines_before(path, offset)
        return row_id, Origin(path, unit, offset).describe(number)

    def _lines_before(self, path: str, offset: int) -> int:
        known = self._counted.setdefault(path, [(0, 0)])
        at = bisect.bisect_left(known, (offset + 1, 0))
        start, lines = known[at - 1]
        if start < offset:
            with open(path, "rb") as file:
                file.seek(start)
                lines += count_lines(file, offset - start)
            known.insert(at, (offset, lines))
        return lines
