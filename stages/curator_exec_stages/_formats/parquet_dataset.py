"""Parquet files that form one dataset: each is written on its own, and all get one schema at the end."""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs
import pyarrow as pa
import pyarrow.parquet as pq

from curator_exec.storage import Location
from curator_exec_stages._base.output_folder import OutputFolder
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._documents.arrow import CAST_HINT, width
from curator_exec_stages._documents.batch import source_of
from curator_exec_stages._documents.features import features_of, with_features
from curator_exec_stages._formats import schemas
from curator_exec_stages._formats.parquet_reader import naming

# A JSON object in each file's metadata. The version of its format is in the key.
_NOTE = b"curator_exec.v1"
_THREADS = 8
# Every file gets every column, so keys that are data would make the output grow with the square of the input.
_MOST_ADDED_COLUMNS = 5000


@attrs.frozen
class _File:
    """A written file.

    Attributes:
        own: Its schema before any widening. A later run merges these, so that a field or a type leaves the
            dataset together with the input that brought it.
        sources: For each field, the input file of its first value.
        partitions: The type of each field that is only in the names of its folders, unless that is null.
    """

    path: str
    schema: Any
    own: Any
    sources: dict[str, str]
    partitions: dict[str, str]

    def source(self, clash: schemas.Clash) -> str:
        return self.sources.get(clash.args[0][0], self.path)


def encode(table: Any, batch: DocumentBatch, compression: str | None, in_folders: Any) -> bytes:
    """The file for `table`, which holds the rows of `batch` less the columns `in_folders`."""
    sources = {
        field: os.path.basename(source_of(batch, _first_value(column)))
        for field, column in zip(table.schema.names, table.columns, strict=True)
        if column.null_count < len(column)
    }
    partitions = {
        field.name: str(getattr(field.type, "value_type", field.type))
        for field, column in zip(in_folders.schema, in_folders.columns, strict=True)
        if column.null_count < len(column)
    }
    return _bytes(
        table, table.schema.metadata or {}, {"sources": sources, "partitions": partitions}, compression
    )


def _first_value(column: Any) -> int:
    """Arrow's own `index` would import pandas."""
    return int(column.is_valid().to_pylist().index(True)) if column.null_count else 0


def _bytes(table: Any, metadata: dict[bytes, bytes], note: dict[str, Any], compression: str | None) -> bytes:
    sink = pa.BufferOutputStream()
    table = table.replace_schema_metadata({**metadata, _NOTE: json.dumps(note)})
    pq.write_table(table, sink, compression=compression or "none", write_page_checksum=True)
    return bytes(sink.getvalue())


def unify(places: Mapping[str, Location], folder: OutputFolder, compression: str | None) -> dict[str, str]:
    """Rewrite the files whose schema is not the union of all. Returns the types of the partitions' fields."""

    def inspect(path: str) -> _File:
        with places[path].open() as file, naming(str(folder.location / path)):
            schema = pq.read_schema(file)
        note = json.loads((schema.metadata or {}).get(_NOTE, b"{}"))
        own = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(note["own"]))) if "own" in note else schema
        return _File(path, schema, own, note.get("sources", {}), note.get("partitions", {}))

    def rewrite(old: _File) -> None:
        with places[old.path].open() as file, naming(str(folder.location / old.path)):
            table = pq.ParquetFile(file).read(use_threads=False)
        try:
            table = schemas.conform(schemas.conform(table, old.own), whole)
        except schemas.Clash as clash:
            field = clash.args[0][0]
            wider = (f for f in files if field in f.sources and f.own.field(field) != old.own.field(field))
            raise _clash_error(clash, old, next(wider, old)) from None
        own = base64.b64encode(old.own.remove_metadata().serialize()).decode()
        note = {"sources": old.sources, "partitions": old.partitions, "own": own}
        # Hugging Face ignores a feature whose column has another type now. What pandas noted would be wrong.
        metadata = with_features(table, features | features_of(old)).schema.metadata or {}
        folder.put(old.path, _bytes(table, metadata, note, compression))

    with ThreadPoolExecutor(_THREADS) as pool:
        files = list(pool.map(inspect, places))
        whole = _union(files)
        features = {field: feature for file in files for field, feature in features_of(file).items()}
        list(pool.map(rewrite, [file for file in files if file.schema != whole]))
    return _partition_types(files)


def _partition_types(files: Sequence[_File]) -> dict[str, str]:
    first: dict[str, _File] = {}
    merged: dict[str, str] = {}
    for file in files:
        for field, kind in file.partitions.items():
            other = first.setdefault(field, file)
            if merged.setdefault(field, kind) != kind:
                try:
                    one, another = (
                        [pa.field(field, pa.type_for_alias(alias))] for alias in (merged[field], kind)
                    )
                    merged[field] = str(schemas.merge_fields(one, another)[0].type)
                except ValueError:
                    raise _clash_error(schemas.Clash((field,), merged[field], kind), other, file) from None
    return merged


def _union(files: Sequence[_File]) -> Any:
    whole: Any = files[0].own if files else None
    most = _MOST_ADDED_COLUMNS + max((_width(file.own) for file in files), default=0)
    for file in files:
        try:
            if file.own != whole:
                whole = pa.schema(schemas.merge_fields(whole, file.own))
                if _width(whole) > most:
                    raise _width_error(whole)
        except schemas.Clash as clash:
            other = next((earlier for earlier in files if schemas.clashes(earlier.own, file.own)), files[0])
            raise _clash_error(clash, other, file) from None
    return whole


def _width(schema: Any) -> int:
    return width(pa.struct(schema))


def _width_error(schema: Any) -> ValueError:
    widest = max(schema, key=lambda field: width(field.type))
    problem = (
        f"has so many different keys that each file would need over {_MOST_ADDED_COLUMNS:,} empty columns"
    )
    if width(widest.type) < len(schema):
        return ValueError(f"the input {problem}: select the fields to keep, or write JSONL")
    return ValueError(f"field {widest.name!r} {problem}. {CAST_HINT.format(widest.name)}")


def _clash_error(clash: schemas.Clash, first: _File, second: _File) -> ValueError:
    path, one, other = clash.args
    return ValueError(
        f"field {'.'.join(path)!r} is {one} in {first.source(clash)} but {other} in {second.source(clash)}. "
        f"{CAST_HINT.format(path[0])}"
    )
