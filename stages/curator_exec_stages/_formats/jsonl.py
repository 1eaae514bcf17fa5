"""Reading JSON Lines, and JSON files that are an array or indented objects."""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import itertools
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from curator_exec import storage
from curator_exec.toolkit import checks
from curator_exec_stages._base import compression
from curator_exec_stages._base.input_file import InputFile
from curator_exec_stages._base.listing import Paths
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.pieces import Span
from curator_exec_stages._base.reading import (
    BATCH_BYTES,
    MAX_LINE_BYTES,
    DocumentReader,
    OnBadLines,
    Sized,
    batched,
)
from curator_exec_stages._base.storage import Options
from curator_exec_stages._documents import jsontext
from curator_exec_stages._documents.batch import from_store
from curator_exec_stages._documents.origin import Origin, count_lines
from curator_exec_stages._documents.stores import JsonRows, LooseJsonRows
from curator_exec_stages._formats.json_items import has_items, json_items
from curator_exec_stages._formats.json_rows import plain_rows, row_problem, tabled_rows
from curator_exec_stages._formats.signatures import refuse_binary

# Lines are checked in several passes, so a block is kept small enough for the processor's cache.
_BLOCK_BYTES = 128 << 10
_START_BYTES = 4 << 10
_WIDE = re.compile(rb"\xff\xfe|(?:\0\0)?\xfe\xff|\0{1,3}[{\[]|[{\[]\0")
_NOT_LINES = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*\{|\{[ \t]*[\r\n]\s*")')
_LINES = compression.with_compressed(".jsonl", ".ndjson")


class JsonlReader(DocumentReader):
    """Reads JSON Lines, plain or compressed, into `DocumentBatch` tasks. A `.json` file may be an array.

    It takes files that end in .jsonl or .ndjson, and .json files if they are compressed or there are no others. A
    byte-order mark, CRLF, blank lines and `NaN` are accepted. A row that is nested over 128 levels deep is a bad line.
    A large plain file is split at line ends.

    Args:
        path: A file, a folder, a glob or a URL, or a list of them. A `key=value` subfolder adds a field.
        batch_bytes: About how much data makes one batch.
        files_per_task: How many small files may share a batch. By default they do only when there are many.
        max_line_bytes: A longer line is a bad line.
        on_bad_lines: For a line that is not one JSON object: "error", or "skip" to count the drop `bad_line`.
        storage_options: Passed to fsspec for a URL.
    """

    # Large corpora use .json.gz for JSON Lines, whereas a plain .json beside the data is usually about it.
    _extensions = _LINES + compression.with_compressed(".json")[1:]
    _fallback_extensions = (".json",)

    def __init__(
        self,
        path: Paths,
        *,
        batch_bytes: int = BATCH_BYTES,
        files_per_task: int | None = None,
        max_line_bytes: int = MAX_LINE_BYTES,
        on_bad_lines: OnBadLines = "error",
        storage_options: Options = None,
    ) -> None:
        super().__init__(
            path,
            batch_bytes=batch_bytes,
            files_per_task=files_per_task,
            on_bad_lines=on_bad_lines,
            storage_options=storage_options,
        )
        refuse(type(self).__name__, locals(), max_line_bytes=checks.whole(1))
        self._max_line_bytes = int(max_line_bytes)

    def _row_test(self, files: Sequence[InputFile]) -> Callable[[InputFile], bool]:
        """A `.json` file describes the data if it is one object that lacks some of the rows' fields."""
        first_rows = functools.cache(lambda: self._first_rows(next((f for f in files if f.size), files[0])))

        def holds_rows(other: InputFile) -> bool:
            rows = self._first_rows(other) if other.path.lower().endswith(".json") else []
            return len(rows) > 1 or any(
                row.keys() >= like.keys() for row in rows for like in first_rows()[:1]
            )

        return holds_rows

    def _first_rows(self, file: InputFile) -> list[dict[str, Any]]:
        """Up to two rows, or none if the file does not start with rows."""
        with (
            contextlib.suppress(OSError, ValueError),
            self._open(file, _BLOCK_BYTES) as opened,
            compression.decompressed(opened, file.shown) as stream,
        ):
            items = itertools.islice(json_items(stream, file.shown, self._max_line_bytes), 2)
            return [row for row in map(jsontext.decode, items) if isinstance(row, dict)]
        return []

    def _spans(self, file: InputFile) -> Iterable[Span]:
        if compression.is_compressed(file.path) or file.size <= self.batch_bytes or self._has_items(file):
            return [Span(file)]
        return (Span(file, at, at + self.batch_bytes) for at in range(0, file.size, self.batch_bytes))

    def _has_items(self, file: InputFile) -> bool:
        if file.path.lower().endswith(_LINES):
            return False
        with self._open(file, _START_BYTES) as opened:
            return has_items(opened.read(_START_BYTES))

    def _read(self, span: Span) -> Iterator[Sized]:
        path = span.file.shown
        read_ahead = None if span.end is None else min(storage.REQUEST_BYTES, self.batch_bytes + _BLOCK_BYTES)
        with self._open(span.file, read_ahead) as file, compression.decompressed(file, path) as stream:
            if (
                span.start
            ):  # A span has the lines that begin in it. An earlier one has the line across its start.
                stream.seek(span.start - 1)
                stream.readline(self.batch_bytes + 1)
            else:
                start = stream.peek(_START_BYTES)[:_START_BYTES]  # type: ignore[attr-defined]
                _refuse_other_formats(start, path)
                if has_items(start) and not path.lower().endswith(_LINES):
                    yield from self._item_batches(stream, path)
                    return
            is_local = stream is file and bool(storage.locate(span.file.path, self._options).local)
            if span.end is not None:
                offset = stream.tell()
                yield self._batch(stream, span.end - offset, Origin(path, offset=offset), 1, is_local)[0]
                return
            number = 1
            while stream.peek(1):  # type: ignore[attr-defined]
                batch, number = self._batch(stream, self.batch_bytes, Origin(path), number, is_local)
                yield batch

    def _batch(
        self, stream: IO[bytes], size: int, origin: Origin, first: int, is_local: bool
    ) -> tuple[Sized, int]:
        """The rows that begin in the next `size` bytes, and the number of the line after them."""
        blocks, offset = self._blocks(stream, size), stream.tell() if is_local else None
        if self._feeds_tables:
            ahead, blocks = itertools.tee(blocks)
            if whole := tabled_rows(ahead, self._max_line_bytes):
                after = first + len(whole)
                return (from_store(whole, origin, range(first, after)), len(whole.text)), after
        found: list[JsonRows] = []
        numbers, size_read = array("q"), 0
        for block in blocks:
            size_read += len(block)
            plain = plain_rows(block) if len(block) <= self._max_line_bytes else None
            if not (plain and plain.text is block):
                offset = None
            if plain:
                found.append(plain)
                numbers.fromlist(list(range(first, first + len(plain))))
                first += len(plain)
                continue
            lines, rows = io.BytesIO(block).readlines(), []
            for number, line in enumerate(lines, first):
                # Any line may have a byte-order mark, since files get concatenated.
                row = line.removeprefix(codecs.BOM_UTF8).strip()
                if problem := self._problem(line, row):
                    if number == 1 and not origin.offset and b"}\r{" in row:  # It may be the whole file.
                        raise ValueError(f"{origin.path}, line 1: rows end in CR alone: use LF or CRLF")
                    self.bad_line(f"{self._place(stream, origin, number)}: {problem}")
                elif row:
                    rows.append(row)
                    numbers.append(number)
            found.append(LooseJsonRows.of(rows))
            first += len(lines)
        whole = JsonRows.of([]).join(found)
        whole.offset = offset
        return (from_store(whole, origin, numbers), size_read), first

    def _blocks(self, stream: IO[bytes], size: int) -> Iterator[bytes]:
        """The lines that begin in the next `size` bytes, several at a time. An overlong one is cut just past the limit."""
        while size > 0 and (block := stream.read(min(size, _BLOCK_BYTES))):
            if not block.endswith(b"\n"):
                block += stream.readline(self._max_line_bytes + len(b"\r\n") + 1)
            size -= len(block)
            yield block
            while block and not block.endswith(
                b"\n"
            ):  # The rest of an overlong line, unless the file has ended.
                size -= len(block := stream.readline(_BLOCK_BYTES))

    def _problem(self, line: bytes, row: bytes) -> str:
        if len(line) > self._max_line_bytes and len(line.rstrip(b"\r\n")) > self._max_line_bytes:
            return f"the line is longer than max_line_bytes={self._max_line_bytes}"
        return row_problem(row) if row else ""

    def _place(self, stream: IO[bytes], origin: Origin, number: int) -> str:
        """Counting the lines before a span means reading them, so it is done only for a message that is shown."""
        if self._skips_bad_lines:
            return origin.describe(number) if self._keeps_dropped or self._logs_bad_line() else origin.path
        if origin.offset:
            stream.seek(0)
            number += count_lines(stream, origin.offset)
        return f"{origin.path}, line {number}"

    def _item_batches(self, stream: IO[bytes], path: str) -> Iterator[Sized]:
        origin = Origin(path, "item")

        def rows() -> Iterator[tuple[int, bytes]]:
            for number, item in enumerate(json_items(stream, path, self._max_line_bytes), 1):
                if problem := self._problem(item, item):
                    self.bad_line(f"{origin.describe(number)}: {problem}")
                else:
                    yield number, item

        return batched(rows(), origin, LooseJsonRows.of, len, self.batch_bytes)


def _refuse_other_formats(start: bytes, path: str) -> None:
    """With `on_bad_lines="skip"`, such a file would otherwise be dropped line by line."""
    if _WIDE.match(start):
        raise ValueError(f"{path}, line 1: the file is UTF-16 or UTF-32: save it as UTF-8")
    refuse_binary(start, path)
    if path.lower().endswith(_LINES) and _NOT_LINES.match(start):
        raise ValueError(
            f"{path}, line 1: it is an array or indented JSON, not one JSON object on each line: name it .json"
        )
