"""An output folder's record of the files that a writer put there.

Saving a manifest is the one step that publishes a run's output. It lists the moves and removals that are still to
be made, so whoever comes next can complete a swap that a kill cut short.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import attrs

from curator_exec import storage
from curator_exec.storage import Location

MANIFEST = ".curator-exec.json"
WORK = ".curator-exec-work"
VERSION = 3


class Written(NamedTuple):
    """One write of a file. Only a run with a checkpoint records more than the first two fields.

    Attributes:
        id: Different for each attempt. It stays the same when the driver widens the file's schema.
        version: A digest of the file's modification time or ETag. While that is the same, it is not read again.
        checkpoint: The checkpoint that may have this file written again.
        origins: Digests of the input files that its rows came from, separated by spaces. Empty if unknown.
    """

    id: str
    size: int
    checksum: str = ""
    version: str = ""
    checkpoint: str = ""
    origins: str = ""


@attrs.define(kw_only=True)
class Manifest:
    """The state of an output folder. Files are named by their paths below it.

    Attributes:
        finished: Whether `files` are a finished run's. If not, the work folder may name more of them.
        pipeline: The name of the pipeline that wrote last. None in formats 1 and 2.
        checkpoint: The id of its checkpoint, if it had one.
        written_at: The folder's own path at the time.
        inputs: The paths that its readers were given.
        sources: What the files were made from, as in `RunInfo.sources`, for each checkpoint that wrote some.
        dropped: Whether the rows are those that a stage dropped. None in formats 1 and 2.
        generation: How many runs have appended to earlier files.
        partition_types: The Arrow type of each field that is only in the names of the subfolders.
        shards: Into how many shards the run was divided, if it was.
        shares: A digest of the sources of each shard that has published its files, by the shard's number.
        moves: For each file that is not in place yet, its path in the work folder.
        removals: The size of each earlier file that is not removed yet.
    """

    finished: bool = False
    run_id: str = ""
    stage: str = ""
    pipeline: str | None = None
    checkpoint: str = ""
    written_at: str = ""
    inputs: list[str] = attrs.field(factory=list)
    sources: dict[str, Mapping[str, str]] = attrs.field(factory=dict)
    dropped: bool | None = None
    generation: int = 0
    partition_types: dict[str, str] = attrs.field(factory=dict)
    shards: int = 0
    shares: dict[str, str] = attrs.field(factory=dict)
    files: dict[str, Written] = attrs.field(factory=dict)
    moves: dict[str, str] = attrs.field(factory=dict)
    removals: dict[str, int] = attrs.field(factory=dict)

    def save(self, folder: Location) -> None:
        """Replace the folder's manifest."""
        content = json.dumps({"version": VERSION, **attrs.asdict(self, recurse=False)})
        (folder / MANIFEST).write(content.encode(), sync=True)

    def complete_swap(self, folder: Location, lease: storage.Lease | None) -> None:
        """Make the moves and removals of this saved manifest. It may be cut short at any point, and repeated."""

        def move(name: str) -> None:
            if lease:
                lease.check()
            try:
                (folder / WORK / self.moves[name]).move_to(folder / name)
            except FileNotFoundError:  # It has been moved already, unless the work folder was deleted.
                found = (folder / name).info()
                self.finished &= name not in self.files or bool(found and found.size == self.files[name].size)

        def remove(name: str) -> None:
            if lease:
                lease.check()
            if (found := (folder / name).info()) and found.size == self.removals[name]:
                (folder / name).remove()

        if self.moves or self.removals:
            folder.map(move, self.moves)
            folder.map(remove, self.removals)
            remove_empty_partitions(folder, self.removals)
            self.moves, self.removals = {}, {}
            if lease:
                lease.check()
            self.save(folder)


def remove_empty_partitions(folder: Location, removed: Iterable[str]) -> None:
    """Remove the subfolders that held the `removed` files, and hold nothing now."""
    for partition in {name.rpartition("/")[0] for name in removed}:
        while partition:
            (folder / partition).remove_if_empty()
            partition = partition.rpartition("/")[0]
