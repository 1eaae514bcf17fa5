"""Intermediate files: numbered blocks, each checked when it is read.

A file is named after its content, so repeating a call rewrites the same file, a stored name can never come
to mean other data, and several dedup stages can share one folder.

Layout: the blocks, then an (end, CRC-32) entry for each, then the number of blocks and the format's tag.
"""

from __future__ import annotations

import hashlib
import os
import struct
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from curator_exec import CuratorError

_TAG = b"cxdedup1"  # Raise the version when the layout or any hash function changes.
_ENTRY = struct.Struct("<QI")
_FOOTER = struct.Struct("<Q8s")


def write(folder: Path, kind: str, blocks: Iterable[bytes]) -> str:
    """Store `blocks` whole or not at all, and return the file's name."""
    partial = folder / f"{uuid.uuid4().hex}.partial"
    digest, entries, end = hashlib.sha256(), [_ENTRY.pack(0, 0)], 0
    try:
        with partial.open("wb", buffering=1 << 20) as file:
            for block in blocks:
                file.write(block)
                digest.update(block)
                end += len(block)
                entries.append(_ENTRY.pack(end, zlib.crc32(block)))
            tail = b"".join(entries) + _FOOTER.pack(len(entries) - 1, _TAG)
            file.write(tail)
        digest.update(tail)
        name = f"{digest.hexdigest()[:32]}-{end + len(tail)}.{kind}"
        partial.replace(folder / name)
    finally:
        partial.unlink(missing_ok=True)
    return name


class Blocks:
    """A stored file, open for reading."""

    def __init__(self, folder: Path, name: str) -> None:
        self._path = folder / name
        try:
            self._file = open(self._path, "rb", buffering=0)  # noqa: SIM115
        except FileNotFoundError:
            raise self._error("is missing") from None
        try:
            self._count, self._entries_at = self._read_footer(int(self._path.stem.rpartition("-")[2]))
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def __len__(self) -> int:
        return self._count

    def read(self, start: int, stop: int) -> bytes:
        """The blocks from `start` up to `stop`, joined."""
        table = self._bytes(self._entries_at + start * _ENTRY.size, (stop - start + 1) * _ENTRY.size)
        (base, _), *entries = _ENTRY.iter_unpack(table)
        if stop > self._count or not base <= entries[-1][0] <= self._entries_at:
            raise self._error("is damaged: its table of blocks is wrong")
        data = self._bytes(base, entries[-1][0] - base)
        view, begin = memoryview(data), base
        for number, (end, checksum) in enumerate(entries, start):
            if end < begin or zlib.crc32(view[begin - base : end - base]) != checksum:
                raise self._error(f"is damaged: block {number} fails its checksum")
            begin = end
        return data

    def _read_footer(self, written: int) -> tuple[int, int]:
        size = os.fstat(self._file.fileno()).st_size
        if size != written:
            raise self._error(f"is damaged: it has {size} bytes, but {written} were written")
        count, tag = _FOOTER.unpack(self._bytes(size - _FOOTER.size, _FOOTER.size))
        if tag != _TAG:
            raise self._error(f"is damaged or from another release: its format is {tag!r}, not {_TAG!r}")
        entries_at = size - _FOOTER.size - (count + 1) * _ENTRY.size
        if entries_at < 0 or _ENTRY.unpack(self._bytes(entries_at, _ENTRY.size)) != (0, 0):
            raise self._error("is damaged: its count of blocks is wrong")
        return count, entries_at

    def _bytes(self, offset: int, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := os.pread(self._file.fileno(), size - len(data), offset + len(data))):
                raise self._error("is damaged: it ends early")
            data += more
        return data

    def _error(self, fault: str) -> CuratorError:
        return CuratorError(
            f"dedup's intermediate file {self._path} {fault}. "
            "Check that storage, then run again from the start, with a new checkpoint_dir if you use one"
        )


def read(folder: Path, name: str, block: int = 0) -> bytes:
    """One block of a stored file."""
    with Blocks(folder, name) as file:
        return file.read(block, block + 1)
