"""Expands one path, folder, glob or URL into the files below it, in order of name."""

from __future__ import annotations

import contextlib
import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from curator_exec import SpecError
from curator_exec.storage import Entry, Location
from curator_exec_stages._base.manifest import MANIFEST

_MAGIC = re.compile(r"[*?\[]")
# Spark, Hive and Delta keep unfinished work and logs in folders that start with "_". A partition has a "=".
_HIDDEN = re.compile(r"(?<=/)(?:\.[^/]*|_[^/=]*(?=/))")
# Such a folder is a part of a dataset, whose manifest or log lies above it.
_PART_OF_DATASET = re.compile(r"[^=]+=.*|data|bucket-\d+")


class Found(NamedTuple):
    """A file that was found.

    Attributes:
        named: Whether the path asks for this very file, so that its extension does not matter.
        hidden: Whether it is, or is in, something hidden. A writer's manifest is hidden only if its folder is.
    """

    entry: Entry
    named: bool = False
    hidden: bool = False

    @property
    def path(self) -> str:
        return self.entry.path


def folder_of(path: str) -> str:
    """The folder that holds a path or a URL."""
    return path.rpartition("/")[0]


def is_below(path: str, folder: str) -> bool:
    """Whether `path` is somewhere in `folder`."""
    return path.startswith(f"{folder}/")


def expand(place: Location) -> tuple[str, Iterator[Found]]:
    """The folder that names are relative to, and the files. Local folders are read only as far as needed."""
    path, magic = place.path, _MAGIC.search(place.path)
    entry = None
    # The right to list may be limited to the keys that a glob matches.
    with contextlib.suppress(PermissionError) if magic else contextlib.nullcontext():
        entry = place.info()
    if entry and not entry.is_folder:
        return folder_of(path), iter([Found(entry, named=True)])
    if entry:
        return path, (Found(e, hidden=_is_hidden(e.path, path)) for e in place.walk(_enters))
    if not magic:
        raise SpecError(f"{place} does not exist")
    base = folder_of(path[: magic.start()])
    return base, _matches(place, base)


def _enters(name: str) -> bool:
    return not name.startswith(".") or name == ".hoodie"  # That one shows that the folder is a Hudi table.


def _is_hidden(path: str, base: str, spelt_out: Sequence[str] = ()) -> bool:
    parts = _HIDDEN.findall(path.removesuffix(MANIFEST), len(base))
    return any(not any(fnmatch.fnmatchcase(part, wanted) for wanted in spelt_out) for part in parts)


def _matches(place: Location, base: str) -> Iterator[Found]:
    pattern = place.path[len(base) + 1 :]
    spelt_out = [part for part in pattern.split("/") if part.startswith((".", "_"))]
    folder = None
    for entry in place.at(base or "/").glob(pattern):
        if folder and is_below(entry.path, folder):
            continue
        folder = entry.path if entry.is_folder else ""
        named = not (folder or pattern.endswith("*"))
        for file in place.at(folder).walk(_enters) if folder else [entry]:
            yield Found(file, named, _is_hidden(file.path, base, spelt_out))
    if folder is None:
        raise SpecError(f"nothing matches {place}")


def folders_around(
    place: Location, base: str, files: Sequence[Found], *, is_whole: bool
) -> dict[str, set[str]]:
    """The names in each folder that may describe some of `files`, by a manifest or a table's log.

    Args:
        is_whole: Whether `files` are all that is below `base`, so that those folders need no second listing.
    """
    folders = set(_tree((file.path for file in files if not file.hidden), base))
    top = base
    while _PART_OF_DATASET.fullmatch(top.rpartition("/")[2]) and not folder_of(top).endswith(":/"):
        folders.add(top := folder_of(top))
    known = _tree((file.path for file in files), base) if is_whole else {}

    def names(folder: str) -> set[str]:
        with contextlib.suppress(PermissionError):
            return set(place.at(folder or "/").list())
        return set()

    unknown = list(folders - known.keys())
    known |= zip(unknown, place.map(names, unknown), strict=True)
    return {folder: known[folder] for folder in sorted(folders)}


def _tree(paths: Iterable[str], base: str) -> dict[str, set[str]]:
    """The names in `base`, and in each folder between it and `paths`."""
    tree: dict[str, set[str]] = {base: set()}
    for path in paths:
        is_new = path != base
        while is_new:
            path, _, name = path.rpartition("/")
            is_new = path not in tree
            tree.setdefault(path, set()).add(name)
    return tree
