"""CSV and TSV."""

from __future__ import annotations

import codecs
import collections
import io
from collections.abc import Iterator, Sequence
from typing import IO

from curator_exec import count
from curator_exec.toolkit import checks
from curator_exec_stages._base.compression import decompressed, is_compressed, with_compressed
from curator_exec_stages._base.input_file import InputFile
from curator_exec_stages._base.listing import Paths, some
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.pieces import Span
from curator_exec_stages._base.reading import BATCH_BYTES, COLUMNS, DocumentReader, OnBadLines, Sized, batched
from curator_exec_stages._base.storage import REQUEST_BYTES, Options
from curator_exec_stages._documents import jsontext
from curator_exec_stages._documents.origin import Origin
from curator_exec_stages._documents.stores import JsonRows
from curator_exec_stages._formats.csv_cuts import record_starts
from curator_exec_stages._formats.csv_records import Dialect, Record, records

_HEADER_BYTES = 64 << 10
_CHARACTER = checks.optional(
    checks.Rule(lambda v: isinstance(v, str) and len(v) == 1 and v not in "\r\n", "one character")
)
_TABBED = with_compressed(".tsv", ".tab")


class CsvReader(DocumentReader):
    """Reads CSV or TSV, plain or compressed, into `DocumentBatch` tasks. Every value is text.

    Args:
        path: A file, a folder, a glob or a URL, or a list of them.
        delimiter: By default a tab for `.tsv` and `.tab` files, and otherwise a comma.
        quote: The character around values that hold a delimiter or a line break; None if there is none.
        escape: The character that makes a quote or a delimiter after it ordinary text, usually a backslash.
        encoding: The files' text encoding.
        columns: The fields' names, for files without a header.
        skip_lines: How many lines come before the header.
        batch_bytes: About how much data makes one batch.
        files_per_task: How many small files may share a batch. By default they do only when there are many.
        on_bad_lines: For a record that does not fit the header: "error", or "skip" to count the drop `bad_line`.
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = with_compressed(".csv") + _TABBED
    _unrecorded_defaults = {"escape": None}

    def __init__(
        self,
        path: Paths,
        *,
        delimiter: str | None = None,
        quote: str | None = '"',
        escape: str | None = None,
        encoding: str = "utf-8",
        columns: Sequence[str] | None = None,
        skip_lines: int = 0,
        batch_bytes: int = BATCH_BYTES,
        files_per_task: int | None = None,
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
        refuse(
            type(self).__name__,
            locals(),
            delimiter=_CHARACTER,
            quote=_CHARACTER,
            escape=_CHARACTER,
            encoding=checks.Rule(_is_codec, 'a codec\'s name, such as "utf-8" or "cp1252"'),
            columns=COLUMNS,
            skip_lines=checks.whole(0),
        )
        self.delimiter = delimiter
        self.quote = quote
        self.escape = None if escape == quote else escape  # A doubled quote is always understood.
        self.encoding = codecs.lookup(encoding).name
        self.columns = None if columns is None else tuple(columns)
        self.skip_lines = int(skip_lines)

    def _dialect(self, path: str) -> Dialect:
        delimiter = self.delimiter or ("\t" if path.lower().endswith(_TABBED) else ",")
        return Dialect(delimiter, self.quote, self.escape, self.encoding, self.skip_lines)

    def _can_split(self, file: InputFile) -> bool:
        """In other encodings, a byte that looks like a quote or a line end may be part of a character."""
        marks = self._dialect(file.path).delimiter + (self.quote or "")
        simple = self.encoding.startswith(("utf-8", "ascii", "iso8859", "cp125"))
        return simple and marks.isascii() and not self.escape and not is_compressed(file.path)

    def _spans(self, file: InputFile) -> Iterator[Span]:
        start, lines = 0, 0
        if file.size > self.batch_bytes and self._can_split(file):
            delimiter = self._dialect(file.path).delimiter
            with self._open(file) as opened:
                for end, total in record_starts(
                    opened, self.batch_bytes, delimiter, self.quote, self.skip_lines
                ):
                    if end < file.size:
                        yield Span(file, start, end, lines)
                        start, lines = end, total
        yield Span(file, start, None, lines)

    def _read(self, span: Span) -> Iterator[Sized]:
        # Rows are held as JSON, which takes a fraction of the memory of dictionaries. Each repeats the
        # header, so a span is allowed some growth before it is cut again.
        most = self.batch_bytes * (1 if is_compressed(span.file.path) else 2)
        return batched(self._rows(span), Origin(span.file.shown), JsonRows, len, most)

    def _rows(self, span: Span) -> Iterator[tuple[int, bytes]]:
        path = span.file.shown
        is_whole = not span.start and span.end is None
        read_ahead = None if is_whole else REQUEST_BYTES if span.end is None else _HEADER_BYTES
        with self._open(span.file, read_ahead) as file:
            file.seek(span.start)
            part = file if span.end is None else io.BytesIO(file.read(span.end - span.start))
            found = self._records(part, path, span.lines_before)
            if self.columns:
                header_line, names = 0, list(self.columns)
            elif span.start:
                with self._open(span.file, _HEADER_BYTES) as top:
                    header_line, names = self._header(self._records(top, path, 0), path)
            else:
                header_line, names = self._header(found, path)
            least = max((at + 1 for at, name in enumerate(names) if name), default=0)
            for number, cells, problem in found:
                if number <= header_line:
                    continue
                if not problem and (_is_padding(cells) or (len(names) > 1 and _is_spaces(cells))):
                    count("empty_rows_skipped")
                # Some exporters end each row, or only the header, with a delimiter.
                elif problem or len(cells) < least or any(cells[len(names) :]):
                    self.bad_line(f"{path}, line {number}: {problem or _misfit(cells, names)}")
                else:
                    row = dict(zip(names, cells, strict=False))
                    if "" in row:
                        _name_unnamed(row, names, cells, f"{path}, line {header_line}")
                    yield number, jsontext.encode(row)

    def _records(self, file: IO[bytes], path: str, lines_before: int) -> Iterator[Record]:
        with decompressed(file, path) as stream:
            yield from records(stream, path, self._dialect(path), lines_before)

    def _header(self, found: Iterator[Record], path: str) -> tuple[int, list[str]]:
        """The header's line and its names. A fault in it is an error even where bad lines are skipped."""
        filled = (record for record in found if record.problem or "".join(record.cells).strip())
        number, cells, problem = next(filled, (0, [], ""))
        where, names = f"{path}, line {number}", [cell.strip() for cell in cells]
        if problem:
            raise ValueError(f"{where}: {problem}")
        if "\0" in "".join(names):
            raise ValueError(f'{where}: the header holds NUL characters: set encoding, to "utf-16-le" say')
        if self.delimiter is None and len(names) == 1:
            for other in ";\t|,":
                if other in names[0]:
                    raise ValueError(
                        f"{where}: the header is one column, {names[0][:80]!r}: set delimiter={other!r} if "
                        "that separates the values, and skip_lines if lines come before the header"
                    )
        if repeated := [name for name, uses in collections.Counter(names).items() if name and uses > 1]:
            raise ValueError(
                f"{where}: the header repeats {some(map(repr, repeated))}: name the fields with "
                "columns=[...] and pass over the header with skip_lines"
            )
        return number, names


