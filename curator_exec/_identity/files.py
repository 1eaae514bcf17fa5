"""Finds the files and folders that strings name, and digests what is in them."""

from __future__ import annotations

import glob
import hashlib
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

from curator_exec import storage
from curator_exec._identity import untracked
from curator_exec._util.identity import digest

EMPTY = "empty"
"""The digest of a file with no bytes, and of a folder with no files."""

MOST_FILES = 100_000
_MOST_BYTES_READ = 256 << 20
# One line with a letter or a digit in it. A "." or a "/" alone is far more often a separator than a folder.
_MAY_BE_PATH = re.compile(r"(?=.*[^\W_])[^\0\n]{1,4096}")
_URL = re.compile(r"[a-z][a-z0-9+]*://\S+")


class TooManyFilesError(OSError):
    """A folder is too large to be looked through before each run."""


def file_digest(path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> str | None:
    """A digest that changes when the file or folder at this path or URL does. None if nothing is there."""
    return contents_digest(storage.locate(path, options), ())


def contents_digest(place: storage.Location, outputs: Collection[str]) -> str | None:
    """As `file_digest`, but without the files at or below `outputs`, which are resolved paths.

    Local files count by their bytes, up to a total that is quick to read, and past it by their sizes and times.
    """
    if (found := files_at(place, outputs, MOST_FILES)) is None:
        return None
    if not any(entry.size or name for name, entry in found):
        return EMPTY
    stamps, room = [], _MOST_BYTES_READ
    for name, entry in found:
        stamp: object = entry.size, entry.version
        if local := place.at(entry.path).local:
            if entry.size <= room:
                room -= entry.size
                with open(local, "rb") as file:
                    stamp = hashlib.file_digest(file, "sha256").hexdigest()
            else:  # An archive can give two versions of a file one modification time, but not one ctime.
                stamp = stamp, os.stat(local).st_ctime_ns
        stamps.append((name, stamp))
    return digest(ascii(stamps))


def files_at(
    place: storage.Location, outputs: Collection[str] = (), most: int | None = None
) -> list[tuple[str, storage.Entry]] | None:
    """The file at `place`, or the files below it, with their names from there. Hidden ones below it are left out."""
    if glob.has_magic(place.path) and place.local and not os.path.lexists(place.local):
        matches = [place.at(path) for path in sorted(glob.glob(place.path, recursive=True))]
        kept = (match for match in matches if not is_within(match, outputs))
        return [(m.name + name, e) for m in kept for name, e in files_at(m, outputs, most) or ()] or None
    if (top := place.info()) is None or top.problem:
        return None
    if not top.is_folder:
        return [("", top)]
    root = place.resolved()
    inner = tuple(f"{path[len(root) :]}/" for path in outputs if path.startswith(f"{root}/"))
    named = ((entry.path[len(place.path) :], entry) for entry in place.walk(_is_shown))
    shown = (
        (name, entry)
        for name, entry in named
        if _is_shown(name.rpartition("/")[2]) and not entry.problem and not f"{name}/".startswith(inner)
    )
    found = list(itertools.islice(shown, None if most is None else most + 1))
    if most is not None and len(found) > most:
        raise TooManyFilesError(f"it holds more than {most:,} files")
    return found


def is_within(place: storage.Location, folders: Iterable[str]) -> bool:
    """Whether `place` is one of these resolved paths, or lies below one."""
    return f"{place.resolved()}/".startswith(tuple(f"{folder}/" for folder in folders))


def untracked_paths() -> list[str]:
    """The resolved paths that were passed to `untracked`."""
    return [place.resolved() for place in map(located, untracked.paths) if place]


def may_be_path(value: object) -> bool:
    """Whether `value` is a path object, or a string that could name a file."""
    return isinstance(value, os.PathLike) or (isinstance(value, str) and bool(_MAY_BE_PATH.fullmatch(value)))


def is_url(name: str) -> bool:
    """Whether a string of unknown meaning has the form of a URL."""
    return bool(_URL.fullmatch(name))


def located(name: str) -> storage.Location | None:
    """Where `name` points. None for the address of anything but a store of files, such as an API or a database."""
    if is_url(name):
        import fsspec

        if name.partition(":")[0] not in set(fsspec.available_protocols()) - {"http", "https"}:
            return None
    return storage.locate(name)


def places_named(strings: Iterable[str | PurePath], folders: Collection[str]) -> dict[str, storage.Location]:
    """The places that `strings` may name, from the current folder or from one of `folders`.

    A template such as "prompts/{language}.txt" names its folder.
    """
    # A stage may hold millions of words, so a word is looked up in these listings and not on the disk.
    listings = {folder: _names_in(folder) for folder in ("", *sorted(set(folders) - {os.getcwd()}))}
    places: dict[str, storage.Location] = {}
    for value in filter(may_be_path, strings):
        for name in _spellings(os.fspath(value)):
            first = name.partition("/")[0]
            if first in ("", ".", "..", "~") or is_url(name) or re.fullmatch(r"\*\*|\*\.\w[\w.]*", first):
                paths = [name]
            else:
                paths = [os.path.join(folder, name) for folder, names in listings.items() if first in names]
            places |= {storage.shown(path): place for path in paths if (place := located(path))}
    return places


def _spellings(name: str) -> Iterator[str]:
    yield name
    if (template := re.match(r"([^{%]*)/[^/]*[{%]", name)) and may_be_path(template[1]):
        yield template[1]


def _names_in(folder: str) -> frozenset[str]:
    try:
        return frozenset(os.listdir(folder or "."))
    except OSError:
        return frozenset()


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name != "__pycache__"
