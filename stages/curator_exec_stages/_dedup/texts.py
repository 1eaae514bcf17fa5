"""The text that a dedup stage compares."""

from __future__ import annotations

from collections.abc import Sequence

from curator_exec_stages._documents.batch import DocumentBatch


def texts_of(batch: DocumentBatch, fields: Sequence[str]) -> list[str | None]:
    """The text of each row, with several fields joined."""
    columns = [batch.column(field) for field in fields]
    for field, values in zip(fields, columns, strict=True):
        for row, value in enumerate(values):
            if not isinstance(value, str | None):
                raise TypeError(
                    f"{batch.locate(row)}: field {field!r} holds {type(value).__name__}, not text. "
                    'Name the text inside it with a path, such as "messages[*].content"'
                )
    if len(columns) == 1:
        return columns[0]
    return ["\n".join(filter(None, values)) for values in zip(*columns, strict=True)]
