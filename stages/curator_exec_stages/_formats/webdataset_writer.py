"""The writer of WebDataset tars."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Iterator, Sequence

from curator_exec_stages._base.fields import FIELD, field_names, has_field, missing_field
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.output_folder import Mode
from curator_exec_stages._base.storage import Options, PathLike
from curator_exec_stages._base.writing import DocumentWriter
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._formats.sample_files import KEY, SampleFile, as_key, files_of, samples_in


class WebDatasetWriter(DocumentWriter):
    """Writes each batch as a WebDataset tar in a folder, and returns the tar's path.

    Each row is a sample, and each field a file named `KEY.FIELD`. Bytes are written as they are, text as UTF-8, and any
    other value as JSON. A null gives no file, and nor does a field with a name like `__key__`. `WebDatasetReader` gives
    the same values back, and a file that no stage changed keeps its bytes. Equal batches give identical tars.

    Args:
        path: The folder, or a URL.
        key_field: The field that names each sample, which must differ within a batch. In another field than
            `__key__` it may be an integer or a file's path, and dots in its last part are escaped as `%2E`.
        mode: For output that is already there: "update" (replace only the pipeline's own), "overwrite", "append"
            or "error".
        partition_by: A field, or several. Rows go into subfolders named after their values, as in `lang=en/`.
        storage_options: Passed to fsspec for a URL.
    """

    extension = ".tar"
    _rows_keep_fields = True

    def __init__(
        self,
        path: PathLike,
        *,
        key_field: str = KEY,
        mode: Mode = "update",
        partition_by: str | Sequence[str] | None = None,
        storage_options: Options = None,
    ) -> None:
        refuse(type(self).__name__, locals(), key_field=FIELD)
        super().__init__(path, mode=mode, partition_by=partition_by, storage_options=storage_options)
        self.key_field = key_field

    def encode(self, batch: DocumentBatch) -> bytes:
        with tarfile.open(fileobj=(output := io.BytesIO()), mode="w", encoding="utf-8") as tar:
            for key, file in self._members(batch):
                member = tarfile.TarInfo(f"{key}.{file.field}")  # It has no time and no owner.
                member.size = len(file.content)
                member.pax_headers = {"comment": file.comment} if file.comment else {}
                tar.addfile(member, io.BytesIO(file.content))
        return output.getvalue()

    def _members(self, batch: DocumentBatch) -> Iterator[tuple[str, SampleFile]]:
        """Each file with its key. A row that would not read back as it is raises ValueError."""
        if not has_field(batch, self.key_field):
            error = missing_field(self.key_field, field_names(batch), where=batch.locate(0))
            raise type(error)(f"{error}. Set key_field to a field that tells the rows apart")
        rows: dict[str, int] = {}
        for row, (value, sample) in enumerate(
            zip(batch.column(self.key_field), samples_in(batch), strict=True)
        ):
            try:
                key, files = self._key(value), list(files_of(sample))
                if (first := rows.setdefault(key, row)) != row:
                    raise ValueError(
                        f"its key {key!r} is also that of {batch.locate(first)}. For tars whose keys repeat, use "
                        "WebDatasetReader(..., prefix_keys=True)"
                    )
                if not files:
                    raise ValueError("it has no field to write as a file")
                if unfit := [file.field for file in files if "/" in file.field or "\0" in file.field]:
                    raise ValueError(f"the field {unfit[0]!r} cannot be a file's extension: rename it")
            except (TypeError, ValueError) as error:
                raise ValueError(f"{batch.locate(row)}: {error}") from None
            yield from ((key, file) for file in files)

    def _key(self, value: object) -> str:
        if type(value) not in (str, int):
            raise ValueError(
                f"its key, {self.key_field!r}, is a {type(value).__name__}, not text or an integer"
            )
        key = str(value)
        if self.key_field != KEY:
            key = as_key("/".join(filter(None, key.split("/"))))
        parts = key.split("/")
        if {"", ".", ".."} & set(parts) or "." in parts[-1] or "\0" in key:
            raise ValueError(f"the key {key!r} must be a relative path with no dot in its name")
        return key
