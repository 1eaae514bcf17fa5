"""A run's folder of work files: where it is, who can see it, and when it is removed."""

from __future__ import annotations

import contextlib
import os
import socket
import uuid

import attrs

from curator_exec import CuratorError, RunInfo, SpecError, storage
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._base.storage import Options

_MARKER = "run"  # Holds the id of the run that is using the folder.


@attrs.frozen
class Folder:
    """The folder as the driver found it. It is for its owner alone, since it holds rows that are not yet redacted."""

    store: Store
    run_id: str
    driver: str

    @classmethod
    def find(cls, run: RunInfo, kind: str, work_dir: str | None, options: Options) -> Folder:
        """On the driver: the folder of the run's stages of one `kind`, in `work_dir` or else the run's own."""
        place = storage.locate(run.work_dir, private=True) / kind
        if work_dir is not None:
            # The name is kept with the run's own files: a resumed run finds it, and no other run has it.
            note = place / "folder-name"
            if not ((found := note.info()) and found.size):
                note.write(f"{kind}-{uuid.uuid4().hex}".encode(), sync=run.checkpointed)
            place = storage.locate(f"{work_dir}/{note.read().decode()}", options, private=True)
        return cls(Store(place), run.run_id, socket.gethostname())

    def prepare(self, run: RunInfo, work_dir: str | None, cleanup: contextlib.ExitStack) -> None:
        """On the driver: mark the folder as this run's. Without a checkpoint, `cleanup` will remove it."""
        place = self.store.folder
        try:
            if self._is_marked():  # By another stage of this run.
                return
            place.check_trusted()
            if work_dir is not None and not run.checkpointed:
                cleanup.enter_context(storage.temporary(place))
            (place / _MARKER).write(self.run_id.encode())
        except OSError as error:
            where = storage.shown(work_dir or place.path)
            raise SpecError(f"stage {run.stage!r} cannot write to {where}: {error}") from error
        if run.checkpointed and place.local:
            with contextlib.suppress(OSError):  # Some mounts have no modes.
                os.chmod(place.local, 0o700)  # Releases before 0.3.0 left it open.
            for left in place.glob(".curator-exec-*.partial"):  # By a worker that was killed.
                place.at(left.path).remove()

    def check_shared(self, node_id: str) -> None:
        """On a worker: refuse to start unless this is the very folder that the driver prepared."""
        if not self._is_marked():
            raise CuratorError(
                f"the work folder {self.store.folder} is not shared: the driver on {self.driver} made it, but "
                f"node {node_id} ({socket.gethostname()}) cannot see its files. Pass work_dir= to the stage, with "
                "an object-store URL, or a folder that the driver and every node have at the same path, as one user"
            )

    def _is_marked(self) -> bool:
        try:
            return (self.store.folder / _MARKER).read() == self.run_id.encode()
        except (FileNotFoundError, PermissionError):
            return False
