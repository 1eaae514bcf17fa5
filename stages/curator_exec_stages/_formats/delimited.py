"""The reader of CSV and TSV files."""

from __future__ import annotations

import codecs
import collections
import contextlib
import io
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import IO

from curator_exec import count
from curator_exec.storage import REQUEST_BYTES
from curator_exec.toolkit import checks
from curator_exec_stages._base.compression import decompressed, is_compressed, with_compressed
from curator_exec_stages._base.encodings import ENCODING, encoding_of
from curator_exec_stages._base.input_file import InputFile
from curator_exec_stages._base.listing import Paths
from curator_exec_stages._base.messages import some
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.pieces import Span
from curator_exec_stages._base.reading import BATCH_BYTES, COLUMNS, DocumentReader, OnBadLines, Sized, batched
from curator_exec_stages._base.storage import Options
from curator_exec_stages._documents import jsontext
from curator_exec_stages._documents.origin import Origin
from curator_exec_stages._documents.stores import JsonRows
from curator_exec_stages._formats.csv_cuts import record_starts
from curator_exec_stages._formats.csv_header import header_dialect
from curator_exec_stages._formats.csv_records import Dialect, Record, records
from curator_exec_stages._formats.signatures import refuse_binary

_HEADER_BYTES = 64 << 10
_SAMPLE_LINES, _START_BYTES = 30, 4096
_CHARACTER = checks.optional(
    checks.Rule(lambda v: isinstance(v, str) and len(v) == 1 and v not in "\r\n", "one character")
)
_TABBED = with_compressed(".tsv", ".tab")


