"""Writing JSON Lines."""

from __future__ import annotations

from collections.abc import Sequence

from curator_exec.toolkit import checks
from curator_exec_stages._base import compression as packing
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.output_folder import Mode
from curator_exec_stages._base.storage import Options, PathLike
from curator_exec_stages._base.writing import DocumentWriter
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._documents.convert import json_text
from curator_exec_stages._formats.jsonl import JsonlReader


class JsonlWriter(DocumentWriter):
    """Writes each batch as a JSON Lines file in a folder, and returns the file's path.

    A row that no stage changed is written byte for byte, and in a changed row the other values keep their bytes. Times
    and decimals become text, bytes become Base64, an Arrow map becomes a list of pairs, and NaN and the infinities
    become null. `DocumentWriter` has the rules that all writers share.

    Args:
        path: The folder, or a URL.
        mode: For output that is already there: "update" (replace only the pipeline's own), "overwrite", "append"
            or "error".
        compression: None, "gzip" or "zstd".
        partition_by: A field, or several. Rows go into subfolders named after their values, as in `lang=en/`.
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = JsonlReader._extensions
    _rows_keep_fields = True

    def __init__(
        self,
        path: PathLike,
        *,
        mode: Mode = "update",
        compression: str | None = None,
        partition_by: str | Sequence[str] | None = None,
        storage_options: Options = None,
    ) -> None:
        codecs = checks.optional(checks.one_of("gzip", "zstd"))
        refuse(type(self).__name__, {"compression": compression}, compression=codecs)
        self.extension = f".jsonl{packing.WRITTEN[compression]}"
        super().__init__(path, mode=mode, partition_by=partition_by, storage_options=storage_options)
        self.compression = compression

    def encode(self, batch: DocumentBatch) -> bytes:
        return packing.compress(json_text(batch), self.compression)
