"""Writing WebDataset tars."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Iterator

from curator_exec.toolkit import position_in_source
from curator_exec_stages._base.output import FileWriter, digits, position
from curator_exec_stages._base.storage import digest
from curator_exec_stages._images.samples import ImageBatch, expect_batch


class WebDatasetWriter(FileWriter[ImageBatch]):
    """Writes each batch that has samples as a tar in a folder, and returns the tar's path.

    Args:
        path: The folder, or a URL.
        mode: For output that is already there: "update" (replace only the pipeline's own), "overwrite", "append"
            or "error".
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = (".tar",)

    def process(self, task: ImageBatch) -> str | None:
        expect_batch(task, type(self).__name__)
        if not task.samples:
            return None
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", encoding="utf-8") as tar:
            for name, content in _members(task):
                member = tarfile.TarInfo(name)  # It has no time or owner, so equal batches give equal tars.
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        return self._folder.write(
            self._folder.name_for(_shard_name(task), ".tar"), file.getvalue(), rows=task.num_rows
        )


def _shard_name(batch: ImageBatch) -> str:
    """The batch's name, and its position if a stage after the reader split it."""
    # A source's own position shifts when inputs are added, so it must never decide a name alone.
    if batch.name:
        return "-".join([batch.name, *digits(position_in_source())])
    return "-".join(["part", *digits(position()), digest(repr([sample.id for sample in batch]))])


def _members(batch: ImageBatch) -> Iterator[tuple[str, bytes]]:
    """Each file's name and bytes. A sample that would not read back as it is raises ValueError."""
    keys = set()
    for sample in batch:
        parts, where = sample.key.split("/"), sample.origin or f"sample {sample.id!r}"
        if {"", ".", ".."} & set(parts) or "." in parts[-1] or "\0" in sample.key:
            raise ValueError(
                f"{where}: the key {sample.key!r} must be a relative path with no dot in its name"
            )
        if sample.key in keys:
            raise ValueError(f"{where}: another sample of this batch has the key {sample.key!r}")
        if not sample.files:
            raise ValueError(f"{where}: it has no files")
        keys.add(sample.key)
        for field, content in sample.files.items():
            if "/" in field or "\0" in field or not isinstance(content, bytes | bytearray):
                raise ValueError(f"{where}: files[{field!r}] must be bytes under an extension, such as 'txt'")
            yield f"{sample.key}.{field}", content
