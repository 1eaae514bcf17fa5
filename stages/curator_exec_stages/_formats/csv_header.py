"""Finds a CSV file's header, which also shows how the file is written.

Nothing that could be a row is passed over on a guess. A line counts as a title only if it holds one value and is
plainly above a table. Where a wider line may be a title, the user is asked.
"""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from curator_exec_stages._formats.csv_records import Dialect

_DELIMITERS = "\t;,|"
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d[\d\s.,:/+eETZ%-]*")  # Dates and times too.
_NO_VALUE = {"", "-", "na", "n/a", "nan", "none", "null"}
_LONGEST_NAME, _SNIFFED_WIDTH = 64, 4096


class _Table(NamedTuple):
    """The first lines from one on, read as if that one were the header. Empty cells at a line's end are left out."""

    dialect: Dialect
    header: list[str]
    rows: list[list[str]]
    is_padded: bool


def header_dialect(lines: Sequence[str], path: str, given: Dialect, *, sniffs: bool) -> Dialect:
    """`given`, with the `skip_lines` that reaches the header among a file's first `lines`.

    Args:
        sniffs: Whether the header's delimiter replaces the given one.
    """
    if lines and (named := _SEP_LINE.fullmatch(lines[0])):
        given = given._replace(
            delimiter=named[1] if sniffs else given.delimiter, skip_lines=given.skip_lines + 1
        )
        lines, sniffs = lines[1:], False
    tables = (
        _table(lines[at:], given._replace(skip_lines=given.skip_lines + at), sniffs)
        for at in range(len(lines))
    )
    filled = (table for table in tables if table.header)
    if (table := next(filled, None)) is None:
        return given
    if _may_be_title(table):
        below = next(itertools.dropwhile(_may_be_title, filled), None)
        if below and _starts_table(below):
            # Under another delimiter than the first line's, the rows below could be its one column's values.
            is_set_off = table.is_padded or not table.rows[0] or _has_number_column(below.header, below.rows)
            if not is_set_off and below.dialect.delimiter != table.dialect.delimiter:
                raise ValueError(
                    f"{path}, line {table.dialect.skip_lines + 1} may be a title above the header, or the name of "
                    f"the only column: set delimiter={below.dialect.delimiter!r} if it is a title, and otherwise "
                    f"delimiter={table.dialect.delimiter!r}"
                )
            table = below
    _refuse_second_header(table, path)
    return table.dialect


def _table(lines: Sequence[str], dialect: Dialect, sniffs: bool) -> _Table:
    records: list[list[str]] = []
    if sniffs:
        # The sniffer is shown the header alone. Prose in the rows holds every delimiter, and misleads it.
        sniffer = csv.Sniffer()
        sniffer.preferred = sorted(_DELIMITERS, key=lines[0].count, reverse=True)
        with contextlib.suppress(csv.Error):  # One column has no delimiter.
            found = sniffer.sniff(lines[0][:_SNIFFED_WIDTH], _DELIMITERS)
            dialect = dialect._replace(delimiter=found.delimiter, is_spaced=found.skipinitialspace)
    with contextlib.suppress(csv.Error):  # Reading the file reports this, with its line.
        records.extend(map(_trimmed, dialect.reader(lines)))
    header, *rows = records or [[lines[0].strip()]]
    return _Table(dialect, header, rows, lines[0].rstrip("\r\n").endswith(dialect.delimiter))


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=0)]


def _may_be_title(table: _Table) -> bool:
    """Whether the line is one value. A bare word is more likely the name of the only column."""
    return len(table.header) == 1 and (table.is_padded or not table.header[0].isidentifier())


def _starts_table(table: _Table) -> bool:
    """Whether the line names the columns of the rows below it. In prose, a space follows each comma."""
    widths = [len(row) for row in table.rows if row]
    fits = bool(widths) and 2 * widths.count(len(table.header)) >= len(widths)
    return fits and _are_names(table.header) and not table.dialect.is_spaced


def _refuse_second_header(table: _Table, path: str) -> None:
    """Raise if the record after the header, or after the first empty row, looks more like a header than it."""
    gap = next((at for at, row in enumerate(table.rows[:5]) if not row), None)
    is_odd = bool(table.header[0]) and not _are_names(table.header)
    for start in {0, gap or 0}:
        names, *rows = list(filter(None, table.rows[start:])) or [[]]
        is_above_numbers = _has_number_column(names, rows)
        if _are_names(names) and is_odd + (start == gap) + is_above_numbers >= 2 and (is_odd or start == 0):
            raise ValueError(
                f"{path}, line {table.dialect.skip_lines + 1} looks like a title above the header, as a later "
                "line holds names: set skip_lines to the number of lines before the header. If this line is "
                "the header, pass over it too, and name the fields with columns=[...]"
            )


def _has_number_column(names: list[str], rows: list[list[str]]) -> bool:
    columns = itertools.islice(zip(*filter(None, rows), strict=False), len(names))
    return any(all(map(_NUMBER.fullmatch, column)) for column in columns)


def _are_names(cells: list[str]) -> bool:
    is_value = (c.lower() in _NO_VALUE or len(c) > _LONGEST_NAME or _NUMBER.fullmatch(c) for c in cells)
    return len(set(cells)) == len(cells) > 1 and not any(is_value)
