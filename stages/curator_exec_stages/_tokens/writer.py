"""Writing token ids as Megatron's indexed datasets."""

from __future__ import annotations

import array
import itertools
import reprlib
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from curator_exec import RunInfo, count, count_dropped
from curator_exec.toolkit import checks
from curator_exec_stages._base.fields import note_fields
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.output_folder import Mode
from curator_exec_stages._base.storage import Options, PathLike
from curator_exec_stages._base.writing import DocumentWriter
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._tokens import vocabularies

# The layout is that of megatron/core/datasets/indexed_dataset.py, and so is the bound for 16 bits.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_TYPE_CODES = {"H": 8, "i": 4}  # uint16 and int32.
_SMALL_VOCABULARY = 65_500


class TokenWriter(DocumentWriter):
    """Writes each batch's token ids as a `.bin` and an `.idx` file, and returns the path of the `.bin`.

    Each row is one document of one sequence, and ends with the end token of the pipeline's `Tokenize`. A row
    without tokens is dropped with the reason `no_tokens`.

    Args:
        path: The folder, or a URL.
        tokens_field: The field that holds each row's list of ids.
        vocab_size: Below 65,500, ids take 16 bits, and otherwise 32. By default it is that of the pipeline's
            `Tokenize`; without one, ids take 32 bits.
        mode: For output that is already there: "update" (replace only the pipeline's own), "overwrite", "append"
            or "error".
        partition_by: A field, or several. Rows go into subfolders named after their values: `split=train/`.
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = (".bin", ".idx")
    extension = ".bin"

    def __init__(
        self,
        path: PathLike,
        *,
        tokens_field: str = "tokens",
        vocab_size: int | None = None,
        mode: Mode = "update",
        partition_by: str | Sequence[str] | None = None,
        storage_options: Options = None,
    ) -> None:
        super().__init__(path, mode=mode, partition_by=partition_by, storage_options=storage_options)
        self.tokens_field = tokens_field
        self.vocab_size = vocab_size
        sizes = checks.optional(checks.whole(1, 1 << 31))
        refuse(type(self).__name__, vars(self), tokens_field=checks.TEXT, vocab_size=sizes)
        self._vocab_size = vocab_size
        self._end_id: int | None = None

    def inputs(self) -> Sequence[str]:
        return (self.tokens_field, *super().inputs())

    def before_run(self, run: RunInfo) -> None:
        if announced := vocabularies.for_writer(run, self.tokens_field):
            self._vocab_size, self._end_id = self.vocab_size or announced.size, announced.end_id
        super().before_run(run)

    def process(self, task: DocumentBatch) -> str | Iterator[str] | None:
        if isinstance(task, DocumentBatch):
            note_fields(task, self.tokens_field)
            has_tokens = [not _is_empty(ids) for ids in task.column(self.tokens_field)]
            if empty := has_tokens.count(False):
                count_dropped("no_tokens", empty)
                task = task.filter(has_tokens)
        return super().process(task)

    def encode(self, batch: DocumentBatch) -> bytes:
        return self._files(batch)[self.extension]

    def _files(self, batch: DocumentBatch) -> dict[str, bytes]:
        tokens = array.array("H" if (self._vocab_size or _SMALL_VOCABULARY) < _SMALL_VOCABULARY else "i")
        starts, lengths = array.array("q"), array.array("i")
        for row, ids in enumerate(batch.column(self.tokens_field)):
            starts.append(len(tokens) * tokens.itemsize)
            try:
                tokens.fromlist(document := self._checked(ids))
            except (TypeError, ValueError, OverflowError):
                below = f" below {self._vocab_size:,}" if self._vocab_size else ""
                raise ValueError(
                    f"{batch.locate(row)}: the field {self.tokens_field!r} holds {reprlib.repr(ids)}: "
                    f"use a list of token ids, which are whole numbers{below} and not negative"
                ) from None
            lengths.append(len(document))
        count("tokens", len(tokens))
        documents = array.array("q", range(len(lengths) + 1))
        header = _HEADER.pack(_MAGIC, _VERSION, _TYPE_CODES[tokens.typecode], len(lengths), len(documents))
        index = b"".join(itertools.chain([header], map(bytes, (lengths, starts, documents))))
        return {".bin": tokens.tobytes(), ".idx": index}

    def _checked(self, ids: Any) -> list[int]:
        listed = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(listed, list | tuple):
            raise TypeError
        if self._end_id is not None and listed[-1] != self._end_id:
            listed = [*listed, self._end_id]
        if min(listed) < 0 or (self._vocab_size and max(listed) >= self._vocab_size):
            raise ValueError
        return list(listed)


def _is_empty(ids: Any) -> bool:
    return ids is None or (isinstance(ids, list | tuple) and not ids) or getattr(ids, "size", 1) == 0
