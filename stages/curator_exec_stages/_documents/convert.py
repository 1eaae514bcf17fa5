"""A batch's rows as JSON lines."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from curator_exec_stages._documents import jsontext
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._documents.changed import as_list, base_and_changes, with_changes
from curator_exec_stages._documents.mixed import MixedRows
from curator_exec_stages._documents.stores import ArrowRows, JsonRows, LooseJsonRows, Store


def json_lines(batch: DocumentBatch) -> list[bytes]:
    """Each row as strict JSON, without a line end. Values that were read as JSON keep their bytes."""
    return _lines(batch._store, batch.locate)


def json_text(batch: DocumentBatch) -> bytes:
    """The rows of `json_lines`, each followed by a line feed."""
    store = batch._store
    return store.text if type(store) is JsonRows else b"\n".join([*json_lines(batch), b""])


def _lines(store: Store, locate: Callable[[int], str]) -> list[bytes]:
    base, changes = base_and_changes(store)
    if isinstance(base, JsonRows):
        stored = list(map(jsontext.strict, base.rows()) if isinstance(base, LooseJsonRows) else base.rows())
    elif isinstance(base, MixedRows):
        stored = base.gather([_lines(*located) for located in base.locators(locate)])
    else:
        return _encoded(map(jsontext.encode, _json_ready(store)), locate)
    if not changes:
        return stored
    rows = zip(stored, *map(as_list, changes.values()), strict=True)
    return _encoded(
        (jsontext.with_members(row[0], zip(changes, row[1:], strict=True)) for row in rows), locate
    )


def _json_ready(store: Store) -> list[dict[str, Any]]:
    base, changes = base_and_changes(store)
    if isinstance(base, ArrowRows):
        from curator_exec_stages._documents.arrow import with_times_as_text

        store = with_changes(ArrowRows(with_times_as_text(base.table)), changes)
    return store.exact_dicts()


def _encoded(encoding: Iterable[bytes], locate: Callable[[int], str]) -> list[bytes]:
    lines: list[bytes] = []
    try:
        for line in encoding:
            lines.append(line)
    except TypeError as error:
        raise TypeError(f"{locate(len(lines))}: {error}") from None
    return lines
