"""Parses CSV into records, each with its line. After a malformed record, reading goes on at its second line."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from curator_exec_stages._base.encodings import wrong_encoding
from curator_exec_stages._base.reading import MAX_LINE_BYTES


class Dialect(NamedTuple):
    """How a file is written. See `CsvReader`.

    Attributes:
        doubts_quotes: Whether a quoted value that seems to swallow whole rows is a problem.
        is_spaced: Whether a space follows each delimiter, and is no part of the next value.
    """

    delimiter: str
    quote: str | None
    escape: str | None
    encoding: str
    skip_lines: int
    doubts_quotes: bool
    is_spaced: bool = False

    def reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """The csv module's reader for `lines`."""
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=self.quote,
            escapechar=self.escape,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=self.is_spaced,
            strict=True,
        )


class Record(NamedTuple):
    """The values that start on a line, or why there are none.

    Attributes:
        needs_setting: Whether the problem is one that an argument mends, so that skipping would lose a good row.
    """

    line: int
    cells: list[str]
    problem: str = ""
    needs_setting: bool = False


def records(stream: IO[bytes], path: str, dialect: Dialect, lines_before: int) -> Iterator[Record]:
    """Each record that is not a blank line."""
    lines = _Lines(stream, path, dialect, lines_before)
    try:
        reader = dialect.reader(lines)
        while True:
            number = lines.begin_record()
            usual = csv.field_size_limit(MAX_LINE_BYTES)  # The limit is the whole process's, so put it back.
            try:
                cells, problem = next(reader, None), lines.problem()
            except csv.Error as error:
                cells, problem = [], lines.problem() or _misquoted(error, dialect)
                lines.rewind()
            finally:
                csv.field_size_limit(usual)
            if cells is None:
                return
            if len(lines.record) > 1 and dialect.doubts_quotes and _are_rows(lines.record, cells, dialect):
                raise ValueError(
                    f"{path}, line {number}: a quote joins this line and the next {len(lines.record) - 1}, but "
                    "each looks like a row. Set quote=None if quotes are ordinary text in this file, or "
                    "quote='\"' if the value really has several lines"
                )
            if cells or problem:
                yield Record(number, cells, problem, problem == lines.wrong_encoding)
    finally:
        if not stream.closed:
            lines.text.detach()  # Otherwise it would close the file, which is not ours.


def _are_rows(lines: list[str], cells: list[str], dialect: Dialect) -> bool:
    """Whether the lines of one record are more likely rows, of which the first and the last hold a stray quote."""
    if len(cells) < 2 or any(line.count(dialect.delimiter) != len(cells) - 1 for line in lines):
        return False
    firsts = [line.partition(dialect.delimiter)[0].strip() for line in lines]
    # Text holds tabs mostly to indent. It holds commas anywhere, so there the lines must also be numbered.
    if dialect.delimiter == "\t":
        return all(firsts)
    numbers = [int(first) for first in firsts if first.isdecimal() and len(first) < 20]
    return bool(numbers) and numbers == list(range(numbers[0], numbers[0] + len(lines)))


def _misquoted(error: csv.Error, dialect: Dialect) -> str:
    escapes = "" if dialect.escape else '; if a backslash comes before them, set escape="\\\\"'
    return (
        f"{error}. Look for a quote that is not closed or not doubled, and check the delimiter; "
        f"if quotes mean nothing in this file, set quote=None{escapes}"
    )


class _Lines:
    """The lines for `csv.reader`. It keeps those of the current record, so that they can be read again."""

    def __init__(self, stream: IO[bytes], path: str, dialect: Dialect, lines_before: int) -> None:
        # Bad bytes are let through and caught line by line, since the decoder works on larger blocks.
        self.text = io.TextIOWrapper(stream, dialect.encoding, "surrogateescape", newline="")
        self._path, self._dialect, self._before = path, dialect, lines_before
        self.wrong_encoding = wrong_encoding(dialect.encoding)
        self.record: list[str] = []
        self._again: list[str] = []
        self._escapes = re.compile(f"{re.escape(dialect.escape)}(.?)") if dialect.escape else None
        while self._before < dialect.skip_lines and self._read():
            self._before += 1

    def __iter__(self) -> _Lines:
        return self

    def __next__(self) -> str:
        line = self._again.pop() if self._again else self._read()
        if not line:
            raise StopIteration
        self.record.append(line)
        if len(line) > MAX_LINE_BYTES:
            raise csv.Error
        return self._escapes.sub(self._literal, line) if self._escapes else line

    def begin_record(self) -> int:
        """The number of the next line."""
        self._before += len(self.record)
        self.record.clear()
        return self._before + 1

    def rewind(self) -> None:
        """Give the record's later lines again: they may be records that an open quote has swallowed."""
        self._again += reversed(self.record[1:])
        del self.record[1:]

    def problem(self) -> str:
        """What is wrong with the text of the current record, if anything."""
        for line in self.record:
            if len(line) > MAX_LINE_BYTES:
                return f"it is longer than {MAX_LINE_BYTES} characters"
            try:
                if not line.isascii():
                    line.encode()
            except UnicodeError:
                return self.wrong_encoding
        return ""

    def _read(self) -> str:
        try:
            line = rest = self.text.readline(MAX_LINE_BYTES + 1)
            while len(rest) > MAX_LINE_BYTES and not rest.endswith(("\n", "\r")):
                rest = self.text.readline(MAX_LINE_BYTES + 1)
        except UnicodeError:
            number = self._before + len(self.record) + 1
            raise ValueError(f"{self._path}, line {number}: {self.wrong_encoding}") from None
        return line

    def _literal(self, found: re.Match[str]) -> str:
        """The csv module drops every escape character. One that escapes nothing, as in C:\\temp, is text."""
        dialect = self._dialect
        escapes = found[1] in ("", "\r", dialect.delimiter, dialect.quote, dialect.escape)
        return found[0] if escapes else found[0][0] + found[0]
