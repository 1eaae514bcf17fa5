"""The samples of a WebDataset tar, one at a time.

A tar is read twice. The first pass checks all of it and notes where each file lies, so a damaged tar gives no row,
and a sample's files may be anywhere, as when `tar` packs a folder. Where a second pass would be slow, because the
tar is compressed or remote, the first one copies the files to a temporary file.
"""

from __future__ import annotations

import posixpath
import tarfile
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from curator_exec import count_dropped, storage
from curator_exec_stages._base.input_file import InputFile, open_input
from curator_exec_stages._base.storage import Options
from curator_exec_stages._base.tars import map_members, open_member
from curator_exec_stages._formats.sample_files import SampleFile

TAR_EXTENSIONS = (".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".tgz")
_IN_MEMORY_BYTES, _BLOCK_BYTES = 16 << 20, 1 << 20


class Member(NamedTuple):
    """Where the contents of one file of a sample lie."""

    field: str
    comment: str
    source: IO[bytes]
    start: int
    size: int

    def read(self) -> SampleFile:
        """The file. Call it before asking for a sample after the tar's last."""
        self.source.seek(self.start)
        return SampleFile(self.field, self.source.read(self.size), self.comment)


def tar_samples(
    tar: InputFile, options: Options, most: int | None = None
) -> Iterator[tuple[str, list[Member]]]:
    """The key and the members of each sample, or of the first `most`, in the order of their first members."""
    is_local = bool(storage.locate(tar.path, options).local)
    with open_input(tar, options) as file, tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as copy:

        def locate(archive: tarfile.TarFile, member: tarfile.TarInfo) -> tuple[str, Member] | None:
            folder, slash, last = posixpath.normpath(member.name).lstrip("/").rpartition("/")
            stem, dot, field = last.partition(".")
            if not (stem and dot):
                count_dropped(
                    "hidden file, or file without an extension", [{"name": member.name}], source=tar.shown
                )
                return None
            key, comment = folder + slash + stem, member.pax_headers.get("comment", "")
            if is_local and archive.fileobj is file and member.isreg() and not member.issparse():
                return key, Member(field, comment, file, member.offset_data, member.size)
            start, content = copy.tell(), open_member(archive, member)
            while block := content.read(_BLOCK_BYTES):
                copy.write(block)
            return key, Member(field, comment, copy, start, copy.tell() - start)

        samples: dict[str, list[Member]] = {}
        for key, member in filter(None, map_members(file, tar.shown, locate)):
            if len(samples) == most and key not in samples:
                break
            members = samples.setdefault(key, [])
            if any(other.field == member.field for other in members):
                name = f"{key}.{member.field}"
                raise ValueError(f"{tar.shown} holds {name!r} twice: give each sample a key of its own")
            members.append(member)
        yield from samples.items()
