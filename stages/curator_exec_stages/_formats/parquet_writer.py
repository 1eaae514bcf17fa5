"""Writing Parquet."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from curator_exec import RunInfo, claim_output, storage
from curator_exec.toolkit import checks, digest
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.output_folder import Mode
from curator_exec_stages._base.storage import Options, PathLike
from curator_exec_stages._base.writing import DocumentWriter
from curator_exec_stages._documents import DocumentBatch, jsontext
from curator_exec_stages._documents.batch import find, with_values
from curator_exec_stages._documents.paths import Location, parse_path
from curator_exec_stages._formats.parquet_reader import ParquetReader

_CODECS = checks.optional(checks.one_of("zstd", "snappy", "gzip", "lz4", "brotli"))


class ParquetWriter(DocumentWriter):
    """Writes each batch as a Parquet file in a folder, and returns the file's path.

    When the run ends, files that lack a field or hold it in a narrower type are rewritten, so that all have
    one schema and any tool reads the folder whole.

    Integers beside floats become floats if they fit exactly, and timestamps in different zones become UTC. Timestamps
    are stored in microseconds, which Spark reads, unless a value needs nanoseconds. An object that never has a field
    gets the null field `_empty`.

    Any other clash of types is an error that names the field, and a clash between files shows only at the end of the
    run. So are a lone surrogate, an integer beyond 64 bits, nesting deeper than 48, and keys that are data, such as
    URLs. `types` resolves all of these. Use it also for what Spark cannot read, such as 16-bit floats and times of day.
    Spark cannot read Brotli either, or two fields whose names differ only in case.

    Args:
        path: The folder, or a URL.
        mode: For output that is already there: "update" (replace only the pipeline's own), "overwrite", "append"
            or "error".
        compression: A Parquet codec, or None.
        types: Casts by field or field path: "json" (any value, in Parquet's JSON type), "string" (JSON text, but
            text stays as it is), or an Arrow type's name such as "int64".
        partition_by: A field, or several. Rows go into subfolders named after their values, as in `lang=en/`.
            As in Hive, a top-level field is then in the folder's name only.
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = ParquetReader._extensions
    _preload = (
        __name__,
        "curator_exec_stages._formats.parquet_dataset",
        "curator_exec_stages._documents.json_table",
    )
    _takes_tables = True
    extension = ".parquet"

    def __init__(
        self,
        path: PathLike,
        *,
        mode: Mode = "update",
        compression: str | None = "zstd",
        types: Mapping[str, str] | None = None,
        partition_by: str | Sequence[str] | None = None,
        storage_options: Options = None,
    ) -> None:
        super().__init__(path, mode=mode, partition_by=partition_by, storage_options=storage_options)
        casts = checks.Rule(
            _are_casts, 'a mapping of each field to "json", "string" or a type such as "int64"'
        )
        values = {"compression": compression, "types": types}
        refuse(type(self).__name__, values, compression=_CODECS, types=casts)
        self.types = dict(types or {})
        self.compression = compression

    def encode(self, batch: DocumentBatch) -> bytes:
        import pyarrow as pa

        from curator_exec_stages._formats import parquet_dataset, schemas

        columns: dict[str, Any] = {}
        nested: dict[Location, Any] = {}
        for field, alias in self.types.items():
            if parse_path(field).is_name:
                columns[field] = _cast(batch.column(field), field, alias, batch.locate)
                batch = batch.with_column(field, [None] * len(batch))
            else:
                batch, locations = _cast_at_path(batch, field, alias)
                nested |= dict.fromkeys(locations, _arrow_type(alias))
        table = batch.to_arrow()
        for field, array in columns.items():
            table = table.set_column(table.schema.get_field_index(field), field, array)
        for location, kind in nested.items():
            table = schemas.conform(
                table, pa.schema(schemas.retyped(pa.struct(table.schema), location, kind))
            )
        # Arrow refuses a dataset whose files have a column of the same name as its folders.
        in_folders = table.select([field for field in self.partition_by if field in table.schema.names])
        table = table.drop_columns(in_folders.schema.names)
        if not table.num_columns:
            table = pa.table({schemas.PLACEHOLDER.name: pa.nulls(len(batch))})
        table = schemas.in_microseconds(table, keep={*columns, *(str(location[0]) for location in nested)})
        table = schemas.storable(table)
        claim_output("", self._schema_note(bytes(table.schema.remove_metadata().serialize())))
        return parquet_dataset.encode(table, batch, self.compression, in_folders)

    def _schema_note(self, schema: bytes = b"") -> str:
        """It names the folder too, since a filter may have writers of its own."""
        return f"schema:{digest(self._folder.path)}:{digest(schema) if schema else ''}"

    def _finish(self, run: RunInfo, files: Mapping[str, storage.Location]) -> Mapping[str, str]:
        ours = {name: file for name, file in files.items() if name.endswith(self.extension)}
        if not self.partition_by and self._have_one_schema(run, ours):
            return {}
        from curator_exec_stages._formats import parquet_dataset

        return parquet_dataset.unify(ours, self._folder, self.compression)

    def _have_one_schema(self, run: RunInfo, names: Iterable[str]) -> bool:
        """Whether the workers' notes prove it, so that the driver need not open every file."""
        prefix = f"\0{self._schema_note()}"
        are_new = not run.resumed and all((self._folder.location / name).path in run.notes for name in names)
        return are_new and sum(claim.startswith(prefix) for claim in run.claimed) == 1


def _are_casts(types: Any) -> bool:
    try:
        for alias in dict(types or {}).values():
            _arrow_type(alias)
    except (TypeError, ValueError, AttributeError):
        return False
    return True


def _arrow_type(alias: str) -> Any:
    import pyarrow as pa

    return pa.json_() if alias == "json" else pa.type_for_alias(alias)


def _as_text(value: Any, as_json: bool) -> str | None:
    if value is None or (isinstance(value, str) and not as_json):
        return value
    text = jsontext.encode(value)
    return str(jsontext.decode(text)) if text.startswith(b'"') and not as_json else text.decode()


def _cast_at_path(batch: DocumentBatch, path: str, alias: str) -> tuple[DocumentBatch, set[Location]]:
    """`batch` with the values that `path` reaches cast, and where they are, with 0 for any list position."""
    found = [(row, *located) for row, each in enumerate(find(batch, path)) for located in each]
    array = _cast([value for _, _, value in found], path, alias, lambda at: batch.locate(found[at][0]))
    changes: dict[int, list[tuple[Location, Any]]] = {}
    for (row, location, _), value in zip(found, array.to_pylist(), strict=True):
        changes.setdefault(row, []).append((location, value))
    locations = {tuple(step if isinstance(step, str) else 0 for step in where) for _, where, _ in found}
    return with_values(batch, changes), locations


def _cast(values: list[Any], field: str, alias: str, locate: Callable[[int], str]) -> Any:
    import pyarrow as pa

    from curator_exec_stages._documents.arrow import to_array

    if alias in ("json", "string") or any(isinstance(value, str) for value in values):
        values = [_as_text(value, alias == "json") for value in values]
    array, kind = to_array(values, field, locate), _arrow_type(alias)
    try:
        return array.cast(kind)
    except pa.ArrowException:
        for row in range(len(array)):
            try:
                array.slice(row, 1).cast(kind)
            except pa.ArrowException as error:
                raise ValueError(f"{locate(row)}: field {field!r} cannot become {alias}: {error}") from None
        raise
