"""What the document writers share."""

from __future__ import annotations

import abc
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from curator_exec import RunInfo
from curator_exec.storage import Location
from curator_exec.toolkit import checks, position_in_source
from curator_exec_stages._base.fields import note_fields, require_fields
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.output import FileWriter, digits, position
from curator_exec_stages._base.output_folder import Mode, WrittenFile
from curator_exec_stages._base.partitions import partitions
from curator_exec_stages._base.storage import Options, PathLike
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._documents.batch import rows_by_origin
from curator_exec_stages._documents.origin import InMemory

__all__ = ["DocumentWriter", "WrittenFile", "batch_name"]

_NUMBERED = re.compile(r"\.batch-(\d+)$")
_EXTENSION = checks.Rule(
    lambda v: isinstance(v, str) and re.fullmatch(r"(\.[\w+-]+)+", v), 'an ending such as ".txt" in the class'
)
_FIELDS = checks.Rule(
    lambda v: (
        checks.TEXT.test(v)
        or (isinstance(v, list | tuple) and checks.TEXTS.test(v) and len(set(v)) == len(v))
    ),
    "a field, or a list of different fields",
)


def batch_name(batch: DocumentBatch) -> str | None:
    """The batch's name, extended to tell apart the parts into which a stage has split it.

    The source's own position is left out: it shifts when inputs are added, and a resumed run would then
    write over another source's file.
    """
    if batch.name is None:
        return None
    within = position_in_source()
    numbered = _NUMBERED.search(batch.name)
    if within in ((), (int(numbered[1]) if numbered else 0,)):  # The name tells that much already.
        return batch.name
    return "-".join([f"{batch.name}.split", *digits(within)])


class DocumentWriter(FileWriter[DocumentBatch]):
    """Writes each batch that has rows to a file of its own, and returns the file's path.

    For a format of your own, set `extension` and define `encode`. Files are then written atomically, earlier
    output is replaced only by a run that succeeds, and a checkpoint resumes.

    A file is named after its batch: `a.jsonl` for a whole input file, `a.part-00003.jsonl` for a part of one, and
    `a.group-HASH.jsonl` for several small ones. Appended files get `.append-0001` and so on. On a rerun, a stage after
    the writer gets the path where the file waits, so it may open the file but should store only its name.

    Output is a pipeline's own if a pipeline of the same name made it of the same sources. Those are its readers' files,
    which may be edited and added to. Without a reader they are the inputs, or else the values that the first stage
    holds.

    In a partition's name, characters such as `/` and `=` are percent-encoded, and so is a leading `_`. A null gives
    `__HIVE_DEFAULT_PARTITION__`. An empty text does the same in JSONL, and is an error in other formats.

    Args:
        path: The folder, or a URL.
        mode: For output that is already there: "update" (replace only the pipeline's own), "overwrite", "append"
            or "error".
        partition_by: A field, or several. Rows go into subfolders named after their values, as in `lang=en/`.
        storage_options: Passed to fsspec for a URL.

    Attributes:
        extension: The ending of the files, such as ".txt".
    """

    _is_base = True
    extension: str = ""
    _rows_keep_fields = False

    def __init__(
        self,
        path: PathLike,
        *,
        mode: Mode = "update",
        partition_by: str | Sequence[str] | None = None,
        storage_options: Options = None,
    ) -> None:
        values = {"extension": self.extension, "partition_by": partition_by}
        refuse(type(self).__name__, values, extension=_EXTENSION, partition_by=checks.optional(_FIELDS))
        self._extensions = self._extensions or (self.extension.lower(),)
        super().__init__(path, mode=mode, storage_options=storage_options)
        self.partition_by = (partition_by,) if isinstance(partition_by, str) else tuple(partition_by or ())

    @abc.abstractmethod
    def encode(self, batch: DocumentBatch) -> bytes:
        """The contents of the file for `batch`, which has at least one row."""

    def params(self) -> Mapping[str, Any]:
        # Left out when unused, as in the checkpoints that hold these as one argument of a filter.
        unused = {"extension"} | (set() if self.partition_by else {"partition_by"})
        return {name: value for name, value in super().params().items() if name not in unused}

    def inputs(self) -> Sequence[str]:
        return self.partition_by

    def process(self, task: DocumentBatch) -> str | Iterator[str] | None:
        if not isinstance(task, DocumentBatch):
            raise TypeError(
                f"{type(self).__name__} writes DocumentBatch tasks, but got a {type(task).__name__}: "
                "have the stage before it return DocumentBatch(rows)"
            )
        if not task.num_rows:
            return None
        if not self.partition_by:
            return self._write(task, "")
        note_fields(task, *self.partition_by)
        # Written now, as a filter that calls this for its dropped rows does not look at the result.
        parts = partitions(task, self.partition_by, rows_keep_fields=self._rows_keep_fields)
        paths = [self._write(rows, folders) for folders, rows in parts]
        return (path for path in paths)

    def after_run(self, run: RunInfo) -> None:
        require_fields(run)
        self._folder.seal(self._finish(run, self._folder.settle(run)))

    def _finish(self, run: RunInfo, files: Mapping[str, Location]) -> Mapping[str, str]:
        """On the driver: check or adjust the files as a whole. Returns the manifest's `partition_types`."""
        return {}

    def _files(self, batch: DocumentBatch) -> dict[str, bytes]:
        """The contents of the batch's files, by extension. The first is the one whose path is returned."""
        data = self.encode(batch)
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"{type(self).__name__}.encode must return bytes, not {type(data).__name__}")
        return {self.extension: data}

    def _write(self, batch: DocumentBatch, partition: str) -> str:
        files = self._files(batch)
        if (name := batch_name(batch)) is None:
            # There is only the position, and the checksum keeps shifted positions apart.
            checksum = zlib.crc32(next(iter(files.values())))
            name = "-".join(["part", *digits(position()), f"{checksum:08x}"])
        paths = [
            self._folder.write(
                self._folder.name_for(name, extension, partition),
                bytes(data),
                rows=batch.num_rows,
                origins=lambda: _origins(batch),
            )
            for extension, data in files.items()
        ]
        return paths[0]


def _origins(batch: DocumentBatch) -> set[str]:
    origins = [origin for origin, _ in rows_by_origin(batch)]
    return set() if any(isinstance(origin, InMemory) for origin in origins) else {o.path for o in origins}
