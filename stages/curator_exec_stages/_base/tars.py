"""Reading a tar to its very end. `tarfile` alone stops without a word at a cut or damaged header."""

from __future__ import annotations

import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

T = TypeVar("T")


def tar_files(file: IO[bytes], shown: str, wanted: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
    """The name and bytes of each `wanted` file in a seekable tar, compressed or not. Links are followed."""

    def read(tar: tarfile.TarFile, member: tarfile.TarInfo) -> tuple[str, bytes] | None:
        return (member.name, open_member(tar, member).read()) if wanted(member.name) else None

    return filter(None, map_members(file, shown, read))


def map_members(
    file: IO[bytes], shown: str, function: Callable[[tarfile.TarFile, tarfile.TarInfo], T]
) -> Iterator[T]:
    """`function` of each member that is no folder. Damage raises a ValueError that names the tar and the place."""
    place = "its start"
    try:
        with tarfile.open(fileobj=file, encoding="utf-8", errors="surrogateescape") as tar:
            for member in tar:
                place = f"member {member.name!r}"
                if not member.isdir():
                    yield function(tar, member)
            place = f"byte {tar.offset:,}"
            stream = tar.fileobj
            stream.seek(tar.offset)
            padding = 0
            while block := stream.read(1 << 16):
                if block.strip(b"\0"):
                    raise tarfile.ReadError("what follows is not a member")
                padding += len(block)
            if padding < tarfile.BLOCKSIZE:
                raise tarfile.ReadError("the end mark is missing")
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        reason = "it is not a tar file" if place == "its start" else error
        raise ValueError(f"{shown} is cut short or damaged at {place}: {reason}") from error


def open_member(tar: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    """The member's contents, or those of the member that it links to."""
    try:
        content = tar.extractfile(member)
    except (KeyError, RecursionError):
        raise tarfile.ReadError(f"it links to {member.linkname!r}, which is no file in the tar") from None
    if content is None:
        raise tarfile.ReadError("it is not a regular file")
    return content
