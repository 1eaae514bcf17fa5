"""Opens the output folders and claims of releases 0.1 and 0.2, whose manifests have formats 1 and 2.

Those releases wrote in place. A file's name and the serial of the run that wrote it named one version. While a run
lasted, the finished files waited in the work folder as NAME.SERIAL.saved, and the manifest listed them under
`previous`. A file that was begun had the marker NAME.SERIAL.begun there.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Set
from typing import Any

from curator_exec.storage import Location
from curator_exec_stages._base.manifest import WORK, Manifest, Written
from curator_exec_stages._base.storage import digest
from curator_exec_stages._base.work_folder import WorkFolder, files_in

_IN_WORK_FOLDER = re.compile(r"(.+)\.(\d+)\.(begun|saved)")
# Each file was claimed by its path, and again as PATH/SERIAL or PATH/SERIAL:SIZE:CRC32:VERSION.
_CLAIM = re.compile(r"(.+)/(\d+)(?::(\d+:[^/]*|\d+))?")
UNKNOWN_SIZE = -1


def described(fields: Mapping[str, Any]) -> Manifest:
    """The manifest in today's form, without a look at the folder."""
    checkpoint, kept = digest(fields.get("work_dir", "")), set(fields.get("kept", ()))
    files = {}
    for name, size in fields["files"].items():
        written = _written(
            name, fields.get("written_in", {}).get(name, 0), fields.get("stamps", {}).get(name)
        )
        files[name] = written._replace(
            size=written.size if size is None else size, checkpoint="" if name in kept else checkpoint
        )
    return Manifest(
        finished=fields.get("complete", True),
        run_id=fields.get("run_id", ""),
        stage=fields.get("stage", ""),
        checkpoint=checkpoint,
        inputs=fields.get("inputs", []),
        generation=fields.get("generation", 0),
        files=files,
    )


def upgraded(fields: Mapping[str, Any], folder: Location) -> Manifest:
    """Rearrange the folder as this release would have left it. That may be cut short, and repeated."""
    work, present = WorkFolder(folder), files_in(folder)
    waiting = [found for name in work.names() if (found := _IN_WORK_FOLDER.fullmatch(name))]
    manifest = described(fields)
    if not manifest.finished:
        for name, serial, kind in sorted((found[1], int(found[2]), found[3]) for found in waiting):
            if kind == "begun" and serial >= fields.get("serial", 0):
                manifest.files[name] = _written(name, serial, None)
        manifest.files = {
            name: written._replace(size=present[name].size) if written.size == UNKNOWN_SIZE else written
            for name, written in manifest.files.items()
            if name in present
        }
    if returning := not manifest.finished and fields.get("previous"):
        unfinished, manifest = manifest, described(fields["previous"])
        for name, written in unfinished.files.items():
            if name not in manifest.files or manifest.files[name].id != written.id:
                (folder / name).move_to(work.place_for(written.id))
    for found in waiting:
        if found[3] == "saved":
            (folder / WORK / found[0]).move_to(work.place_for(_written(found[1], int(found[2]), None).id))
    if returning:
        staged = work.staged()
        manifest.moves = {
            name: staged[file.id][0] for name, file in manifest.files.items() if file.id in staged
        }
    manifest.save(folder)
    return manifest


def claims(claimed: Set[str], folder: Location) -> Iterator[tuple[str, Written]]:
    """The path and the version of each file that an old release claimed."""
    for found in filter(None, map(_CLAIM.fullmatch, claimed)):
        if found[1] in claimed:
            yield found[1], _written(found[1].removeprefix(f"{folder.path}/"), int(found[2]), found[3])


def _written(name: str, serial: int, stamp: str | None) -> Written:
    size, checksum, version = [*(stamp or str(UNKNOWN_SIZE)).split(":"), "", ""][:3]
    return Written(digest(name) + digest(str(serial)), int(size), checksum, version)
