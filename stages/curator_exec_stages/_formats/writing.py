"""What the document writers share."""

from __future__ import annotations

import abc
from typing import IO

from curator_exec import CuratorError, task_ids
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._formats.output import FileWriter

# A reader's batch has an id of three positions: the input, the piece, and the batch within the piece.
_READER_DEPTH = 3


def batch_name(batch: DocumentBatch) -> str:
    """A name for the batch's file that tells apart the parts into which a later stage split it."""
    try:
        position = task_ids()[0]
    except CuratorError:  # Called directly, outside a pipeline.
        position = ()
    if batch.name is None:
        return "-".join(["part", *(f"{index:05d}" for index in position)])
    return "-".join([batch.name, *(f"{index:05d}" for index in position[_READER_DEPTH:])])


class DocumentWriter(FileWriter[DocumentBatch]):
    """Writes each batch that has rows to a file of its own."""

    _is_base = True
    _extension: str

    @abc.abstractmethod
    def _write(self, batch: DocumentBatch, file: IO[bytes]) -> None: ...

    def process(self, task: DocumentBatch) -> str | None:
        if not isinstance(task, DocumentBatch):
            raise TypeError(
                f"{type(self).__name__} writes DocumentBatch tasks, but got a {type(task).__name__}: "
                "have the stage before it return DocumentBatch(rows)"
            )
        if not task.num_rows:
            return None
        path = self._folder.path_for(batch_name(task), self._extension)
        with self._folder.create(path) as file:
            self._write(task, file)
        return WrittenFile(path, task.num_rows)


class WrittenFile(str):
    """A file's path. It carries `num_rows`, so that a report counts the rows that a writer put out."""

    num_rows: int

    def __new__(cls, path: str, num_rows: int = 0) -> WrittenFile:
        written = super().__new__(cls, path)
        written.num_rows = num_rows
        return written
