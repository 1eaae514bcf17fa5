"""Converts between a row and the files of a WebDataset sample.

A file's extension says what it holds. Where a field holds something else, such as a list under the name "embedding",
the comment in the file's tar header says so. Other programs ignore that comment.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from curator_exec_stages._documents import jsontext
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._documents.samples import Originals, SampleRows, originals_of
from curator_exec_stages._documents.stores import DictRows
from curator_exec_stages._documents.values import same
from curator_exec_stages._formats.json_rows import TOO_DEEP, is_too_deep

KEY = "__key__"
_TEXT, _JSON, _CLASS = "curator-exec text", "curator-exec json", "class"
_KINDS = {
    **dict.fromkeys(("txt", "text", "caption", "transcript"), _TEXT),
    **dict.fromkeys(("json", "jsn"), _JSON),
    "cls": _CLASS,
}
_INTEGER = re.compile(r"\s*-?[0-9]{1,18}\s*")
_NOT_TEXT = re.compile("\\A\ufeff|[\ud800-\udfff]")  # Only JSON would give such a string back.


class SampleFile(NamedTuple):
    """One file of a sample. `field` is its extension, and `comment` is the one in its tar header."""

    field: str
    content: bytes
    comment: str = ""


class Sample(NamedTuple):
    """A row, with its entry of `SampleRows.originals`."""

    row: dict[str, Any]
    originals: Originals


def as_key(name: str) -> str:
    """`name` as a WebDataset key, which ends at the first dot of its last part. Distinct names stay so."""
    folder, slash, last = name.rpartition("/")
    return folder + slash + last.replace("%", "%25").replace(".", "%2E")


def sample_of(row: dict[str, Any], files: Iterable[SampleFile], *, is_strict: bool) -> Sample:
    """`row`, with a field added for each file. One that cannot be decoded raises ValueError, or else stays bytes."""
    originals = {}
    for file in files:
        row[file.field] = file.content
        if kind := _kind(file):
            try:
                value = row[file.field] = _decoded(file.content, kind)
            except ValueError as error:
                if is_strict:
                    raise ValueError(f"its file .{file.field} {error}") from None
                continue
            if value is None or _encoded(file.field, value).content != file.content:
                originals[file.field] = file.content
    return Sample(row, originals)


def sample_store(samples: Sequence[Sample]) -> SampleRows:
    """The store for a batch of these samples."""
    return SampleRows(DictRows([s.row for s in samples]), [s.originals for s in samples])


def samples_in(batch: DocumentBatch) -> Iterator[Sample]:
    """The rows of any batch, whose values must not be changed."""
    return map(Sample, batch._store.exact_dicts(), originals_of(batch._store))


def files_of(sample: Sample) -> Iterator[SampleFile]:
    """A file for each field, except for nulls and for names such as `__key__`."""
    for field, value in sample.row.items():
        if field.startswith("__") and field.endswith("__"):
            continue
        file = _encoded(field, value)
        if (original := sample.originals.get(field)) is not None and _spells(file, original, value):
            yield file._replace(content=original)
        elif value is not None:
            yield file


def _kind(file: SampleFile) -> str | None:
    return (
        file.comment if file.comment in (_TEXT, _JSON) else _KINDS.get(file.field.rpartition(".")[2].lower())
    )


def _decoded(content: bytes, kind: str) -> Any:
    content = content.removeprefix(codecs.BOM_UTF8)
    try:
        text = content.decode()
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8") from None
    if kind != _JSON:
        return int(text) if kind == _CLASS and _INTEGER.fullmatch(text) else text
    if is_too_deep(content):
        raise ValueError(f"is JSON whose {TOO_DEEP}")
    try:
        return jsontext.decode_exactly(content)
    except ValueError:
        raise ValueError("is not JSON") from None


def _encoded(field: str, value: Any) -> SampleFile:
    if isinstance(value, bytes | bytearray | memoryview):
        return SampleFile(field, bytes(value))
    usual = _kind(SampleFile(field, b""))
    if usual == _CLASS and type(value) is int and _INTEGER.fullmatch(str(value)):
        return SampleFile(field, b"%d" % value)
    if isinstance(value, str) and usual != _JSON and not _NOT_TEXT.search(value):
        is_usual = usual == _TEXT or (usual == _CLASS and not _INTEGER.fullmatch(value))
        return SampleFile(field, value.encode(), "" if is_usual else _TEXT)
    return SampleFile(field, jsontext.encode(value), "" if usual == _JSON else _JSON)


def _spells(file: SampleFile, original: bytes, value: Any) -> bool:
    """Whether `original`, in the place of the file's content, would be read as `value`."""
    try:
        return (kind := _kind(file)) is not None and same(_decoded(original, kind), value)
    except ValueError:
        return False
