"""Checks that bytes are one JSON object, without building it."""

from __future__ import annotations

import collections
import io
import itertools
import json
import operator
import re
from array import array
from collections.abc import Iterable, Iterator

import msgspec

from curator_exec_stages._documents.stores import JsonRows

MAX_NESTING = 128
TOO_DEEP = f"values nest more than {MAX_NESTING} deep"

_ROWS_AT_ONCE = 16  # So many rows seldom have enough brackets between them for one to be too deep.
_skim = msgspec.json.Decoder(msgspec.defstruct("AnyObject", [], gc=False)).decode
_ESCAPE = re.compile(rb"\\.")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def plain_rows(block: bytes) -> JsonRows | None:
    """The rows, if every line of `block` is a usual one. This is `row_problem` with its loops in compiled code."""
    lines = io.BytesIO(block).readlines()
    try:
        block.decode()
        for start in range(0, len(lines), _ROWS_AT_ONCE):
            some = lines[start : start + _ROWS_AT_ONCE]
            if _openings(b"".join(some)) > MAX_NESTING and any(map(is_too_deep, some)):
                return None
        _drain(map(_skim, lines))
    except (UnicodeDecodeError, msgspec.DecodeError):
        return None
    if _are_braced(lines):
        return JsonRows(block, array("q", list(map(len, lines))))
    return JsonRows.of(list(map(bytes.strip, lines)))


def tabled_rows(blocks: Iterable[bytes], most_bytes: int) -> JsonRows | None:
    """As `plain_rows`, for rows whose Arrow table will be needed. Making that table then serves as the check.

    A line break between `}` and `{` cannot be inside an object, so with as many objects as lines, each line is one.
    It gives up at the first block of over `most_bytes`.
    """
    taken, sizes = [], array("q")
    for block in blocks:
        # Arrow may take a NUL byte for the end of its input.
        if (
            len(block) > most_bytes
            or b"\0" in block
            or not _are_braced(lines := io.BytesIO(block).readlines())
        ):
            return None
        taken.append(block)
        sizes.fromlist(list(map(len, lines)))
    rows = JsonRows(b"".join(taken), sizes)
    return rows if rows.table is not None and len(rows.table) == len(rows) else None


def _are_braced(lines: list[bytes]) -> bool:
    """Whether each line starts with `{`, and ends with `}` and a line feed."""
    first, last = (map(operator.itemgetter(at), lines) for at in (0, -2))
    return lines[-1].endswith(b"\n") and not bytes(first).strip(b"{") and not bytes(last).strip(b"}")


def _drain(results: Iterator[object]) -> None:
    collections.deque(results, maxlen=0)


def _openings(text: bytes) -> int:
    # `replace` finds a byte several times faster than `count` does.
    return len(text) - len(text.replace(b"{", b"").replace(b"[", b""))


def is_too_deep(line: bytes) -> bool:
    """Whether the JSON text nests more than `MAX_NESTING` deep."""
    if _openings(line) <= MAX_NESTING:
        return False
    outside_strings = b"".join(_ESCAPE.sub(b"", line).split(b'"')[::2])
    steps = (1 if byte in b"[{" else -1 for byte in outside_strings.translate(None, _NOT_BRACKETS))
    return any(depth > MAX_NESTING for depth in itertools.accumulate(steps))


def row_problem(line: bytes) -> str:
    """Why `line` is not a row, or nothing if it is one."""
    try:
        if not line.isascii():
            line.decode()
    except UnicodeDecodeError as error:
        return f"byte {error.start + 1} (0x{line[error.start]:02x}) is not UTF-8: save the file as UTF-8"
    if is_too_deep(line):
        return TOO_DEEP
    try:
        _skim(line)
        return ""
    except msgspec.DecodeError:
        pass
    try:
        value = json.loads(line.decode())
    except json.JSONDecodeError as error:
        if b"\0" in line[:2]:
            return "it starts with NUL bytes, so the file is damaged"
        return (
            f"malformed JSON at character {error.pos + 1} ({error.msg}). "
            "Each line must be one whole JSON object, and end in LF or CRLF"
        )
    except ValueError as error:
        return str(error)
    if isinstance(value, dict):
        return ""
    return "each line must be one JSON object, not an array or a bare value"
