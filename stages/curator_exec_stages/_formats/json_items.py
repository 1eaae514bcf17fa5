"""Cuts JSON that is not a row per line, an array or indented objects, into rows without holding all of it."""

from __future__ import annotations

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import IO

from curator_exec_stages._formats.json_rows import TOO_DEEP

_BLOCK = 1 << 20
_SPACE = re.compile(r"[ \t\r\n]*")
_NOT_LINES = re.compile(rb'\s*(?:\[|\{[ \t]*[\r\n]\s*")')
_scan = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode  # Only the end of each value is wanted.


def has_items(start: bytes) -> bool:
    """Whether a file that starts with these bytes is an array, or objects that take several lines each."""
    return bool(_NOT_LINES.match(start.removeprefix(codecs.BOM_UTF8)))


def json_items(stream: IO[bytes], path: str, longest: int) -> Iterator[bytes]:
    """Each item, on one line, with its values spelt as in the file. Arrays may follow each other."""
    text = _Text(io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape"), path, longest)
    try:
        if text.peek() == "{":
            while text.peek():
                yield _on_one_line(text.value())
        while text.peek():
            text.take("[")
            mark = text.take("]") if text.peek() == "]" else ","
            while mark == ",":
                yield _on_one_line(text.value())
                mark = text.take(",]")
    finally:
        if not stream.closed:
            text.file.detach()  # Otherwise it would close the file, which is not ours.


def _on_one_line(value: str) -> bytes:
    lines = value.encode(errors="surrogateescape").splitlines()  # No JSON string holds a line break.
    return b"".join(map(bytes.strip, lines))


class _Text:
    def __init__(self, file: io.TextIOWrapper, path: str, longest: int) -> None:
        self.file, self._path, self._longest = file, path, longest
        self._held, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._held, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def take(self, marks: str) -> str:
        mark = self.peek()
        if not mark or mark not in marks:
            found = repr(mark) if mark else "the end of the file"
            raise self._error(self._at, f"expected {' or '.join(map(repr, marks))}, but found {found}")
        self._at += 1
        return mark

    def value(self) -> str:
        self.peek()
        while True:
            try:
                _, end = _scan(self._held, self._at)
            except RecursionError:
                raise self._error(self._at, TOO_DEEP) from None
            except json.JSONDecodeError as error:  # So far, it may only be incomplete.
                if len(self._held) - self._at > self._longest:
                    cause = f"{error.msg}, or the item is longer than max_line_bytes={self._longest}"
                    raise self._error(error.pos, cause) from None
                if not self._read_more():
                    raise self._error(error.pos, error.msg) from None
                continue
            # A number that is cut after its "1" or "1e-" looks whole.
            if end + len("e-") < len(self._held) or not self._read_more():
                start, self._at = self._at, end
                return self._held[start:end]

    def _read_more(self) -> bool:
        if more := self.file.read(max(_BLOCK, len(self._held) - self._at)):
            self._line += self._held.count("\n", 0, self._at)
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)

    def _error(self, position: int, cause: str) -> ValueError:
        line = self._line + self._held.count("\n", 0, position)
        return ValueError(f"{self._path}, line {line}: malformed JSON: {cause}")