def _is_codec(name: str) -> bool:
    try:
        "".encode(name)
    except (LookupError, TypeError):
        return False
    return True


def _misfit(cells: list[str], names: list[str]) -> str:
    return (
        f"{len(cells)} values for {len(names)} columns ({some(map(repr, names))}). Check its quotes and the "
        "delimiter; if lines come before the header, set skip_lines"
    )


def _name_unnamed(row: dict[str, str], names: list[str], cells: list[str], header: str) -> None:
    """Spreadsheets pad with columns that have no name. Only those of their values that are not empty stay."""
    if any(cells[1:]) and not any(names[1:]):
        raise ValueError(
            f"{header}: only the first of {len(names)} columns has a name: if {names[0][:80]!r} is a title "
            "above the header, set skip_lines"
        )
    del row[""]
    row.update((_free_name(at, names), cell) for at, cell in enumerate(cells) if cell and not names[at])


def _is_padding(cells: list[str]) -> bool:
    """Whether a record is only delimiters, as a spreadsheet saves an empty row."""
    return len(cells) > 1 and not any(cells)


def _is_spaces(cells: list[str]) -> bool:
    return len(cells) == 1 and not cells[0].strip()


def _free_name(position: int, names: Sequence[str]) -> str:
    name = f"column_{position + 1}"
    while name in names:
        name += "_"
    return name
