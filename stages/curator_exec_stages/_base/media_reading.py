"""The base of the readers whose rows are whole files, loose or in a tar."""

from __future__ import annotations

import copy

from curator_exec import RunInfo
from curator_exec.toolkit import checks, report_failure
from curator_exec_stages._base.file_reader import ReaderPart
from curator_exec_stages._base.listing import Paths
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.pieces import Span
from curator_exec_stages._base.reading import DocumentReader, ReadPieces
from curator_exec_stages._base.storage import Options

MAX_FILE_BYTES = 256 << 20


class MediaReader(DocumentReader):
    """Among many files some are always broken, so by default each is one of the run's failures, and the rest go on."""

    _is_base = True
    _goes_on = False

    def __init__(
        self,
        path: Paths,
        *,
        max_file_bytes: int,
        batch_bytes: int,
        files_per_task: int | None,
        storage_options: Options,
    ) -> None:
        super().__init__(
            path, batch_bytes=batch_bytes, files_per_task=files_per_task, storage_options=storage_options
        )
        refuse(type(self).__name__, locals(), max_file_bytes=checks.whole(1))
        # Not a parameter: a run that refused a file can be resumed with a higher limit.
        self._max_file_bytes = int(max_file_bytes)

    def _reading_stage(self, name: str) -> ReaderPart:
        return ReadMedia(copy.copy(self), name)

    def _check_size(self, size: int, subject: str) -> None:
        if size > self._max_file_bytes:
            raise ValueError(f"{subject} is larger than max_file_bytes={self._max_file_bytes:,}")

    def _broken(self, problem: str, file: str) -> None:
        """For a broken part of a file whose other parts can be read."""
        if not self._goes_on:
            raise ValueError(problem) from None
        report_failure(f"ValueError: {problem}", files=(file,))


class ReadMedia(ReadPieces):
    """Reads the pieces of a `MediaReader`."""

    on_error = "skip"

    def before_run(self, run: RunInfo) -> None:
        super().before_run(run)
        self._reader._goes_on = self.on_error == "skip"

    def _loss(self, span: Span) -> str:
        return "That file is skipped"
