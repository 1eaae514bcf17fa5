"""One listed file, and opening it only if it is still the file that was listed."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import IO

import attrs

from curator_exec import storage
from curator_exec_stages._base.compression import GZIP_MAGIC
from curator_exec_stages._base.storage import Options

_LFS_POINTER, _LFS_POINTER_BYTES = b"version https://git-lfs.", 1024


@attrs.frozen
class InputFile:
    """One file to read. A checkpoint knows it by all of these fields.

    Attributes:
        relative: Its path below the folder that all the reader's paths share.
        name: `relative` without the extension, unless that is needed to tell it from another file.
        version: An object's ETag or hash. For a local file, its modification time, and then a "+" and a
            stamp if its content has changed since a checkpoint first saw it.
    """

    path: str
    relative: str
    name: str
    size: int
    version: str

    @property
    def shown(self) -> str:
        """Its path, for messages."""
        return storage.shown(self.path)

    @property
    def entry(self) -> storage.Entry:
        """The file as it was listed, without the stamp."""
        modified, _, stamp = self.version.partition("+")
        is_stamped = modified.lstrip("-").isdecimal() and len(stamp) == 8
        return storage.Entry(self.path, self.size, modified if is_stamped else self.version)


@attrs.frozen
class DatasetFile(InputFile):
    """A file whose rows are described outside it, by `key=value` folders or by a table's log.

    Attributes:
        fields: The values of the fields that its rows may lack, as an Arrow stream of one row.
        deleted: A bit for each of its first rows, which is set if the log says that the row was deleted.
    """

    fields: bytes = attrs.field(repr=False)
    deleted: bytes = attrs.field(default=b"", repr=False)


@contextlib.contextmanager
def open_input(file: InputFile, options: Options, *, read_ahead: int | None = None) -> Iterator[IO[bytes]]:
    """`file`, open for reading. Raises OSError if it has changed since it was listed.

    Args:
        read_ahead: Where only a part will be read: how many bytes a request to an object store fetches at least.
    """
    with storage.locate(file.path, options).open(expect=file.entry, read_ahead=read_ahead) as opened:
        # A dataset that was cloned without its data. Such a file would pass for a CSV, or for an image.
        if file.size < _LFS_POINTER_BYTES:
            if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise OSError(
                    f"{file.shown} is a Git LFS pointer, not the data: fetch that with `git lfs pull`"
                )
            opened.seek(0)
        if file.entry.is_encoded and file.path.lower().endswith(".gz"):
            # The store has unpacked it on the way, but readers go by its name.
            content = opened.read()
            import gzip  # Few runs need it.

            packed = content if content.startswith(GZIP_MAGIC) else gzip.compress(content, 0, mtime=0)
            yield io.BufferedReader(io.BytesIO(packed))
        else:
            yield opened
