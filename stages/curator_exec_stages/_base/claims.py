"""How a written file is claimed, so that the driver publishes that very file, and a checkpoint can vouch for it."""

from __future__ import annotations

import zlib

from curator_exec import RunInfo, claim_output, storage
from curator_exec.storage import Entry, Location
from curator_exec.toolkit import Shard
from curator_exec_stages._base.manifest import Written
from curator_exec_stages._base.storage import digest

_FORMAT = "file-v1"


def claim(path: str, written: Written) -> None:
    """In a worker: claim the file that will be published at `path`."""
    claim_output(path, ":".join(map(str, (_FORMAT, *written))))


def stamped(written: Written, file: Location, data: bytes) -> Written:
    """`written` with what a resumed run needs to tell whether `file` still holds `data`."""
    found = file.info()
    return written._replace(
        checksum=f"{zlib.crc32(data):08x}", version=digest(found.version) if found else ""
    )


def claims_in(folder: Location, run: RunInfo) -> tuple[dict[str, Written], list[str]]:
    """The stage's files in `folder`, by relative path, and the paths of those in folders that it writes no more."""
    files = {}
    for path, note in run.notes.items():
        if note.startswith(f"{_FORMAT}:"):
            _, file_id, size, *rest = note.split(":")
            files[path] = Written(file_id, int(size), *rest)
    if len(run.claimed) > len(files):
        from curator_exec_stages._base import old_manifests

        files = dict(old_manifests.claims(run.claimed, folder)) | files
    here, elsewhere = {}, []
    for path, written in files.items():
        name = path.removeprefix(f"{folder.path}/")
        if name != path and all("=" in part for part in name.split("/")[:-1]):
            here[name] = written
        elif not _is_being_written(folder.at(path).parent, run.shard):  # One stage may have several writers.
            elsewhere.append(path)
    return here, elsewhere


def _is_being_written(folder: Location, shard: Shard | None) -> bool:
    if storage.held_lease(storage.folder_lease(folder, shard)):
        return True
    return "=" in folder.name and _is_being_written(folder.parent, shard)


def has_size(entry: Entry, written: Written) -> bool:
    """Whether the file is as long as it was written. Release 0.1 recorded no size."""
    return written.size in (entry.size, -1)


def is_intact(file: Location, entry: Entry, written: Written) -> bool:
    """Whether the file, which is listed as `entry`, still holds what was written."""
    if not has_size(entry, written):
        return False
    if not written.checksum or (entry.version and written.version == digest(entry.version)):
        return True
    checksum = 0
    with file.open() as opened:  # It may only have been copied.
        while block := opened.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}" == written.checksum
