"""Reading Parquet."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

from curator_exec import storage
from curator_exec.toolkit import checks
from curator_exec_stages._base.folder_fields import fields_of
from curator_exec_stages._base.input_file import DatasetFile, InputFile
from curator_exec_stages._base.listing import Listing, Paths
from curator_exec_stages._base.messages import some
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.pieces import Span
from curator_exec_stages._base.reading import BATCH_BYTES, COLUMNS, DocumentReader, Sized
from curator_exec_stages._base.storage import Options
from curator_exec_stages._documents.batch import DocumentBatch, from_store
from curator_exec_stages._documents.origin import Origin
from curator_exec_stages._documents.paths import parse_path
from curator_exec_stages._documents.stores import ArrowRows

# Up to this many bytes of an object's chosen columns are fetched at once, in as few requests as Arrow can.
_PREFETCH_BYTES = 64 << 20


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Adds the file's name to Arrow's errors."""
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from error


class ParquetReader(DocumentReader):
    """Reads Parquet into `DocumentBatch` tasks that stay in Arrow form.

    A Delta table, which needs the `delta` extra, gives the rows of its latest version.

    A Delta table with column mapping is refused, and so are other table formats, such as Iceberg. Page checksums are
    verified, and a column of Parquet's JSON type gives values. A large file is split at its row groups.

    Args:
        path: A file, a folder, a glob or a URL, or a list of them. A `key=value` subfolder adds a field.
        columns: Read only these fields, which may be paths. One that a file lacks is null in its rows.
        binary_as_string: Read binary columns as UTF-8 text.
        batch_bytes: About how much data makes one batch.
        files_per_task: How many small files may share a batch. By default they do only when there are many.
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = (".parquet", ".parq", ".pq")
    _magic = b"PAR1"

    def __init__(
        self,
        path: Paths,
        *,
        columns: Sequence[str] | None = None,
        binary_as_string: bool = False,
        batch_bytes: int = BATCH_BYTES,
        files_per_task: int | None = None,
        storage_options: Options = None,
    ) -> None:
        super().__init__(
            path, batch_bytes=batch_bytes, files_per_task=files_per_task, storage_options=storage_options
        )
        refuse(type(self).__name__, locals(), columns=COLUMNS, binary_as_string=checks.FLAG)
        self.columns = None if columns is None else tuple(columns)
        self.binary_as_string = binary_as_string

    def _footer(self, file: InputFile) -> Any:
        """The file's metadata, or None if it is damaged: the task that reads it then reports that."""
        import pyarrow.parquet as pq

        with contextlib.suppress(ValueError), self._open(file, 0) as opened, naming(file.shown):
            return pq.read_metadata(opened)
        return None

    def _check_input(self, listing: Listing) -> None:
        """Refuses a column that no file has. Usually the first file settles that."""
        missing, names = list(self.columns or ()), []
        for file in listing.files:
            if not missing:
                return
            if (footer := self._footer(file)) is None:
                continue
            schema = footer.schema.to_arrow_schema()
            names += [name for name in schema.names if name not in names]
            missing = [c for c in missing if not _selector(c, schema) and c not in fields_of(file)]
        if missing and names and not listing.is_partial:
            others = f", nor has any of the other {len(listing.files) - 1} files" if listing.files[1:] else ""
            raise ValueError(
                f"{listing.files[0].shown} has no column {some(missing)}{others}; "
                f"{'they have' if others else 'it has'} {some(names, 30)}"
            )

    def _spans(self, file: InputFile) -> Iterator[Span]:
        if file.size <= self.batch_bytes // 2 or (footer := self._footer(file)) is None:
            yield Span(file)
            return
        start, size = 0, 0
        for index in range(footer.num_row_groups):
            group = footer.row_group(index).total_byte_size
            if size and size + group > self.batch_bytes:
                yield Span(file, start, index)
                start, size = index, 0
            size += group
        yield Span(file, start, footer.num_row_groups)

    def _batches(self, span: Span) -> Iterator[Sized]:
        return self._read(
            span
        )  # It adds the folders' fields itself, as typed columns, if `columns` has them.

    def _read(self, span: Span) -> Iterator[Sized]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from curator_exec_stages._formats import parquet_batches

        origin = Origin(span.file.shown, "row")
        is_one_request = self.columns is None and span.end is None and span.file.size <= storage.REQUEST_BYTES
        with self._open(span.file, None if is_one_request else 0) as file, naming(origin.path):
            footer = pq.read_metadata(file)
            groups = list(range(footer.num_row_groups))[span.start : span.end]
            own, added = self._chosen(footer.schema.to_arrow_schema(), span.file)
            chunks = parquet_batches.chunks_of(footer, groups, own)
            request = storage.locate(span.file.path).request_bytes
            fetched = sum(chunk.total_compressed_size for chunk in chunks)
            prefetches = (
                request >= storage.REQUEST_BYTES and not is_one_request and fetched <= _PREFETCH_BYTES
            )
            parquet = pq.ParquetFile(
                file,
                metadata=footer,
                buffer_size=request,
                pre_buffer=prefetches,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=_int96_unit(file, footer, groups, chunks),
            )
            number = 1 + sum(footer.row_group(index).num_rows for index in range(span.start))
            for table, size in parquet_batches.tables_of(parquet, groups, own, self.batch_bytes):
                numbers = range(number, number + table.num_rows)
                if self.binary_as_string:
                    table = parquet_batches.binary_as_string(table, origin, number)
                for field, value in added.items():
                    table = table.append_column(field, pa.repeat(value, len(numbers)))
                yield (
                    _without_deleted(from_store(ArrowRows(table), origin, numbers), span.file, numbers),
                    size,
                )
                number = numbers.stop

    def _chosen(self, schema: Any, file: InputFile) -> tuple[list[str] | None, dict[str, Any]]:
        """The columns to read from the file, and the one value of each column that it lacks."""
        import pyarrow as pa

        if len(set(schema.names)) < len(schema.names):
            raise ValueError(f"{file.shown} has two columns of one name: {some(schema.names)}")
        folders = {name: value for name, value in fields_of(file).items() if name not in schema.names}
        if self.columns is None:
            return None, folders
        selectors = {column: _selector(column, schema) for column in self.columns}
        own = list(dict.fromkeys(filter(None, selectors.values())))
        roots = {root for column, found in selectors.items() if found for root in parse_path(column).roots}
        absent = (
            c if c in folders else parse_path(c).roots[-1] for c, found in selectors.items() if not found
        )
        return own, {name: folders.get(name, pa.scalar(None)) for name in absent if name not in roots}


