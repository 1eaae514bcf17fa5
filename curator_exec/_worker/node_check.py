"""Checks, before a node does any work, that it has the driver's curator-exec and sees the run's files."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import importlib.util
import os
import socket
import time
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from curator_exec import storage
from curator_exec._util.installation import OUR_PACKAGES

if TYPE_CHECKING:
    from curator_exec._spec.spec import PipelineSpec, StepSpec

_LOOKS = 3


@attrs.frozen(kw_only=True)
class SharedPath:
    """A file that shows whether a node has the driver's input or output.

    Attributes:
        label: The argument, for messages.
        stage: The stage that uses it. Empty if all do, as with the folder for dropped rows.
        token: For an output folder: what `file`, the run's lease on it, holds. An input file need only exist.
    """

    label: str
    stage: str
    file: storage.Location
    token: str | None = None

    def problem(self) -> str | None:
        """What keeps this machine from using it, if anything."""
        for look in range(_LOOKS):
            time.sleep(look)
            try:
                if self.token is None and self.file.info():
                    return None
                if self.token and self.token.encode() in self.file.read():
                    self.file.parent.check_writable()
                    return None
                cause = ""
            except FileNotFoundError:
                cause = ""
            except Exception as error:  # Each store's client has errors of its own.
                cause = f" ({error})"
            with contextlib.suppress(
                Exception
            ):  # A network disk remembers a missing name until it is listed.
                self.file.parent.list()
        if self.token is None:
            return f"cannot read {self.file}, of {self.label}{cause}"
        return f"cannot write into the driver's folder {self.label}{cause}"


@attrs.frozen(kw_only=True)
class NodeCheck:
    """What the driver expects of the nodes of one step."""

    paths: Sequence[SharedPath]
    driver: str
    view: str
    installation: int

    @classmethod
    def of(cls, step: StepSpec, spec: PipelineSpec, shared: Sequence[SharedPath]) -> NodeCheck:
        """On the driver. Beside the step's own paths, it has those of later steps that may get any node."""
        steps = [step]
        if not step.settings.env:  # Its variables may hold the keys to another store.
            steps += filter(_runs_anywhere, spec.steps[step.index :])
        names = {spec.name_as_written(stage.name) for each in steps for stage in each.stages}
        paths = [path for path in shared if path.stage in names or not path.stage]
        return cls(paths=paths, driver=socket.gethostname(), view=_view(), installation=_installation())

    def problem(self, folder: str) -> str | None:
        """Why this node may not work, if there is a reason. Its workers note in `folder` what has been checked."""
        if _view() == self.view:
            return None
        node = f"the node {socket.gethostname()}"
        with open(os.path.join(folder, "checked"), "a+") as record:
            fcntl.flock(record, fcntl.LOCK_EX)
            record.seek(0)
            checked = record.read().splitlines()
            if not checked and _installation() != self.installation:
                return (
                    f"{node} has another curator-exec, in {_package_folder('curator_exec')}, than the driver on "
                    f"{self.driver}: install the same release on every node"
                )
            record.write("installation\n" * (not checked))
            for path in (path for path in self.paths if repr(path.file) not in checked):
                if problem := path.problem():
                    return (
                        f"{node} {problem}. Use an object-store URL, or a folder that the driver on "
                        f"{self.driver} and every node have at the same path"
                    )
                record.write(f"{path.file!r}\n")
        return None


def _runs_anywhere(step: StepSpec) -> bool:
    settings, wants = step.settings, step.settings.resources
    is_bound = settings.labels or settings.env or wants.custom or wants.gpus or wants.gpu_memory_gb
    return not is_bound and not settings.placement.node and not settings.placement.group_id


def _view() -> str:
    """Equal for processes that see the same files and run the same installation."""
    mounts = ""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        mounts = boot.read() + os.readlink("/proc/self/ns/mnt")
    return f"{socket.gethostname()} {mounts} {__file__}"


def _package_folder(name: str) -> str:
    spec = importlib.util.find_spec(name)
    return os.path.dirname(spec.origin) if spec and spec.origin else ""


@functools.cache
def _installation() -> int:
    """A checksum of our sources. Unlike the version number, it also tells two checkouts apart."""
    total = 0
    for package in OUR_PACKAGES:
        for folder, subfolders, names in os.walk(_package_folder(package)):
            subfolders[:] = (name for name in subfolders if name != "__pycache__")
            for name in (name for name in names if name.endswith(".py")):
                with open(os.path.join(folder, name), "rb") as source:
                    total += zlib.crc32(source.read())
    return total
