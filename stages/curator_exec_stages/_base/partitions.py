"""Splits a batch into Hive-style partitions, the folders named `key=value`."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

from curator_exec_stages._documents import DocumentBatch

NULL = "__HIVE_DEFAULT_PARTITION__"
_LONGEST_NAME_BYTES = 255
# What file systems, globs or URLs would read as syntax. Hive, Spark and Arrow all decode %XX.
_UNSAFE = re.compile(r"""[\x00-\x1f\x7f"#%'*/:<=>?\\\[\]^{|}\ud800-\udfff]|[ .]\Z""")
# The first letter of a text that Hive or DuckDB would take for null.
_LIKE_NULL = re.compile(rf"\A(?=(?:{NULL}|(?i:null))\Z).")


def partitions(
    batch: DocumentBatch, fields: Sequence[str], *, rows_keep_fields: bool
) -> Iterator[tuple[str, DocumentBatch]]:
    """Each partition's folders, as in "lang=en/year=2024/", and its rows in order.

    Args:
        rows_keep_fields: The files hold the values too, so an empty text may share the folder of null, as in Hive.
    """
    columns = [_folders(batch, field, rows_keep_fields) for field in fields]
    rows: dict[tuple[str, ...], list[int]] = {}
    for row, folders in enumerate(zip(*columns, strict=True)):
        rows.setdefault(folders, []).append(row)
    for folders in sorted(rows):
        yield "".join(f"{folder}/" for folder in folders), batch.take(rows[folders])


def _folders(batch: DocumentBatch, field: str, rows_keep_fields: bool) -> Iterator[str]:
    key = re.sub(r"^[._]", _percent_encoded, _escaped(field))  # Other tools skip such folders.
    known: dict[str | None, str] = {None: f"{key}={NULL}"}
    for row, value in enumerate(batch.column(field)):
        if isinstance(value, dict | list | tuple | bytes):
            raise ValueError(
                f"{batch.locate(row)}: partition_by needs text, a number, a boolean or a date in {field!r}, "
                f"not {reprlib.repr(value)}"
            )
        if value == "" and not rows_keep_fields:
            raise ValueError(
                f"{batch.locate(row)}: {field!r} is an empty text, which cannot name a folder: Spark would refuse "
                "the whole dataset. Make it null or a word before the writer, or partition by another field"
            )
        if (text := _text(value) or None) not in known:
            known[text] = f"{key}={_LIKE_NULL.sub(_percent_encoded, _escaped(text or ''))}"
            if len(known[text].encode()) > _LONGEST_NAME_BYTES:
                raise ValueError(
                    f"{batch.locate(row)}: {field!r} is {reprlib.repr(value)}, which is too long for "
                    f"partition_by: a folder's name has at most {_LONGEST_NAME_BYTES} bytes"
                )
        yield known[text]


def _text(value: Any) -> str | None:
    if value is None:
        return None
    return str(value).lower() if isinstance(value, bool) else str(value)


def _escaped(text: str) -> str:
    return _UNSAFE.sub(_percent_encoded, text)


def _percent_encoded(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode("utf-8", "surrogatepass"))