def _without_deleted(batch: DocumentBatch, file: InputFile, numbers: range) -> DocumentBatch:
    """`batch`, which has the rows `numbers` of `file`, without those that its table's log has deleted."""
    if not (isinstance(file, DatasetFile) and file.deleted):
        return batch
    import numpy as np

    deleted = np.unpackbits(np.frombuffer(file.deleted, np.uint8), count=numbers.stop - 1)
    return batch.filter(deleted[numbers.start - 1 :] == 0)


def _selector(path: str, fields: Any) -> str | None:
    """Arrow's name for what must be read of `fields` to reach `path`: structs in part, and lists whole."""
    import pyarrow as pa

    by_name = {field.name: field for field in fields}
    root = next((name for name in parse_path(path).roots if name in by_name), None)
    if root is None or root == path:
        return root
    kind, rest = by_name[root].type, path[len(root) :]
    if pa.types.is_struct(kind) and rest.startswith("."):
        inner = _selector(rest[1:], kind)
        return inner and f"{root}.{inner}"
    return root if pa.types.is_nested(kind) else None


def _int96_unit(file: IO[bytes], footer: Any, groups: list[int], chunks: Sequence[Any]) -> str:
    """The unit for Spark's old timestamps: microseconds, unless some have nanoseconds and all fit that unit.

    Spark cannot read a column of nanoseconds back, and in them 9999-12-31 silently wraps round to 1816.
    """
    import pyarrow.parquet as pq

    if not (columns := list({c.path_in_schema: None for c in chunks if c.physical_type == "INT96"})):
        return "us"
    fine, coarse = (
        pq.ParquetFile(file, metadata=footer, coerce_int96_timestamp_unit=unit).read_row_groups(
            groups, columns, use_threads=False
        )
        for unit in ("ns", "us")
    )
    rounded = fine.cast(coarse.schema, safe=False)
    return "ns" if rounded.equals(coarse) and not rounded.cast(fine.schema).equals(fine) else "us"
