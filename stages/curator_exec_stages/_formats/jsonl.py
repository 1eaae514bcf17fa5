"""JSON Lines."""

from __future__ import annotations

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import IO

import msgspec

from curator_exec import SpecError
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._documents.batch import from_store, json_lines
from curator_exec_stages._documents.origin import Origin, count_lines
from curator_exec_stages._documents.stores import JsonRows
from curator_exec_stages._formats import compression as packing
from curator_exec_stages._formats.listing import InputFile, Paths
from curator_exec_stages._formats.output import Mode
from curator_exec_stages._formats.reading import BATCH_BYTES, MAX_LINE_BYTES, DocumentReader, Span, positive
from curator_exec_stages._formats.storage import Options, PathLike
from curator_exec_stages._formats.writing import DocumentWriter

MAX_NESTING = 128

_skim = msgspec.json.Decoder(msgspec.defstruct("AnyObject", [], gc=False)).decode
_ESCAPE = re.compile(rb"\\.")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class JsonlReader(DocumentReader):
    """Reads JSON Lines, plain or compressed, into `DocumentBatch` tasks.

    Args:
        path: A file, a folder, a glob or a URL, or a list of them.
        batch_bytes: About how much data makes one batch.
        files_per_task: How many small files may share a batch. By default they do only when there are many.
        max_line_bytes: A longer line is an error.
        storage_options: Passed to fsspec for a URL.
    """

    # Large corpora use .json.gz for JSON Lines, whereas a plain .json beside the data is usually about it.
    _extensions = packing.with_compressed(".jsonl", ".ndjson") + packing.with_compressed(".json")[1:]
    _fallback_extensions = (".json",)

    def __init__(
        self,
        path: Paths,
        *,
        batch_bytes: int = BATCH_BYTES,
        files_per_task: int | None = None,
        max_line_bytes: int = MAX_LINE_BYTES,
        storage_options: Options = None,
    ) -> None:
        super().__init__(
            path, batch_bytes=batch_bytes, files_per_task=files_per_task, storage_options=storage_options
        )
        self._max_line_bytes = positive(type(self).__name__, "max_line_bytes", max_line_bytes)

    def _spans(self, file: InputFile) -> Sequence[Span]:
        if packing.is_compressed(file.path) or file.size <= self.batch_bytes:
            return [Span(file)]
        return [Span(file, at, at + self.batch_bytes) for at in range(0, file.size, self.batch_bytes)]

    def _is_long(self, file: InputFile) -> bool:
        return packing.is_compressed(file.path) and super()._is_long(file)

    def _read(self, span: Span, file: IO[bytes]) -> Iterator[DocumentBatch]:
        path = span.file.path
        if span.end is not None:
            # A span has the lines that begin in it. An earlier span has the line that crosses its start.
            if span.start:
                file.seek(span.start - 1)
                _read_line(file, span.end - span.start + 1)
            if (offset := file.tell()) < span.end:
                yield self._parse(self._block(file, span.end - offset), Origin(path, offset=offset), 1, file)
            return
        with packing.decompressed(file, path) as stream:
            number = 1
            while lines := self._block(stream, self.batch_bytes):
                yield self._parse(lines, Origin(path), number, file)
                number += len(lines)

    def _block(self, stream: IO[bytes], size: int) -> list[bytes]:
        """The lines that begin in the next `size` bytes. An overlong one is cut just past the limit."""
        lines = io.BytesIO(stream.read(size)).readlines()
        if lines and not lines[-1].endswith(b"\n"):
            lines[-1] += _read_line(stream, self._max_line_bytes + len(b"\r\n") + 1)
        return lines

    def _parse(self, lines: list[bytes], origin: Origin, first: int, file: IO[bytes]) -> DocumentBatch:
        rows, numbers = [], []
        for number, whole in enumerate(lines, first):
            # Any line may have a byte-order mark, since files get concatenated.
            line = whole.removeprefix(codecs.BOM_UTF8).strip()
            if len(whole) > self._max_line_bytes and len(whole.rstrip(b"\r\n")) > self._max_line_bytes:
                problem = f"the line is longer than max_line_bytes={self._max_line_bytes}"
            elif not line:
                continue
            elif not (problem := _problem(line)):
                rows.append(line)
                numbers.append(number)
                continue
            if origin.offset:
                file.seek(0)
                number += count_lines(file, origin.offset)
            raise ValueError(f"{origin.path}, line {number}: {problem}")
        return from_store(JsonRows(rows), origin, numbers)


def _read_line(stream: IO[bytes], limit: int) -> bytes:
    """`readline(limit)`, which fsspec's files lack."""
    if isinstance(stream, io.BufferedIOBase):
        return stream.readline(limit)
    start, line = stream.tell(), bytearray()
    while len(line) < limit and (block := stream.read(min(limit - len(line), 1 << 16))):
        head, end, _ = block.partition(b"\n")
        line += head + end
        if end:
            break
    stream.seek(start + len(line))
    return bytes(line)


def _too_deep(line: bytes) -> bool:
    # `replace` finds a byte several times faster than `count` does.
    if len(line) - len(line.replace(b"{", b"").replace(b"[", b"")) <= MAX_NESTING:
        return False
    outside_strings = b"".join(_ESCAPE.sub(b"", line).split(b'"')[::2])
    steps = (1 if byte in b"[{" else -1 for byte in outside_strings.translate(None, _NOT_BRACKETS))
    return any(depth > MAX_NESTING for depth in itertools.accumulate(steps))


def _problem(line: bytes) -> str:
    """Why `line` is not a row, or nothing if it is one."""
    try:
        if not line.isascii():
            line.decode()
    except UnicodeDecodeError as error:
        return (
            f"byte {error.start + 1} (0x{line[error.start]:02x}) is not UTF-8: save the file as UTF-8, "
            "or if it is compressed, give it the extension that says so"
        )
    if _too_deep(line):
        return f"values nest more than {MAX_NESTING} deep"
    try:
        _skim(line)
        return ""
    except msgspec.DecodeError:
        pass
    try:
        value = json.loads(line.decode())
    except json.JSONDecodeError as error:
        shown = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        return (
            f"malformed JSON at character {error.pos + 1} ({error.msg}), near {shown!r}. "
            "Each line must be one whole JSON object, and end in LF or CRLF"
        )
    except ValueError as error:
        return str(error)
    if isinstance(value, dict):
        return ""
    return f"each line must be one JSON object, not an array or a bare value: {line.decode()[:40]!r}"


class JsonlWriter(DocumentWriter):
    """Writes each batch as a JSON Lines file in a folder, and returns the file's path.

    Args:
        path: The folder, or a URL.
        mode: For output that is already there: "overwrite", "append" or "error".
        compression: None, "gzip" or "zstd".
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = JsonlReader._extensions

    def __init__(
        self,
        path: PathLike,
        *,
        mode: Mode = "overwrite",
        compression: str | None = None,
        storage_options: Options = None,
    ) -> None:
        super().__init__(path, mode=mode, storage_options=storage_options)
        if compression not in tuple(packing.WRITTEN):
            raise SpecError(f'{type(self).__name__}: compression={compression!r}: use "gzip", "zstd" or None')
        self.compression = compression
        self._extension = f".jsonl{packing.WRITTEN[compression]}"

    def _write(self, batch: DocumentBatch, file: IO[bytes]) -> None:
        file.write(packing.compress(b"\n".join([*json_lines(batch), b""]), self.compression))
