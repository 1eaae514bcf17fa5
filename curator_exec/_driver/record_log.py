"""A checkpoint's records, in files that are written once.

Each write gets the next number, and a file is named after the first and last numbers that it covers. It holds
one JSON record on each line, compressed with Zstandard, which also checks it. A file that another one covers is
garbage, so files are replaced safely by writing the new one first.
"""

from __future__ import annotations

import io
import itertools
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from backports import zstd

from curator_exec._driver.records import FORMAT, Finished, Record, Written
from curator_exec._model.errors import BackendError, SpecError
from curator_exec.storage import Lease, Location

_NAME = re.compile(r"(\d+)-(\d+)(\.unsynced)?\.jsonl\.zst")
_MERGED_AT_ONCE = 16
_MOST_MERGED_BYTES = 64 << 20
_COMPRESSION: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}
_decode = msgspec.json.Decoder(Record).decode


class _File(NamedTuple):
    first: int
    last: int
    is_synced: bool
    size: int = 0

    @property
    def name(self) -> str:
        return f"{self.first:010}-{self.last:010}{'' if self.is_synced else '.unsynced'}.jsonl.zst"

    @property
    def level(self) -> int:
        """How often its records have been merged."""
        return next(n for n in itertools.count() if _MERGED_AT_ONCE ** (n + 1) > self.last - self.first + 1)


class RecordLog:
    """The files in `folder`, for the run that holds `lease`.

    Attributes:
        has_gap: Whether `read` has passed over a file that a power cut left incomplete. Call `replace` then.
    """

    def __init__(self, folder: Location, lease: Lease) -> None:
        self._folder, self._lease = folder, lease
        self._files: list[_File] = []
        self._garbage: list[_File] = []
        self.has_gap = False
        folder.check_trusted()
        found = [
            _File(int(name[1]), int(name[2]), not name[3], entry.size)
            for entry in folder.walk()
            if (name := _NAME.fullmatch(entry.path.rpartition("/")[2]))
        ]
        for file in sorted(found, key=lambda file: (file.first, -file.last)):
            (self._files if file.last > self._last else self._garbage).append(file)

    @property
    def _last(self) -> int:
        return self._files[-1].last if self._files else 0

    def read(self) -> Iterator[Record]:
        """All records, in order."""
        for file, data in zip(self._files, self._contents(self._files), strict=True):
            try:
                records = self._records(data)
                yield from records if file.is_synced else list(records)
            except (zstd.ZstdError, EOFError, msgspec.DecodeError) as error:
                if file.is_synced:
                    raise self._damaged(f"{file.name}: {error}") from None
                self.has_gap = True

    def append(self, records: Sequence[Record]) -> None:
        """Write one file.

        To lose the news of finished sources costs only their work, so that alone need not survive a power cut.
        """
        is_synced = not all(isinstance(record, Finished) for record in records)
        needs = next((file.last for file in reversed(self._files) if file.is_synced), 0)
        self._lease.check()
        self._files.append(
            self._write(_File(self._last + 1, self._last + 1, is_synced), _packed(records, needs))
        )
        while (
            len(tail := self._files[-_MERGED_AT_ONCE:]) == _MERGED_AT_ONCE
            and len({file.level for file in tail}) == 1
            and sum(file.size for file in tail) <= _MOST_MERGED_BYTES
        ):
            self._cover(tail, _File(tail[0].first, tail[-1].last, True), self._contents(tail))

    def replace(self, records: Iterable[Record]) -> None:
        """Put one file with these records in the place of all."""
        self._cover(self._files[:], _File(1, self._last + 1, True), _packed(records, 0))
        self.has_gap = False

    def _cover(self, old: Sequence[_File], new: _File, pieces: Iterable[bytes]) -> None:
        self._lease.confirm()
        self._files[len(self._files) - len(old) :] = [self._write(new, pieces)]
        garbage, self._garbage = [*self._garbage, *old], []
        self._folder.map(lambda file: (self._folder / file.name).remove(), garbage)

    def _write(self, file: _File, pieces: Iterable[bytes]) -> _File:
        with (self._folder / file.name).publish(sync=file.is_synced, exclusive=True) as opened:
            size = sum(map(opened.write, pieces))
        return file._replace(size=size)

    def _contents(self, files: Sequence[_File]) -> Sequence[bytes]:
        return self._folder.map(lambda file: (self._folder / file.name).read_trusted(), files)

    def _records(self, data: bytes) -> Iterator[Record]:
        if not data:
            raise EOFError("it is empty")
        with zstd.open(io.BytesIO(data)) as lines:
            for line in lines:
                if isinstance(record := _decode(line), Written):
                    self._check(record)
                yield record

    def _check(self, written: Written) -> None:
        if written.format > FORMAT:
            raise SpecError(
                f"the checkpoint {self._folder.parent} has format {written.format}, and this release reads up to "
                f"{FORMAT}: upgrade curator-exec"
            )
        if written.needs and not any(file.first <= written.needs <= file.last for file in self._files):
            raise self._damaged(f"the file with the number {written.needs} is missing")

    def _damaged(self, fault: str) -> BackendError:
        return BackendError(f"the checkpoint {self._folder.parent} is damaged ({fault}): use an empty folder")


def _packed(records: Iterable[Record], needs: int) -> Iterator[bytes]:
    compressor = zstd.ZstdCompressor(options=_COMPRESSION)
    for record in itertools.chain([Written(FORMAT, time.time(), needs)], records):
        yield compressor.compress(msgspec.json.encode(record) + b"\n")
    yield compressor.flush()
