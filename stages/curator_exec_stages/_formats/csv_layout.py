"""Finds how a CSV file is written, and which of its first lines is the header.

Nothing that could be a row is passed over on a guess. A line counts as a title only if it holds one value, and the
lines below it are plainly a table. Where a wider line may be a title, the user is asked.
"""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Sequence
from typing import IO, NamedTuple

from curator_exec_stages._formats.csv_records import Dialect
from curator_exec_stages._formats.signatures import refuse_binary

# The encodings that a file's first bytes prove. Bytes cannot tell one 8-bit encoding from another.
_PROVABLE = ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_SAMPLE_LINES, _SAMPLE_WIDTH, _SAMPLE_BYTES = 30, 1 << 16, 4096
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d[\d\s.,:/+eETZ%-]*")  # Dates and times too.
_NO_VALUE = {"", "-", "na", "n/a", "nan", "none", "null"}


class _Table(NamedTuple):
    """The sample from one line on, read as if that line were the header."""

    dialect: Dialect
    header: list[str]
    rows: list[list[str]]


def find_dialect(stream: IO[bytes], path: str, given: Dialect, *, usual: str, columns: int) -> Dialect:
    """`given`, completed from the start of `stream`. Its `skip_lines` then reaches the header.

    Args:
        given: What the user set. Its delimiter is empty if they set none.
        usual: The delimiter for a file whose header shows none.
        columns: How many names the user gave, for a file without a header. Otherwise 0.
    """
    import chardet

    start = stream.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES]  # type: ignore[attr-defined]
    refuse_binary(start, path)
    found = chardet.detect(start, include_encodings=_PROVABLE, no_match_encoding=None)
    given = given._replace(encoding=(found["encoding"] or given.encoding).lower())
    lines = _first_lines(stream, given)
    if lines and (named := _SEP_LINE.fullmatch(lines[0])):
        del lines[0]
        given = given._replace(delimiter=given.delimiter or named[1], skip_lines=given.skip_lines + 1)
    tables = (_table(lines, at, given, usual) for at in range(len(lines)))
    filled = (table for table in tables if any(table.header))
    first, plain = next(filled, None), given._replace(delimiter=given.delimiter or usual)
    if first is None:
        return plain
    if columns:  # The first line is a row, whose text may hold any delimiter.
        fits = len(_table(lines, first.dialect.skip_lines - given.skip_lines, plain, usual).header) >= columns
        return plain if fits else plain._replace(delimiter=first.dialect.delimiter)
    table = first
    if _may_be_title(first):
        below = next(itertools.dropwhile(_may_be_title, filled), None)
        table = below if below and _is_below_title(below, first) else first
    _refuse_second_header(table, path)
    return table.dialect


def _first_lines(stream: IO[bytes], dialect: Dialect) -> list[str]:
    text = io.TextIOWrapper(stream, dialect.encoding, "replace", newline="")
    lines = iter(lambda: text.readline(_SAMPLE_WIDTH), "")
    try:
        return list(itertools.islice(lines, dialect.skip_lines, dialect.skip_lines + _SAMPLE_LINES))
    except UnicodeError:  # Reading the header reports this, with its line.
        return []
    finally:
        text.detach()


def _table(lines: Sequence[str], at: int, given: Dialect, usual: str) -> _Table:
    dialect = given._replace(delimiter=given.delimiter or usual, skip_lines=given.skip_lines + at)
    if not given.delimiter:
        # Only the header is shown to the sniffer. Prose in the rows holds every delimiter, and misleads it.
        sniffer, line = csv.Sniffer(), lines[at][:_SAMPLE_BYTES]
        sniffer.preferred = ["\t", *sorted(";,|", key=line.count, reverse=True)]
        with contextlib.suppress(csv.Error):
            sniffed = sniffer.sniff(line, "".join(sniffer.preferred))
            dialect = dialect._replace(delimiter=sniffed.delimiter, is_spaced=sniffed.skipinitialspace)
    records: list[list[str]] = []
    with contextlib.suppress(csv.Error):
        records.extend([cell.strip() for cell in record] for record in dialect.reader(lines[at:]))
    header, *rows = records or [[lines[at].strip()]]
    return _Table(dialect, header, rows)


def _may_be_title(table: _Table) -> bool:
    """Whether the first line is one value that is padded to the table's width or has several words."""
    first, *others = table.header
    return not any(others) and bool(others or " " in first or first.startswith("#"))


def _is_below_title(table: _Table, title: _Table) -> bool:
    """Whether `table` is plainly the file's table, and not some rows of one column with commas in their text."""
    names, rows = _trimmed(table.header), list(filter(any, table.rows))
    fitting = sum(len(_trimmed(row)) <= len(names) <= len(row) for row in rows)
    if not (_are_names(names) and 2 * fitting >= len(rows) > 0):
        return False
    has_gap = not any(title.rows[0]) if title.rows else False
    return (
        len(title.header) > 1 or title.header[0].startswith("#") or has_gap or _has_number_column(names, rows)
    )


def _refuse_second_header(table: _Table, path: str) -> None:
    """Raise if the record after the header, or after the first empty row, looks more like a header than it."""
    gap = next((at for at, row in enumerate(table.rows[:5]) if not any(row)), None)
    is_odd = bool(table.header[0]) and not _are_names(_trimmed(table.header))
    for start in {0, gap or 0}:
        second, *rows = list(filter(any, table.rows[start:])) or [[]]
        follows_gap, names = start == gap, _trimmed(second)
        above_numbers = _has_number_column(names, rows)
        if _are_names(names) and is_odd + follows_gap + above_numbers >= 2 and (is_odd or start == 0):
            raise ValueError(
                f"{path}, line {table.dialect.skip_lines + 1} looks like a title above the header, as a later "
                "line holds names: set skip_lines to the number of lines before the header. If this line is "
                "the header, pass over it too, and name the fields with columns=[...]"
            )


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=0)]


def _are_names(cells: list[str]) -> bool:
    is_value = (cell.lower() in _NO_VALUE or len(cell) > 64 or _NUMBER.fullmatch(cell) for cell in cells)
    return len(set(cells)) == len(cells) > 1 and not any(is_value)


def _has_number_column(names: list[str], rows: list[list[str]]) -> bool:
    columns = itertools.islice(zip(*rows, strict=False), len(names))
    return any(all(map(_NUMBER.fullmatch, column)) for column in columns)
