"""The hidden folder inside an output folder, where a run keeps what it has not published yet.

RUN_ID.open               Workers write only while their run's file is there.
ID.staged, or ID/NAME     A file that waits to be published. ID is different for each attempt.
begun/NAME.ID.SIZE        Says that NAME is ours. It is made before a file is written in place.

In a job array, each ID and RUN_ID begins with the label of its shard.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import attrs

from curator_exec.storage import Entry, Location
from curator_exec.toolkit import Shard
from curator_exec_stages._base.manifest import WORK, Manifest, Written

_BEGUN = "begun/"
_LABEL = re.compile(r"shard-(\d+)-of-(\d+)")


def id_in(path: str) -> str:
    """The id of the file or the run that a path in the work folder is about."""
    if path.startswith(_BEGUN):
        return path.rpartition(".")[0].rpartition(".")[2]
    return path.partition("/")[0].partition(".")[0]


def shard_of(text: str) -> Shard | None:
    """The shard whose label an id begins with."""
    found = _LABEL.match(text)
    return Shard(int(found[1]), int(found[2])) if found else None


def files_in(folder: Location) -> dict[str, Entry]:
    """The files in an output folder and in its partitions, the subfolders named `key=value`, by relative path."""
    found = {}
    for name, entry in folder.list().items():
        if not entry.is_folder:
            found[name] = entry
        elif "=" in name:
            found |= dict(_below(folder, folder / name))
    return found


def _below(top: Location, folder: Location) -> Iterator[tuple[str, Entry]]:
    entries = folder.walk(None if folder == top else lambda name: "=" in name)
    return ((entry.path[len(top.path) + 1 :], entry) for entry in entries)


@attrs.frozen
class WorkFolder:
    """The work folder of `output`."""

    output: Location

    @property
    def location(self) -> Location:
        return self.output / WORK

    def gate(self, run_id: str) -> Location:
        """The file that lets the workers of this run write."""
        return self.location / f"{run_id}.open"

    def place_for(self, file_id: str, name: str = "") -> Location:
        """Where a file is staged. Without its `name`, no pattern such as `**/*.jsonl` finds it there."""
        return self.location / (f"{file_id}/{name}" if name else f"{file_id}.staged")

    def marker(self, name: str, file_id: str, size: int) -> Location:
        """The marker of a file that is written in place."""
        return self.location / f"{_BEGUN}{name}.{file_id}.{size}"

    def names(self) -> dict[str, Entry]:
        """All files, by relative path."""
        return dict(_below(self.location, self.location))

    def staged(self, names: dict[str, Entry] | None = None) -> dict[str, tuple[str, Entry]]:
        """The relative path and the entry of each staged file, by its id."""
        return {
            id_in(path): (path, entry)
            for path, entry in (self.names() if names is None else names).items()
            if not path.startswith(_BEGUN) and ("/" in path or path.endswith(".staged"))
        }

    @staticmethod
    def begun(names: dict[str, Entry]) -> Iterator[tuple[str, str, int]]:
        """The name, id and size of each file that has a marker."""
        for path in names:
            if path.startswith(_BEGUN) and path.rpartition(".")[2].isdigit():
                name, file_id, size = path.removeprefix(_BEGUN).rsplit(".", 2)
                yield name, file_id, int(size)

    def remove(self, paths: Iterable[str]) -> None:
        """Remove these files."""
        self.location.map(lambda path: (self.location / path).remove(), paths)


@attrs.frozen
class Contents:
    """One look at an output folder.

    Attributes:
        present: Its files, by name.
        work: The files in its work folder, by relative path.
        staged: The path and the entry of each staged file, by id.
        begun: The name of each file that an unfinished run has written in place, by id.
        ours: The files in `present` that a writer made, and whose size is unchanged.
    """

    present: dict[str, Entry]
    work: dict[str, Entry]
    staged: dict[str, tuple[str, Entry]]
    begun: dict[str, str]
    ours: dict[str, Written]

    @classmethod
    def of(cls, work: WorkFolder, known: Manifest) -> Contents:
        present, names = files_in(work.output), work.names()
        begun = [] if known.finished else [(n, Written(at, size)) for n, at, size in work.begun(names)]
        ours = {
            name: file
            for name, file in (*begun, *known.files.items())
            if name in present and present[name].size == file.size
        }
        return cls(present, names, work.staged(names), {file.id: name for name, file in begun}, ours)
