"""A batch's first rows as an HTML table, for notebooks."""

from __future__ import annotations

import html
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

ROWS_SHOWN = 10
_FIELDS_SHOWN, _LONGEST_CELL = 20, 300


def html_table(title: str, rows: Sequence[Mapping[str, Any]]) -> str:
    """The table. Every value is shown as text, whatever markup it holds."""
    fields = list(dict.fromkeys(field for row in rows for field in row))
    shown, more = fields[:_FIELDS_SHOWN], ["…"] * (len(fields) > _FIELDS_SHOWN)
    body = "".join(_line("td", [*(row.get(field, "") for field in shown), *more]) for row in rows)
    # The classes keep MathJax from reading the text between two dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{_text(title)}</p>'
        f"<table><thead>{_line('th', [*shown, *more])}</thead><tbody>{body}</tbody></table></div>"
    )


def _line(tag: str, values: Iterable[object]) -> str:
    style = "text-align: left; vertical-align: top"
    return "<tr>" + "".join(f'<{tag} style="{style}">{_text(value)}</{tag}>' for value in values) + "</tr>"


def _text(value: object) -> str:
    if isinstance(value, bytes | bytearray | memoryview):
        return f"{len(value):,} bytes"
    text = reprlib.repr(value) if isinstance(value, list | tuple | dict) else str(value)
    text = text[:_LONGEST_CELL] + "…" * (len(text) > _LONGEST_CELL)
    return html.escape(text.encode(errors="backslashreplace").decode())
