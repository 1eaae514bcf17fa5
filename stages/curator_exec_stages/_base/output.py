"""The base of every stage that writes files."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeVar

from curator_exec import CuratorError, PathUse, PreviewInfo, ProcessingStage, RunInfo, task_ids
from curator_exec.storage import Location
from curator_exec_stages._base.output_folder import Mode, OutputFolder
from curator_exec_stages._base.storage import Options, PathLike

In = TypeVar("In")


def position() -> tuple[int, ...]:
    """The id of the task that is being written. It is empty if the stage is called directly, outside a pipeline."""
    try:
        return task_ids()[0]
    except CuratorError:
        return ()


def digits(numbers: Iterable[int]) -> list[str]:
    """Parts of a file's name that sort like `numbers`."""
    return [f"{number:05d}" for number in numbers]


class FileWriter(ProcessingStage[In, str]):
    """Base of the stages that write each task to a file and return its path.

    A subclass sets `_extensions`, and in `process` writes through `self._folder`:

        return self._folder.write(self._folder.name_for(task.name, ".tar"), data)

    Args:
        mode: What becomes of the folder's earlier output when the run succeeds. "update" replaces it if a
            pipeline of the same name made it of the same sources, and otherwise refuses the run. "overwrite"
            replaces it whoever made it, "append" keeps it, and "error" refuses the run.
    """

    _is_base = True
    _extensions: tuple[str, ...] = ()

    def __init__(self, path: PathLike, *, mode: Mode = "update", storage_options: Options = None) -> None:
        self._folder = OutputFolder(
            path,
            mode=mode,
            extensions=self._extensions,
            storage_options=storage_options,
            owner=type(self).__name__,
        )
        self.path = self._folder.path
        self.mode = mode

    def for_dropped_rows(self) -> Self:
        """A copy for the rows that another stage drops. Its files are private, and readers tell them from kept rows."""
        writer = copy.copy(self)
        writer._folder = self._folder.for_dropped_rows()
        return writer

    def params(self) -> Mapping[str, Any]:
        """Without the mode, which changes no file's contents, so a run that was refused may take another."""
        params = {name: value for name, value in super().params().items() if name != "mode"}
        if self._folder.holds_dropped_rows:  # Checkpoints hold these as one argument of the filter.
            params["mode"] = "overwrite" if self.mode == "update" else self.mode
        return params

    def outputs(self) -> tuple[str, ...]:
        return ()

    def for_preview(self, preview: PreviewInfo) -> None:
        return None

    def preflight(self) -> None:
        self._folder = self._folder.for_run()
        self._folder.preflight()

    def declared_paths(self) -> Iterable[PathUse]:
        return self._folder.declared_paths()

    def _output_folders(self) -> Iterable[Location]:
        return [self._folder.location]

    def before_run(self, run: RunInfo) -> None:
        self._folder.before_run(run)

    def after_run(self, run: RunInfo) -> None:
        self._folder.after_run(run)
