"""Where a row came from."""

from __future__ import annotations

import bisect
import contextlib
import functools
import os
from typing import IO

import attrs

# A row's place is one integer: the index of its origin, above its number within that origin.
NUMBER_BITS = 40


@attrs.frozen
class Origin:
    """A file whose rows are numbered in `unit`s, counting from the byte `offset`."""

    path: str
    unit: str = "line"
    offset: int = 0

    def describe(self, number: int) -> str:
        """Words for one row. Lines before `offset` are counted only now, so that reading never has to."""
        if self.offset == 0:
            return f"{self.path}, {self.unit} {number}"
        if os.path.isfile(self.path):
            with contextlib.suppress(OSError):
                return f"{self.path}, {self.unit} {_local_lines_before(self) + number}"
        return f"{self.path}, {self.unit} {number} counting from byte {self.offset}"


@attrs.frozen
class InMemory(Origin):
    """Rows that came from no file. `path` says what they came from."""


@attrs.frozen
class WholeFile(Origin):
    """A file that was read as one batch, so it is known to have just `rows` rows."""

    rows: int = 0


def count_lines(file: IO[bytes], size: int) -> int:
    """The line ends in the next `size` bytes."""
    lines = 0
    while size > 0 and (block := file.read(min(size, 1 << 22))):
        lines += block.count(b"\n")
        size -= len(block)
    return lines


def _local_lines_before(origin: Origin) -> int:
    """Counting goes on from the nearest offset that is known, so a process goes through each file about once."""
    known = _line_counts(origin.path, os.stat(origin.path).st_mtime_ns)
    start, lines = known[bisect.bisect_left(known, (origin.offset + 1, 0)) - 1]
    if start < origin.offset:
        with open(origin.path, "rb") as file:
            file.seek(start)
            lines += count_lines(file, origin.offset - start)
        bisect.insort(known, (origin.offset, lines))
    return lines


@functools.lru_cache(maxsize=1024)
def _line_counts(path: str, modified: int) -> list[tuple[int, int]]:
    """Offsets in this version of a file, each with the number of lines before it."""
    return [(0, 0)]
