"""The folder of intermediate files: where it is, who can see it, and when it goes."""

from __future__ import annotations

import shutil
import socket
import uuid
import weakref
from pathlib import Path

import attrs

from curator_exec import CuratorError, RunInfo


@attrs.frozen
class Folder:
    """A run's folder, as the driver made it. `marker` is a file that only this run has put there."""

    path: Path
    marker: str
    driver: str

    def check_shared(self, node_id: str) -> None:
        """On a worker: refuse to start unless this is the very folder that the driver made."""
        if not (self.path / self.marker).exists():
            raise CuratorError(
                f"dedup's folder {self.path} is not shared: the driver on {self.driver} made it, but node "
                f"{node_id} ({socket.gethostname()}) cannot see its files. Pass work_dir= to the dedup "
                "stage, with a folder that the driver and every node have at the same path"
            )


def make_folder(run: RunInfo, work_dir: str | None, owner: object) -> Folder:
    """On the driver: make the folder, or find it again. One under `work_dir` lasts as long as the run's."""
    path = Path(run.work_dir) / "dedup"
    path.mkdir(parents=True, exist_ok=True)
    if work_dir is not None:
        # The name is kept with the run's own files: a resumed run finds it, and no other run has it.
        note = path / "folder-name"
        if not (note.exists() and note.read_text()):
            note.write_text(f"dedup-{uuid.uuid4().hex}")
        path = Path(work_dir) / note.read_text()
        path.mkdir(parents=True, exist_ok=True)
        weakref.finalize(owner, _remove_if_forgotten, path, note)
    marker = path / f"{run.run_id}.run"
    if not marker.exists():
        for stale in (*path.glob("*.run"), *path.glob("*.partial")):
            stale.unlink(missing_ok=True)
        marker.touch()
    return Folder(path, marker.name, socket.gethostname())


def _remove_if_forgotten(path: Path, note: Path) -> None:
    if not note.exists():
        shutil.rmtree(path, ignore_errors=True)
