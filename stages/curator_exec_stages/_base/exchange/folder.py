"""A run's folder of work files: where it is, who can see it, and when it is removed."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import attrs

from curator_exec import CuratorError, RunInfo, SpecError
from curator_exec.toolkit import masked
from curator_exec_stages._base.exchange.store import UNFINISHED, Store
from curator_exec_stages._base.storage import Options, digest, filesystem, is_url

_MARKER = "run"  # Holds the id of the run that is using the folder.


@attrs.frozen
class Folder:
    """The folder as the driver found it."""

    store: Store
    run_id: str
    driver: str

    @classmethod
    def find(cls, run: RunInfo, kind: str, work_dir: str | None, options: Options) -> Folder:
        """On the driver: the folder of the run's stages of one `kind`, in `work_dir` or else the run's own."""
        own = Path(run.work_dir, kind)
        own.mkdir(parents=True, exist_ok=True)
        path = str(own)
        if work_dir is not None:
            # The name is kept with the run's own files: a resumed run finds it, and no other run has it.
            note = own / "folder-name"
            if not (note.exists() and note.read_text()):
                note.write_text(f"{kind}-{uuid.uuid4().hex}")
            path = f"{work_dir}/{note.read_text()}"
        return cls(Store(path, options), run.run_id, socket.gethostname())

    def prepare(self, run: RunInfo, work_dir: str | None, cleanup: contextlib.ExitStack) -> None:
        """On the driver: mark the folder as this run's. Without a checkpoint, `cleanup` will remove it."""
        path = self.store.path
        try:
            if self._is_marked():  # By another stage of this run.
                return
            if work_dir is not None:
                locks = _Locks(work_dir, self.store.options)
                locks.remove_abandoned()
                if not run.checkpointed:
                    cleanup.enter_context(locks.temporary(path.rpartition("/")[2]))
            if not is_url(path):
                shutil.rmtree(f"{path}/{UNFINISHED}", ignore_errors=True)
            self.store.write_bytes(_MARKER, [self.run_id.encode()])
        except OSError as error:  # An object store's errors do not say which path they are about.
            raise SpecError(
                f"stage {run.stage!r} cannot write to {masked(work_dir or path)}: {error}"
            ) from error

    def check_shared(self, node_id: str) -> None:
        """On a worker: refuse to start unless this is the very folder that the driver prepared."""
        if not self._is_marked():
            raise CuratorError(
                f"the work folder {masked(self.store.path)} is not shared: the driver on {self.driver} made it, "
                f"but node {node_id} ({socket.gethostname()}) cannot see its files. Pass work_dir= to the stage, "
                "with an object-store URL, or a folder that the driver and every node have at the same path"
            )

    def _is_marked(self) -> bool:
        try:
            return self.store.read_bytes(_MARKER) == self.run_id.encode()
        except FileNotFoundError:
            return False


class _Locks:
    """The locks that this machine's runs hold on their temporary folders in one `work_dir`.

    A lock that nobody holds is a killed run's. Other machines' folders are left alone: an object store has no
    locks, and on a network file system they may not reach across machines.
    """

    def __init__(self, work_dir: str, options: Options) -> None:
        self._work_dir, self._options = work_dir, options
        self._folder = Path(tempfile.gettempdir() if is_url(work_dir) else work_dir)
        self._suffix = f".{digest(socket.gethostname() + (work_dir if is_url(work_dir) else ''))}.lock"

    @contextlib.contextmanager
    def temporary(self, name: str) -> Iterator[None]:
        """Hold the lock of the folder `name`, and remove both afterwards."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with open(self._folder / (name + self._suffix), "w") as lock:
            with contextlib.suppress(OSError):  # On a file system without locks, no run can take it either.
                fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                with contextlib.suppress(OSError):  # The lock file then stays, and the next run tries again.
                    self._remove(name)

    def remove_abandoned(self) -> None:
        """Remove the folders of runs that were killed."""
        for path in self._folder.glob(f"*{self._suffix}"):
            name = path.name.removesuffix(self._suffix)
            with contextlib.suppress(OSError), open(path, "r+") as lock:
                if re.fullmatch(r"[a-z]+-[0-9a-f]{32}", name) and path.stat().st_uid == os.getuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._remove(name)

    def _remove(self, name: str) -> None:
        path = f"{self._work_dir}/{name}"
        with contextlib.suppress(FileNotFoundError):
            if is_url(path):
                filesystem(path, self._options).rm(path, recursive=True)
            else:
                shutil.rmtree(path)
        (self._folder / (name + self._suffix)).unlink()
