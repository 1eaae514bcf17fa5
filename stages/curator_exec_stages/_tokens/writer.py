"""Writing token ids as Megatron's indexed datasets."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from curator_exec import RunInfo, count
from curator_exec.toolkit import checks
from curator_exec_stages._base.fields import note_fields
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.output_folder import Mode
from curator_exec_stages._base.storage import Options, PathLike
from curator_exec_stages._base.writing import DocumentWriter
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._documents.paths import parse_path
from curator_exec_stages._tokens import vocabularies

# The layout is that of megatron/core/datasets/indexed_dataset.py, and so is the bound for 16 bits.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_TYPE_CODES = {"uint16": 8, "int32": 4}
_SMALL_VOCABULARY = 65_500
_MASK_FIELD = "loss_mask"


class TokenWriter(DocumentWriter):
    """Writes each batch's token ids as a `.bin` and an `.idx` file, and returns the path of the `.bin`.

    Each row is one document of one sequence. A `Tokenize` earlier in the pipeline ends each text with the
    tokenizer's end token. A row without tokens is dropped with the reason `no_tokens`.

    If the batch has a loss mask, a `.mask` file has one byte, 0 or 1, for each id in the `.bin`. A row without a mask
    gets 1 throughout.

    Megatron's data path is a pair's name without the extension. The files equal those of its `IndexedDatasetBuilder`.

    Args:
        path: The folder, or a URL.
        tokens_field: The field that holds each row's list of ids.
        mask_field: The field that holds the loss mask, or None to write none. By default it is that of the pipeline's
            `Tokenize`, if there is one.
        vocab_size: Below 65,500, ids take 16 bits, and otherwise 32. By default it is that of the pipeline's
            `Tokenize`; without one, ids take 32 bits.
        mode: For output that is already there: "update" (replace only the pipeline's own), "overwrite", "append"
            or "error".
        partition_by: A field, or several. Rows go into subfolders named after their values: `split=train/`.
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = (".bin", ".idx", ".mask")
    _preload = (__name__,)
    extension = ".bin"

    def __init__(
        self,
        path: PathLike,
        *,
        tokens_field: str = "tokens",
        mask_field: str | None = _MASK_FIELD,
        vocab_size: int | None = None,
        mode: Mode = "update",
        partition_by: str | Sequence[str] | None = None,
        storage_options: Options = None,
    ) -> None:
        super().__init__(path, mode=mode, partition_by=partition_by, storage_options=storage_options)
        self.tokens_field = tokens_field
        self.vocab_size = vocab_size
        sizes = checks.optional(checks.whole(1, 1 << 31))
        self.mask_field = mask_field
        masks = checks.optional(checks.TEXT)
        refuse(type(self).__name__, vars(self), tokens_field=checks.TEXT, mask_field=masks, vocab_size=sizes)
        self._vocab_size, self._mask_field = vocab_size, mask_field

    def params(self) -> Mapping[str, Any]:
        # Left out when it is the default, so that the checkpoints of releases without it still match.
        return {k: v for k, v in super().params().items() if (k, v) != ("mask_field", _MASK_FIELD)}

    def inputs(self) -> Sequence[str]:
        return (self.tokens_field, *super().inputs())

    def before_run(self, run: RunInfo) -> None:
        if announced := vocabularies.for_writer(run, self.tokens_field):
            self._vocab_size = self.vocab_size or max(each.size for each in announced)
            if self.mask_field == _MASK_FIELD:
                self._mask_field = next(filter(None, (each.mask_field for each in announced)), None)
        for each in announced:
            each.end_documents()
        super().before_run(run)

    def process(self, task: DocumentBatch) -> str | Iterator[str] | None:
        from curator_exec_stages._tokens.columns import numbers_in_lists

        if isinstance(task, DocumentBatch):
            note_fields(task, self.tokens_field)
            if parse_path(field := self.tokens_field).is_name:  # Lists are then converted only once.
                task = task.with_column(field, task.array(field))
            _, lengths = numbers_in_lists(task, self.tokens_field, self._vocab_size or 1 << 31)
            task = task.drop_rows(None if length else "no_tokens" for length in lengths.tolist())
        return super().process(task)

    def encode(self, batch: DocumentBatch) -> bytes:
        return self._files(batch)[self.extension]

    def _files(self, batch: DocumentBatch) -> dict[str, bytes]:
        import numpy as np

        from curator_exec_stages._tokens.columns import mask_in, numbers_in_lists

        kind = np.dtype("<u2" if (self._vocab_size or _SMALL_VOCABULARY) < _SMALL_VOCABULARY else "<i4")
        ids, lengths = numbers_in_lists(batch, self.tokens_field, self._vocab_size or 1 << 31)
        count("tokens", len(ids))
        starts, documents = (lengths.cumsum() - lengths) * kind.itemsize, np.arange(len(lengths) + 1)
        header = _HEADER.pack(_MAGIC, _VERSION, _TYPE_CODES[kind.name], len(lengths), len(documents))
        columns = lengths.astype("<i4"), starts.astype("<i8"), documents.astype("<i8")
        files = {".bin": ids.astype(kind).tobytes(), ".idx": header + b"".join(c.tobytes() for c in columns)}
        if self._mask_field and (mask := mask_in(batch, self._mask_field, lengths)):
            files[".mask"] = mask
        return files
