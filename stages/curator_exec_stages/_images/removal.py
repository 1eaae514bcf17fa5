"""Removing the images whose ids are listed in Parquet files."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from curator_exec import PathUse, ProcessingStage, SpecError, WorkerInfo, storage
from curator_exec.toolkit import checks
from curator_exec_stages._base.listing import list_files
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.storage import Options, PathLike
from curator_exec_stages._base.text_stage import checked_batch
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._images.samples import ids_of


class ImageDuplicatesRemovalStage(ProcessingStage[DocumentBatch, DocumentBatch]):
    """Drops the rows whose id is in a folder's Parquet files, with the reason `duplicate`.

    A row's id is the first that it has of the fields `__id__`, `__key__`, `id` and `path`. A folder with no Parquet
    file, a damaged file or a missing column is refused before the run starts.

    Each worker loads all the ids once. To hold one copy a node, use `.with_(num_workers_per_node=1)`.

    Args:
        removal_parquets_dir: The folder, or a URL. Files without rows are fine.
        duplicate_id_field: The column of ids: text, or integers, which match ids such as "000123".
        storage_options: Passed to fsspec for a URL.
    """

    _ids: set[str | int] | None = None

    def __init__(
        self,
        removal_parquets_dir: PathLike,
        duplicate_id_field: str = "id",
        *,
        storage_options: Options = None,
    ) -> None:
        owner = type(self).__name__
        refuse(
            type(self).__name__, locals(), duplicate_id_field=checks.Rule(checks.TEXT.test, "a column's name")
        )
        self._folder = storage.locate(removal_parquets_dir, storage_options, owner=owner)
        self.removal_parquets_dir = self._folder.path
        self.duplicate_id_field = duplicate_id_field

    def params(self) -> Mapping[str, Any]:
        # Work that was finished with other ids must not be resumed.
        digest = hashlib.sha256()
        with contextlib.suppress(SpecError):  # `preflight` reports a missing folder.
            for path in self._paths():
                with self._folder.at(path).open() as file:
                    while block := file.read(1 << 22):
                        digest.update(block)
        return {**super().params(), "ids": digest.hexdigest()}

    def outputs(self) -> tuple[str, ...]:
        return ()

    def preflight(self) -> None:
        for _ in self._tables():
            pass

    def declared_paths(self) -> list[PathUse]:
        return [
            PathUse(self.removal_parquets_dir, "input", argument="removal_parquets_dir", files=self._paths())
        ]

    def setup(self, worker: WorkerInfo) -> None:
        self._ids = self._load()

    def process(self, task: DocumentBatch) -> DocumentBatch:
        ids = self._ids = self._load() if self._ids is None else self._ids
        listed = (
            name in ids or (name.isdecimal() and int(name) in ids) for name in ids_of(checked_batch(task))
        )
        return task.drop_rows("duplicate" if is_listed else None for is_listed in listed)

    def teardown(self) -> None:
        self._ids = None

    def _paths(self) -> list[str]:
        files = list_files([self.removal_parquets_dir], (".parquet",), self._folder.options).files
        return [file.path for file in files if file.size]

    def _load(self) -> set[str | int]:
        ids: set[str | int] = set()
        for table in self._tables():
            for batch in table.iter_batches(columns=[self.duplicate_id_field]):
                ids.update(batch.column(0).drop_null().to_pylist())
        return ids

    def _tables(self) -> Iterator[Any]:
        """Each Parquet file that has rows, open, once its column of ids is found fit."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        field = self.duplicate_id_field
        for path in self._paths():
            with self._folder.at(path).open() as file:
                try:
                    table = pq.ParquetFile(file)
                except (pa.ArrowException, OSError) as error:
                    raise SpecError(f"{path} is not a whole Parquet file: {error}") from None
                if not table.metadata.num_rows:
                    continue
                schema = table.schema_arrow
                if field not in schema.names:
                    raise SpecError(
                        f"{path} has no column {field!r}: set duplicate_id_field to one of {schema.names}"
                    )
                kind = schema.field(field).type
                kind = kind.value_type if pa.types.is_dictionary(kind) else kind
                if not (
                    pa.types.is_integer(kind)
                    or kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null())
                ):
                    raise SpecError(
                        f"{path}: the column {field!r} holds {kind}, but ids are text or integers"
                    )
                yield table
