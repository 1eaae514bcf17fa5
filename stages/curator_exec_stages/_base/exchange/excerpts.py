"""Stores rows as a reference to their input file, since reading them again costs far less than writing a copy."""

from __future__ import annotations

import os
from array import array
from typing import Any, NamedTuple, cast

import xxhash

from curator_exec import storage
from curator_exec.toolkit import FatalError
from curator_exec_stages._documents.batch import DocumentBatch, with_store
from curator_exec_stages._documents.stores import JsonRows, Store

_COMPARED_AT_ONCE = 256 << 10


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
    rows, (origin, *others) = batch._store, batch._origins
    if type(rows) is not JsonRows or others or not _holds(origin.path, origin.offset, rows.text):
        return batch
    stop, digest = origin.offset + len(rows.text), xxhash.xxh3_128_digest(rows.text)
    return with_store(batch, cast(Store, _Excerpt(origin.path, origin.offset, stop, digest, rows.sizes)))


def _holds(path: str, start: int, text: bytes) -> bool:
    if not os.path.isfile(path):
        return False
    with storage.locate(path).open() as file:
        file.seek(start)
        steps = range(0, len(text), _COMPARED_AT_ONCE)
        return all(file.read(len(part := text[at : at + _COMPARED_AT_ONCE])) == part for at in steps)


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
