"""Writing Parquet."""

from __future__ import annotations

from collections.abc import Mapping
from typing import IO, Any

from curator_exec import RunInfo, SpecError
from curator_exec_stages._documents import DocumentBatch, jsontext
from curator_exec_stages._documents.batch import source_files
from curator_exec_stages._formats.listing import some
from curator_exec_stages._formats.output import Mode
from curator_exec_stages._formats.parquet_reader import ParquetReader, naming
from curator_exec_stages._formats.storage import Options, PathLike, open_file
from curator_exec_stages._formats.writing import DocumentWriter

_CODECS = ("zstd", "snappy", "gzip", "lz4", "brotli", None)
_SOURCE_KEY = b"curator_exec.source"


class ParquetWriter(DocumentWriter):
    """Writes each batch as a Parquet file in a folder, and returns the file's path.

    When the run ends, files that lack a field or hold it in a narrower type are rewritten, so that all have
    one schema and any tool reads the folder whole.

    Args:
        path: The folder, or a URL.
        mode: For output that is already there: "overwrite", "append" or "error".
        compression: A Parquet codec, or None.
        types: Casts by field: "json" (any value as JSON text), "string" (likewise, but text stays as it is),
            or an Arrow type's name such as "int64".
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = ParquetReader._extensions
    _extension = ".parquet"

    def __init__(
        self,
        path: PathLike,
        *,
        mode: Mode = "overwrite",
        compression: str | None = "zstd",
        types: Mapping[str, str] | None = None,
        storage_options: Options = None,
    ) -> None:
        super().__init__(path, mode=mode, storage_options=storage_options)
        owner = type(self).__name__
        if compression not in _CODECS:
            raise SpecError(f"{owner}: compression={compression!r}: use one of {_CODECS}")
        try:
            self.types = dict(types or {})
            for alias in self.types.values():
                _arrow_type(alias)
        except (TypeError, ValueError, AttributeError):
            raise SpecError(
                f'{owner}: types={types!r}: map each field to "json", "string" or an Arrow type such as "int64"'
            ) from None
        self.compression = compression

    def _write(self, batch: DocumentBatch, file: IO[bytes]) -> None:
        import pyarrow as pa

        from curator_exec_stages._formats import schemas

        casts = {field: _cast(batch, field, alias) for field, alias in self.types.items()}
        for field in casts:
            batch = batch.with_column(field, [None] * len(batch))
        table = batch.to_arrow()
        for field, array in casts.items():
            table = table.set_column(table.schema.get_field_index(field), field, array)
        if not table.num_columns:
            table = pa.table({schemas.PLACEHOLDER.name: pa.nulls(len(batch))})
        source = some(source_files(batch), 3).encode(errors="backslashreplace")
        self._store(schemas.storable(table), {**(table.schema.metadata or {}), _SOURCE_KEY: source}, file)

    def _store(self, table: Any, metadata: dict[bytes, bytes], file: IO[bytes]) -> None:
        import pyarrow.parquet as pq

        table = table.replace_schema_metadata(metadata)
        pq.write_table(table, file, compression=self.compression or "none", write_page_checksum=True)

    def after_run(self, run: RunInfo) -> None:
        self._unify(self._folder.settle(run))
        self._folder.seal()

    def _unify(self, paths: list[str]) -> None:
        from concurrent.futures import ThreadPoolExecutor

        import pyarrow as pa
        import pyarrow.parquet as pq

        from curator_exec_stages._formats import schemas

        def schema_of(path: str) -> Any:
            with open_file(path, self._folder.options) as file, naming(path):
                return pq.read_schema(file)

        def rewrite(path: str) -> None:
            with open_file(path, self._folder.options) as file, naming(path):
                table = pq.ParquetFile(file).read(use_threads=False)
            try:
                table = schemas.conform(table, whole)
            except schemas.Clash as clash:
                raise _clash_error(clash, _source(path, found[path]), "other files") from None
            with self._folder.replace(path) as file:
                self._store(table, {_SOURCE_KEY: _source(path, found[path]).encode()}, file)

        paths = [path for path in paths if path.endswith(self._extension)]
        with ThreadPoolExecutor(8) as pool:
            found = dict(zip(paths, pool.map(schema_of, paths), strict=True))
            whole = None
            for path, schema in found.items():
                try:
                    whole = (
                        schema
                        if whole is None or whole == schema
                        else pa.schema(schemas.merge_fields(whole, schema))
                    )
                except schemas.Clash as clash:
                    other = next(
                        (_source(p, s) for p, s in found.items() if schemas.clashes(s, schema)), "other files"
                    )
                    raise _clash_error(clash, other, _source(path, schema)) from None
            list(pool.map(rewrite, [path for path, schema in found.items() if schema != whole]))


def _source(path: str, schema: Any) -> str:
    return str((schema.metadata or {}).get(_SOURCE_KEY, path.encode()).decode())


def _clash_error(clash: ValueError, first: str, second: str) -> ValueError:
    from curator_exec_stages._documents.arrow import CAST_HINT

    path, one, other = clash.args
    return ValueError(
        f"field {'.'.join(path)!r} is {one} in {first} but {other} in {second}. {CAST_HINT.format(path[0])}"
    )


def _arrow_type(alias: str) -> Any:
    import pyarrow as pa

    return pa.string() if alias == "json" else pa.type_for_alias(alias)


def _cast(batch: DocumentBatch, field: str, alias: str) -> Any:
    import pyarrow as pa

    from curator_exec_stages._documents.arrow import to_array

    values = batch.column(field)
    if alias in ("json", "string") or any(isinstance(value, str) for value in values):
        values = [
            v if v is None or (isinstance(v, str) and alias != "json") else jsontext.encode(v).decode()
            for v in values
        ]
    array, kind = to_array(values, field, batch.locate), _arrow_type(alias)
    try:
        return array.cast(kind)
    except pa.ArrowException:
        for row in range(len(array)):
            try:
                array.slice(row, 1).cast(kind)
            except pa.ArrowException as error:
                raise ValueError(
                    f"{batch.locate(row)}: field {field!r} cannot become {alias}: {error}"
                ) from None
        raise