class CsvReader(DocumentReader):
    """Reads CSV or TSV, plain or compressed, into `DocumentBatch` tasks. Every value is text.

    Each file's delimiter is found from its header or its `sep=;` line. A title above the header, empty rows and
    the header's repeats are passed over. Where a file could be read in two ways, the error names the argument to set.

    Values in a column without a name get the field `column_N`. Rows of totals or of units are read as rows.

    Args:
        path: A file, a folder, a glob or a URL, or a list of them. A `key=value` subfolder adds a field.
        delimiter: One character. By default it is a tab, a semicolon, a comma or `|`, as the header shows. If the
            header has a space after each, such spaces are no part of the values. A file with one column or with no
            header is taken to use tabs if its name ends in `.tsv` or `.tab`, and otherwise commas.
        quote: The character around values that hold a delimiter or a line break; None if there is none. "auto" is
            the double quote, with an error where a quoted value seems to swallow whole rows.
        escape: The character that makes a quote or a delimiter after it ordinary text, usually a backslash.
        encoding: The encoding of the files that are not UTF-16 or UTF-32 and have no byte-order mark.
        columns: The fields' names, for files without a header.
        skip_lines: How many lines to pass over at the top of each file.
        batch_bytes: About how much data makes one batch.
        files_per_task: How many small files may share a batch. By default they do only when there are many.
        on_bad_lines: For a record that does not fit the header: "error", or "skip" to count the drop `bad_line`.
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = with_compressed(".csv") + _TABBED

    def __init__(
        self,
        path: Paths,
        *,
        delimiter: str | None = None,
        quote: str | None = "auto",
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
        # Not a parameter: it only lifts a refusal.
        self._doubts_quotes = quote == "auto"
        quote = '"' if self._doubts_quotes else quote
        refuse(
            type(self).__name__,
            locals(),
            delimiter=_CHARACTER,
            quote=_CHARACTER,
            escape=_CHARACTER,
            encoding=ENCODING,
            columns=COLUMNS,
            skip_lines=checks.whole(0),
        )
        self.delimiter = delimiter
        self.quote = quote
        self.escape = None if escape == quote else escape  # A doubled quote is always understood.
        self.encoding = codecs.lookup(encoding).name
        self.columns = None if columns is None else tuple(columns)
        self.skip_lines = int(skip_lines)

    def _dialect(self, file: IO[bytes], path: str) -> Dialect:
        """How `file` is written, by its first lines. It is left at its start."""
        usual = "\t" if path.lower().endswith(_TABBED) else ","
        with decompressed(file, path) as stream:
            start = stream.peek(_START_BYTES)[:_START_BYTES]  # type: ignore[attr-defined]
            refuse_binary(start, path)
            encoding = encoding_of(start, self.encoding)
            dialect = Dialect(
                self.delimiter or usual,
                self.quote,
                self.escape,
                encoding,
                self.skip_lines,
                self._doubts_quotes,
            )
            if not self.columns:
                lines = _first_lines(stream, dialect)
                dialect = header_dialect(lines, path, dialect, sniffs=not self.delimiter)
        file.seek(0)
        return dialect

    def _spans(self, file: InputFile) -> Iterator[Span]:
        start, lines = 0, 0
        if file.size > self.batch_bytes and not is_compressed(file.path):
            with self._open(file) as opened:
                for end, total in record_starts(opened, self.batch_bytes, self._dialect(opened, file.shown)):
                    if end < file.size:
                        yield Span(file, start, end, lines)
                        start, lines = end, total
        yield Span(file, start, None, lines)

    def _read(self, span: Span) -> Iterator[Sized]:
        # Rows are held as JSON, which takes a fraction of the memory of dictionaries. Each repeats the
        # header, so a span is allowed some growth before it is cut again.
        most = self.batch_bytes * (1 if is_compressed(span.file.path) else 2)
        return batched(self._rows(span), Origin(span.file.shown), JsonRows.of, len, most)

    def _rows(self, span: Span) -> Iterator[tuple[int, bytes]]:
        path = span.file.shown
        is_whole = not span.start and span.end is None
        with self._open(span.file, None if is_whole else _HEADER_BYTES) as file:
            dialect = self._dialect(file, path)
            with contextlib.closing(_records(file, path, dialect, 0)) as found:
                header = Record(0, list(self.columns)) if self.columns else _header(found, path)
                if is_whole:
                    yield from self._named(found, header, path)
                    return
        with self._open(span.file, REQUEST_BYTES if span.end is None else _HEADER_BYTES) as file:
            file.seek(span.start)
            part = file if span.end is None else io.BytesIO(file.read(span.end - span.start))
            if span.start and dialect.encoding == "utf-8-sig":  # Only the file's start has the mark.
                dialect = dialect._replace(encoding="utf-8")
            yield from self._named(_records(part, path, dialect, span.lines_before), header, path)

    def _named(self, found: Iterator[Record], header: Record, path: str) -> Iterator[tuple[int, bytes]]:
        """Each record below `header` as a JSON object, with its line."""
        names = header.cells
        known = set(names) if header.line else set()
        least = max((at + 1 for at, name in enumerate(names) if name), default=0)
        for number, cells, problem, needs_setting in found:
            if number <= header.line:
                continue
            if problem:
                self._bad_line(f"{path}, line {number}: {problem}", advises_skipping=not needs_setting)
            elif _is_padding(cells) or (len(names) > 1 and _is_spaces(cells)):
                count("empty_rows_skipped")
            elif _name(cells[0]) in known and _repeats_header(cells, names, f"{path}, line {number}"):
                count("repeated_headers_skipped")
            # Some exporters end each row, or only the header, with a delimiter.
            elif len(cells) < least or any(cells[len(names) :]):
                self.bad_line(f"{path}, line {number}: {_misfit(cells, header)}")
            else:
                row = dict(zip(names, cells, strict=False))
                if "" in row:
                    _name_unnamed(row, names, cells, f"{path}, line {header.line}")
                yield number, jsontext.encode(row)


def _first_lines(stream: IO[bytes], dialect: Dialect) -> list[str]:
    text = io.TextIOWrapper(stream, dialect.encoding, "replace", newline="")
    lines = iter(lambda: text.readline(_HEADER_BYTES), "")
    try:
        return list(itertools.islice(lines, dialect.skip_lines, dialect.skip_lines + _SAMPLE_LINES))
    except UnicodeError:  # Reading the header reports this, with its line.
        return []
    finally:
        text.detach()


def _records(file: IO[bytes], path: str, dialect: Dialect, lines_before: int) -> Generator[Record]:
    with decompressed(file, path) as stream:
        yield from records(stream, path, dialect, lines_before)


def _header(found: Iterator[Record], path: str) -> Record:
    """The record of names. A fault in it is an error even where bad lines are skipped."""
    filled = (record for record in found if record.problem or "".join(record.cells).strip())
    header = next(filled, Record(0, []))
    where, names = f"{path}, line {header.line}", list(map(_name, header.cells))
    if header.problem:
        raise ValueError(f"{where}: {header.problem}")
    if "\0" in "".join(names):
        raise ValueError(f'{where}: the header holds NUL characters: set encoding, to "utf-16-le" say')
    if repeated := [name for name, uses in collections.Counter(names).items() if name and uses > 1]:
        raise ValueError(
            f"{where}: the header repeats {some(map(repr, repeated))}: name the fields with "
            "columns=[...] and pass over the header with skip_lines"
        )
    return Record(header.line, names)


def _name(cell: str) -> str:
    """A cell as a column's name. Where files were joined, a later header may follow a byte-order mark."""
    return cell[1:].strip().strip('"') if cell.startswith("\ufeff") else cell.strip()


def _repeats_header(cells: list[str], names: list[str], where: str) -> bool:
    """Whether `cells` are the header again. Raises if they may be a row, or head other columns."""
    again, named = [name for name in map(_name, cells) if name], [name for name in names if name]
    if sorted(again) != sorted(named):
        return False
    if again != named:
        raise ValueError(f"{where}: a second header names the columns in another order: split the file here")
    if len(named) == 1:
        raise ValueError(
            f"{where} equals the header. Remove it if it is a second header. If it is a row, name the field with "
            "columns=[...] and pass over the header with skip_lines"
        )
    return True


def _misfit(cells: list[str], header: Record) -> str:
    problem = f"{len(cells)} values for {len(header.cells)} columns. Check its quotes and the delimiter"
    return problem + (
        f"; if line {header.line} is a title above the header, set skip_lines" * bool(header.line)
    )


def _name_unnamed(row: dict[str, str], names: list[str], cells: list[str], header: str) -> None:
    """Spreadsheets pad with columns that have no name. Only those of their values that are not empty stay."""
    if any(cells[1:]) and not any(names[1:]):
        raise ValueError(
            f"{header}: only the first of {len(names)} columns has a name: if this is a title "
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
