"""A prompt with a row's fields in braces, as in "Rate: {text}"."""

from __future__ import annotations

import re
import string
from collections.abc import Mapping
from typing import Any

from curator_exec_stages._documents import jsontext
from curator_exec_stages._documents.paths import is_list, parse_path

_FIELD = re.compile(r"""[^\s"'{}][^"'{}\n]*""")
_FORMATTER = string.Formatter()


class Template:
    """The syntax of `str.format`, with field paths as names. A row's own text is never read as a template."""

    def __init__(self, text: str) -> None:
        self._parts = list(_FORMATTER.parse(text))
        self.fields = tuple(dict.fromkeys(field for _, field, _, _ in self._parts if field is not None))
        for field in self.fields:
            if not _FIELD.fullmatch(field):
                raise ValueError(f"{{{field}}} names no field")

    def render(self, row: Mapping[str, Any]) -> str | None:
        """The text for `row`, or None if a field is null. An absent field raises."""
        values = {field: _value(row, field) for field in self.fields}
        if any(value is None for value in values.values()):
            return None
        pieces = []
        for literal, field, spec, conversion in self._parts:
            pieces.append(literal)
            if field is not None:
                pieces.append(format(_FORMATTER.convert_field(values[field], conversion), spec or ""))
        # A lone surrogate is legal in JSON, but servers refuse it.
        return "".join(pieces).encode(errors="replace").decode()


def _value(row: Mapping[str, Any], field: str) -> Any:
    path = parse_path(field)
    found = [value for _, value in path.find(row)]
    if not found and not (
        row.get(path.roots[-1], True) is None or (path.has_wildcard and path.roots[-1] in row)
    ):
        raise ValueError(
            f"the prompt names {field!r}, which the row lacks. It has {', '.join(map(str, row))}"
        )
    values = [
        jsontext.encode(value).decode() if isinstance(value, Mapping) or is_list(value) else value
        for value in found
        if value is not None
    ]
    if len(values) > 1:
        return "\n".join(map(str, values))
    return values[0] if values else None
