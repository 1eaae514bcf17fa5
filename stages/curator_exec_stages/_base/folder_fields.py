"""The fields that `key=value` folders give to the rows below them."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from curator_exec_stages._base.input_file import DatasetFile, InputFile
from curator_exec_stages._base.partitions import NULL
from curator_exec_stages._documents.batch import DocumentBatch, find, with_values

# Only a number that is spelt as Python would spell it, so that 00123 and +49 stay as they are.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def folder_fields(declared: Mapping[str, Mapping[str, str]]) -> dict[str, bytes]:
    """`DatasetFile.fields` for each relative folder that has `key=value` parts.

    A key without a declared type is an integer if all its values are, as in Spark and Arrow, and otherwise text.

    Args:
        declared: For each folder, the names of the Arrow types that its writer recorded, by key.
    """
    texts = {folder: values for folder in declared if (values := values_in(folder))}
    textual = {
        key
        for values in texts.values()
        for key, text in values.items()
        if text is not None and not _INTEGER.fullmatch(text)
    }
    return {
        folder: packed(
            {
                key: _typed(text, declared[folder].get(key, "string" if key in textual else "int64"))
                for key, text in values.items()
            }
        )
        for folder, values in texts.items()
    }


def values_in(folder: str) -> dict[str, str | None]:
    """The text of each `key=value` part of a relative folder."""
    pairs = (part.partition("=") for part in folder.split("/"))
    return {
        unquote(key): None if value == NULL else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }


def _typed(text: str | None, kind: str) -> Any:
    import pyarrow as pa

    scalar = pa.scalar(text, pa.string())
    with contextlib.suppress(ValueError, pa.ArrowException):  # A folder that someone has renamed stays text.
        return scalar.cast(pa.type_for_alias(kind))
    return scalar


def packed(scalars: Mapping[str, Any]) -> bytes:
    """Arrow scalars by name, as `DatasetFile.fields`."""
    import pyarrow as pa

    table, sink = pa.table({name: pa.repeat(v, 1) for name, v in scalars.items()}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def fields_of(file: InputFile) -> Mapping[str, Any]:
    """The Arrow scalars that the folders or the table of `file` give to its rows."""
    return _unpacked(file.fields) if isinstance(file, DatasetFile) else {}


@functools.lru_cache(maxsize=256)
def _unpacked(fields: bytes) -> dict[str, Any]:
    import pyarrow as pa

    table = pa.ipc.open_stream(fields).read_all()
    return {name: table[name][0] for name in table.column_names}


def with_fields_of(file: InputFile, batch: DocumentBatch) -> DocumentBatch:
    """`batch` with the fields of its file's folders. A row that has such a field keeps its own value."""
    added: dict[int, list[Any]] = {}
    for name, scalar in fields_of(file).items():
        change = (name,), scalar.as_py()
        for row, found in enumerate(find(batch, name)):
            if not found:
                added.setdefault(row, []).append(change)
    return with_values(batch, added) if added else batch
