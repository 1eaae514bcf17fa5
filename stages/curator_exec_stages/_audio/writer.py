"""Writes speakers' turns as RTTM files."""

from __future__ import annotations

from collections.abc import Iterator

from curator_exec_stages._audio.recording import Recording
from curator_exec_stages._audio.references import format_rttm
from curator_exec_stages._audio.rows import recordings_in
from curator_exec_stages._base.output import FileWriter
from curator_exec_stages._documents import DocumentBatch


class RttmWriter(FileWriter[DocumentBatch]):
    """Writes each recording's turns to an RTTM file, which is empty if nobody speaks, and returns its path.

    It also takes rows that a diarizer has given the field `turns`.

    Args:
        path: The folder to write to.
        mode: For output that is already there: "update" (replace only the pipeline's own), "overwrite", "append"
            or "error".
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = (".rttm",)

    def process(self, task: DocumentBatch) -> str | Iterator[str]:
        paths = list(map(self._write, recordings_in(task)))
        return paths[0] if isinstance(task, Recording) else (path for path in paths)

    def _write(self, recording: Recording) -> str:
        data = format_rttm(recording.file_id, recording.diarized()).encode(errors="backslashreplace")
        return self._folder.write(self._folder.name_for(recording.name, ".rttm"), data)
