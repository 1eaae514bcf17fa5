"""RttmWriter."""

from __future__ import annotations

from curator_exec_stages._audio.recording import Recording, expect_recording
from curator_exec_stages._audio.references import format_rttm
from curator_exec_stages._base.output import FileWriter


class RttmWriter(FileWriter[Recording]):
    """Writes each recording's turns to an RTTM file, which is empty if nobody speaks, and returns its path.

    Args:
        path: The folder to write to.
        mode: For output that is already there: "update" (replace only the pipeline's own), "overwrite", "append"
            or "error".
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = (".rttm",)

    def process(self, task: Recording) -> str:
        turns = expect_recording(task).diarized()
        data = format_rttm(task.file_id, turns).encode(errors="backslashreplace")
        return self._folder.write(self._folder.name_for(task.name, ".rttm"), data)
