"""Stores rows as a reference to their input file, since reading them again costs far less than writing a copy."""

from __future__ import annotations

from array import array
from typing import Any, NamedTuple, cast

import xxhash

from curator_exec import storage
from curator_exec.toolkit import FatalError
from curator_exec_stages._documents.batch import DocumentBatch, source_of, with_store
from curator_exec_stages._documents.stores import JsonRows, Store


class _Excerpt(NamedTuple):
    """Lines of a local file. Unpickling it gives their rows."""

    path: str
    start: int
    stop: int
    digest: bytes
    sizes: array[int]

    def __reduce__(self) -> tuple[Any, ...]:
        return read_again, tuple(self)


def by_reference(batch: DocumentBatch) -> DocumentBatch:
    """What to pickle for `batch`: itself, unless a local file holds its rows byte for byte."""
    if not isinstance(rows := batch._store, JsonRows) or rows.offset is None:
        return batch
    path, digest = source_of(batch, 0), xxhash.xxh3_128_digest(rows.text)
    return with_store(
        batch, cast(Store, _Excerpt(path, rows.offset, rows.offset + len(rows.text), digest, rows.sizes))
    )


def read_again(path: str, start: int, stop: int, digest: bytes, sizes: array[int]) -> JsonRows:
    """The rows of an excerpt. Raises unless they are still the same."""
    try:
        text = storage.locate(path).read(start, stop)
    except OSError as error:
        fault = f"can no longer be read ({error.strerror})"
    else:
        if xxhash.xxh3_128_digest(text) == digest:
            return JsonRows(text, sizes)
        fault = "has changed"
    raise FatalError(
        f"the input file {path} {fault}, and this stage needs its rows again. Leave the input as it is until the "
        "run has ended, or give the stage a work_dir, in which it then keeps a copy"
    )
