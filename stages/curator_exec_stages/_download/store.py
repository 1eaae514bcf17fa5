"""A file's place in the download folder: its partial bytes, its receipt and its final name."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import attrs

from curator_exec import storage
from curator_exec_stages._download.contents import checksum_like
from curator_exec_stages._download.request import DownloadError, DownloadRequest, file_name
from curator_exec_stages._download.transport import Body

STATE_FOLDER = ".download"
_FORMAT_VERSION = 1


@attrs.frozen(kw_only=True)
class Receipt:
    """What is known about a file. `size` is the promised length until it is `whole`."""

    format_version: int = _FORMAT_VERSION
    whole: bool = False
    size: int | None = None
    version: str | None = None
    checksum: str | None = None


class Slot:
    """The files that belong to one request."""

    def __init__(self, folder: str, request: DownloadRequest) -> None:
        name = file_name(request.url)
        self.request = request
        self.final = Path(folder, name)
        self.partial = Path(folder, STATE_FOLDER, f"{name}.part")
        self._receipt = storage.locate(folder) / STATE_FOLDER / f"{name}.receipt"
        self._lease = self._receipt.parent / f"{name}.lease"

    def receipt(self) -> Receipt:
        try:
            fields = json.loads(self._receipt.read())
            if fields["format_version"] != _FORMAT_VERSION:
                raise DownloadError(
                    f"{self._receipt} has format version {fields['format_version']}, and this release reads "
                    f"{_FORMAT_VERSION}: upgrade curator-exec, or use another download_dir"
                )
            return Receipt(**fields)
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            return Receipt()  # An absent or torn receipt vouches for nothing.

    def record(self, receipt: Receipt) -> None:
        self._receipt.write(json.dumps(attrs.asdict(receipt)).encode())

    def stamp(self) -> storage.Entry | None:
        """Changes when the final file is replaced."""
        return storage.locate(self.final).info()

    def is_whole(self) -> bool:
        """Whether the final file is known to be all that the request describes."""
        if not self.final.is_file():
            return False
        size, receipt, wanted = self.final.stat().st_size, self.receipt(), self.request.checksum
        if self.request.size not in (None, size):
            return False
        if receipt.whole and receipt.size == size and wanted in (None, receipt.checksum):
            return True
        return wanted is not None and checksum_like(wanted, self.final) == wanted

    def is_same_as(self, served: Body) -> bool:
        """Whether the server shows that it still has the version that the whole final file was made from."""
        status, version = self.final.stat(), self.receipt().version
        if served.total not in (None, status.st_size):
            return False
        if version:
            return version == served.any_version
        # Release 0.2.0 noted no version for a whole file.
        return served.total is not None and served.modified is not None and served.modified <= status.st_mtime

    @contextlib.contextmanager
    def locked(self) -> Iterator[Partial]:
        """The partial file, open for appending, once no other worker has it."""
        with (
            storage.lease(self._lease, what=str(self.final), wait=True) as lease,
            self.partial.open("ab") as file,
        ):
            try:
                yield Partial(file, lease)
            finally:
                file.flush()
                if self.partial.exists() and not self.partial.stat().st_size:
                    self.partial.unlink()

    def publish(self, partial: Partial, version: str | None) -> None:
        """Give the partial file its final name."""
        partial.sync()
        self.record(Receipt())  # Whatever cuts this short, no receipt may vouch for the wrong file.
        storage.locate(self.partial).move_to(storage.locate(self.final))
        self.record(Receipt(whole=True, size=partial.size(), version=version, checksum=self.request.checksum))


@attrs.frozen
class Partial:
    """The bytes that have arrived. A worker that has lost its lease on them can no longer change them."""

    _file: BinaryIO
    _lease: storage.Lease

    def size(self) -> int:
        return self._file.tell()

    def append(self, chunk: bytes) -> None:
        self._lease.check()
        self._file.write(chunk)
        self._file.flush()

    def empty(self) -> None:
        self._lease.check()
        self._file.seek(0)
        self._file.truncate()

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._lease.confirm()
