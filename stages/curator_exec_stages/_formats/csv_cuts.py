"""Where a CSV file can be cut. A line end may lie inside quotes, so the file is scanned from its start."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from typing import IO

from curator_exec_stages._base.reading import MAX_LINE_BYTES
from curator_exec_stages._formats.csv_records import Dialect

# A CR at the end of the data read so far may yet turn out to be half of a CRLF.
_LINE_END = rb"(?:\r?\n|\r(?!\Z))"


def _whole_records(delimiter: str, quote: str | None) -> re.Pattern[bytes]:
    if quote is None:
        return re.compile(rb"(?:[^\r\n]*+%b)*+" % _LINE_END)
    marks = {b"d": re.escape(delimiter.encode()), b"q": re.escape(quote.encode()), b"end": _LINE_END}
    # As in the csv module, a quote opens a value only as its first character.
    quoted = rb"(?<![^%(d)b\r\n])%(q)b(?:[^%(q)b]++|%(q)b%(q)b)*+%(q)b(?=[%(d)b\r\n])"
    stray = rb"(?<=[^%(d)b\r\n])%(q)b"
    return re.compile((rb"(?:(?:[^%(q)b\r\n]++|" + quoted + b"|" + stray + b")*+%(end)b)*+") % marks)


def record_starts(file: IO[bytes], step: int, dialect: Dialect) -> Iterator[tuple[int, int]]:
    """Offsets about `step` apart at which a record begins, each with the number of lines before it.

    They end at a record that is overlong or badly quoted, which the reader then reports or skips.
    """
    # In other encodings, a byte that looks like a quote or a line end may be part of a character.
    is_simple = dialect.encoding.startswith(("utf-8", "ascii", "iso8859", "cp125"))
    marks = dialect.delimiter + (dialect.quote or "")
    if not (is_simple and marks.isascii()) or dialect.escape or dialect.is_spaced:
        return
    records, skip_lines = _whole_records(dialect.delimiter, dialect.quote), dialect.skip_lines
    pattern = re.compile(rb"(?:[^\r\n]*+%b){%d}" % (_LINE_END, skip_lines)) if skip_lines else records
    held = file.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
    offset, lines = file.tell() - len(held), 0
    while len(held) <= MAX_LINE_BYTES and (block := file.read(max(step, len(held)))):
        held += block
        match = pattern.match(held)
        if match is None or not (end := match.end()):
            continue
        lines += held.count(b"\n", 0, end)
        if b"\r" in held:
            lines += held.count(b"\r", 0, end) - held.count(b"\r\n", 0, end)
        offset, held = offset + end, held[end:]
        if pattern is records:
            yield offset, lines
        pattern = records
