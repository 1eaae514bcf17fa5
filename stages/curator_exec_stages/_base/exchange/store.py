"""Work files, on a disk or in an object store: numbered blocks, each checked when it is read.

A file's name holds its format, a digest of its content and its size. So a stored name never comes to mean other
data, a repeated write leaves no second file, and a reader needs no request to find the table of blocks.

Layout: the blocks, then an (end, checksum) entry for the start and for each block, then the number of blocks
and a tag. The checksum is the end of the block's XXH128. In format 1, whose names have no prefix, it is a CRC-32.
"""

from __future__ import annotations

import pickle
import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import attrs
import xxhash

from curator_exec import CuratorError, persistence, storage
from curator_exec_stages._base.exchange.excerpts import by_reference
from curator_exec_stages._documents.batch import DocumentBatch

T = TypeVar("T")
U = TypeVar("U")

_TAG = b"cxdedup1"
_FORMAT = "v2-"
_ENTRY = struct.Struct("<QI")
_FOOTER = struct.Struct("<Q8s")


class Extent(NamedTuple):
    """Consecutive blocks of a file. `table` has their entries, or is None for the whole file."""

    name: str
    size: int
    table: bytes | None = None


def size_of(name: str) -> int:
    """The bytes in a stored file; 0 for "", which stands for no file."""
    return int(name.partition(".")[0].rpartition("-")[2] or 0)


def unpickled(name: str, block: memoryview) -> Any:
    """The object in a block of the file `name`. Only format 1 may name moved modules, and finding those costs two copies."""
    return pickle.loads(block) if name.startswith(_FORMAT) else persistence.loads(block)


def _checksum(digest: bytes) -> int:
    return int.from_bytes(digest[-4:])


@attrs.frozen
class Store:
    """A folder of work files.

    Attributes:
        refers_to_input: Whether rows that are still exactly as in an input file may be left there.
    """

    folder: storage.Location
    refers_to_input: bool = attrs.field(default=False, kw_only=True)

    def write(self, kind: str, blocks: Iterable[bytes | memoryview], *, sync: bool = False) -> str:
        """Store `blocks` whole or not at all, and return the file's name. `sync` makes it outlast a power cut."""
        pieces, digest = list(blocks), xxhash.xxh3_128()
        entries, end = [_ENTRY.pack(0, 0)], 0
        for block in pieces:
            end += len(block)
            digest.update(own := xxhash.xxh3_128_digest(block))
            entries.append(_ENTRY.pack(end, _checksum(own)))
        pieces.append(b"".join(entries) + _FOOTER.pack(len(pieces), _TAG))
        name = f"{_FORMAT}{digest.hexdigest()}-{end + len(pieces[-1])}.{kind}"
        with self._file(name).publish(sync=sync) as file:
            file.writelines(pieces)
        return name

    def save(self, kind: str, value: object) -> str:
        """Store one object."""
        return self.write(kind, [persistence.dumps(value)])

    def save_rows(self, batch: DocumentBatch) -> str:
        """Store a batch, for `load`."""
        return self.save("rows", by_reference(batch) if self.refers_to_input else batch)

    def load(self, name: str) -> Any:
        """The object that `save` stored."""
        return unpickled(name, self.read(name)[0])

    def read(self, name: str) -> list[memoryview]:
        """All blocks of a file, in one request."""
        data = memoryview(self._exactly(name, 0, size_of(name)))
        count, table_at = self._footer(name, data[-_FOOTER.size :])
        table = data[table_at : -_FOOTER.size]
        if (
            _ENTRY.unpack_from(table) != (0, 0)
            or _ENTRY.unpack_from(table, count * _ENTRY.size)[0] != table_at
        ):
            raise self._error(name, "is damaged: its count of blocks is wrong")
        return self._checked(name, data[:table_at], table)

    def count_blocks(self, name: str) -> int:
        """How many blocks a file has."""
        return self._footer(name, self._exactly(name, size_of(name) - _FOOTER.size, size_of(name)))[0]

    def locate(self, name: str, blocks: range, total: int) -> Extent:
        """Where `blocks` lie in a file of `total` blocks. That takes a request, unless they are all of it."""
        if len(blocks) == total:
            return Extent(name, size_of(name))
        table_at = size_of(name) - _FOOTER.size - (total + 1) * _ENTRY.size
        table = self._exactly(name, *(table_at + n * _ENTRY.size for n in (blocks.start, blocks.stop + 1)))
        start, stop = _ENTRY.unpack_from(table)[0], _ENTRY.unpack(table[-_ENTRY.size :])[0]
        if not start <= stop <= table_at:
            raise self._error(name, "is damaged: its table of blocks is wrong")
        return Extent(name, stop - start, table)

    def fetch(self, extent: Extent) -> list[memoryview]:
        """The blocks that `locate` found, in one request at most."""
        if extent.table is None:
            return self.read(extent.name)
        start = _ENTRY.unpack_from(extent.table)[0]
        data = self._exactly(extent.name, start, start + extent.size) if extent.size else b""
        return self._checked(extent.name, memoryview(data), extent.table)

    def read_block(self, name: str, index: int, total: int) -> memoryview:
        """One block of a file that has `total`."""
        return self.fetch(self.locate(name, range(index, index + 1), total))[0]

    def map(self, read: Callable[[T], U], items: Sequence[T]) -> list[U]:
        """`read` of each item. Requests to an object store overlap, to hide their latency."""
        return list(self.folder.map(read, items))

    def _file(self, name: str) -> storage.Location:
        return self.folder / name

    def _exactly(self, name: str, start: int, stop: int) -> bytes:
        try:
            data = self._file(name).read_trusted(start, stop)
        except FileNotFoundError:
            raise self._error(name, "is missing") from None
        if len(data) != stop - start:
            raise self._error(name, f"is damaged: it has fewer than the {size_of(name)} bytes written")
        return data

    def _footer(self, name: str, footer: bytes | memoryview) -> tuple[int, int]:
        """The number of blocks, and where their table starts."""
        count, tag = _FOOTER.unpack(footer)
        if tag != _TAG:
            raise self._error(
                name, f"is damaged or from another release: its format is {tag!r}, not {_TAG!r}"
            )
        if (table_at := size_of(name) - _FOOTER.size - (count + 1) * _ENTRY.size) < 0:
            raise self._error(name, "is damaged: its count of blocks is wrong")
        return count, table_at

    def _checked(self, name: str, data: memoryview, table: bytes | memoryview) -> list[memoryview]:
        (base, _), *entries = _ENTRY.iter_unpack(table)
        blocks, start = [], base
        for end, checksum in entries:
            blocks.append(block := data[start - base : end - base])
            found = (
                _checksum(xxhash.xxh3_128_digest(block)) if name.startswith(_FORMAT) else zlib.crc32(block)
            )
            if len(block) != end - start or found != checksum:
                raise self._error(name, "is damaged: a block fails its checksum")
            start = end
        return blocks

    def _error(self, name: str, fault: str) -> CuratorError:
        return CuratorError(
            f"the work file {self._file(name)} {fault}. "
            "Check that storage, then run again from the start, with a new checkpoint_dir if you use one"
        )
