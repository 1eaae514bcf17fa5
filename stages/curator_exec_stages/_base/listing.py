"""Chooses and names the files that a reader was pointed at, and says what it passed over."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from curator_exec import RunInfo, SpecError, storage
from curator_exec.storage import Location, shown
from curator_exec_stages._base import manifest, tables, written_folders
from curator_exec_stages._base.folder_fields import folder_fields, values_in
from curator_exec_stages._base.input_file import DatasetFile, InputFile
from curator_exec_stages._base.left_out import refuse_aliases, refuse_hidden_data, refuse_twins
from curator_exec_stages._base.messages import some
from curator_exec_stages._base.published import Published, published
from curator_exec_stages._base.storage import Options, PathLike
from curator_exec_stages._base.walking import Found, expand, folder_of, folders_around, is_below

__all__ = ["Listing", "Paths", "absolute_paths", "list_files", "shared_folder", "some"]

Paths = PathLike | Sequence[PathLike]


@attrs.frozen
class Listing:
    """The files found under `paths`, sorted within each path.

    Attributes:
        skipped: The files that were passed over.
        others: Those of `skipped` that were passed over only for their extension. They have no `name`.
        warnings: Reasons to doubt that the files are the rows that the user means.
        is_partial: Whether a `limit` ended the listing early.
    """

    paths: tuple[str, ...]
    files: tuple[InputFile, ...]
    skipped: tuple[str, ...]
    others: tuple[InputFile, ...] = ()
    warnings: tuple[str, ...] = ()
    is_partial: bool = False

    def with_files(self, files: Sequence[InputFile]) -> Listing:
        """This listing with `files` as the ones to read."""
        taken = {file.path for file in files}
        skipped = tuple(path for path in self.skipped if path not in taken)
        return attrs.evolve(self, files=tuple(files), skipped=skipped, others=())

    def announce(self, run: RunInfo) -> None:
        """Call in `before_run`: gives the warnings."""
        warnings = list(self.warnings)
        if self.skipped:
            warnings.append(
                f"not reading {len(self.skipped)} hidden files, files of other kinds, second names of a folder, "
                f"dropped rows or earlier outputs of this input: {some(map(shown, self.skipped))}"
            )
        for warning in warnings:
            from loguru import logger

            logger.warning("{}: {}", run.stage, warning)


def absolute_paths(paths: object, owner: str) -> tuple[str, ...]:
    """One path or several, made absolute."""
    listed = paths if isinstance(paths, list | tuple) and paths else [paths]
    return tuple(storage.locate(path, owner=owner).path for path in listed)


def shared_folder(folders: Iterable[str]) -> str:
    """The deepest folder that holds all of `folders`, which may be URLs."""
    return "/".join(os.path.commonprefix([folder.split("/") for folder in folders]))  # noqa: RUF071


def list_files(
    paths: Sequence[str],
    extensions: Sequence[str],
    options: Options = None,
    *,
    otherwise: Sequence[str] = (),
    magic: bytes = b"",
    with_fields: bool = False,
    may_repeat: Sequence[str] = (),
    limit: int | None = None,
) -> Listing:
    """The files in absolute `paths`: files, folders (with their subfolders) and globs.

    A path that gives no file raises SpecError. So does one whose rows would be incomplete or repeated.

    Args:
        extensions: The lower-case endings of the files to take from a folder, or from a glob that ends in `*`.
        otherwise: The endings to take where no file has one of `extensions`.
        magic: Also take the files without an extension that start with these bytes.
        with_fields: Give a `DatasetFile` for each file in a `key=value` folder or in a Delta table.
        may_repeat: The endings of the files that are each one row, so that a second form or name is no fault.
        limit: Stop once about this many files are found.
    """
    search = _Search(options, tuple(extensions), tuple(otherwise), magic, limit, tuple(may_repeat))
    places = [storage.locate(path, options) for path in paths]
    # A range of shards is thousands of paths, so the requests for them overlap.
    for place, start in zip(places, places[0].map(_expanded, places), strict=True):
        with _naming(place):
            search.add(place, *start)
    return search.listing(tuple(paths), with_fields)


@contextlib.contextmanager
def _naming(place: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecError(f"{place} cannot be listed: {error}") from error


def _expanded(place: Location) -> tuple[str, Iterator[Found]]:
    with _naming(place):
        return expand(place)


@attrs.define
class _Search:
    options: Options
    extensions: tuple[str, ...]
    otherwise: tuple[str, ...]
    magic: bytes
    limit: int | None
    may_repeat: tuple[str, ...]
    _bases: list[str] = attrs.field(factory=list)
    _taken: list[Found] = attrs.field(factory=list)
    _others: list[Found] = attrs.field(factory=list)
    _skipped: list[str] = attrs.field(factory=list)
    _warnings: list[str] = attrs.field(factory=list)
    _outputs: dict[str, Published] = attrs.field(factory=dict)
    _live: dict[str, tables.LiveFile] = attrs.field(factory=dict)
    _is_partial: bool = False

    def add(self, place: Location, base: str, walk: Iterator[Found]) -> None:
        found = sorted({file.path: file for file in self._up_to_limit(walk)}.values())
        is_whole = base == place.path and not self._is_partial
        # A file that is named outright is read as it is, whatever lies around it.
        is_file = [file.path for file in found] == [place.path]
        folders = {} if is_file else folders_around(place, base, found, is_whole=is_whole)
        outputs = _outputs_among(place, folders)
        if any(record.completed_swap for record in outputs.values()):
            return self.add(place, *expand(place))
        found = [file for file in found if "/.curator-exec" not in file.path[len(base) :]]
        for folder, names in folders.items():
            if tables.DELTA_LOG in names:
                found = self._with_live_files(found, place.at(folder), base if is_whole else None)
            else:
                tables.refuse_other_tables(place.at(folder), names)
        visible = [file for file in found if not file.hidden]
        data = [file.path for file in visible if self._is_wanted(file, self.extensions + self.otherwise)]
        aside = written_folders.set_aside(place, base, outputs, data)
        passed = written_folders.files_of(aside)
        visible = [file for file in visible if file.path not in passed]
        taken = self._choose(place, visible)
        chosen = {file.path for file in taken}
        rest = [file.path for file in found if file.path not in chosen]
        # A finished output or a table with no file is a dataset of no rows.
        is_dataset = outputs.keys() - aside.keys() or tables.DELTA_LOG in folders.get(base, ())
        if not taken and (visible or not is_dataset):
            holds = f"; it holds {some(p[len(base) + 1 :] for p in rest)}" if rest else ""
            endings = ", ".join([*self.extensions, *self.otherwise])
            raise SpecError(f"{place} has no file ending in {endings}{holds}")
        written = written_folders.files_of(outputs)
        distinct = [file for file in taken if not (is_file or file.path.lower().endswith(self.may_repeat))]
        refuse_twins(file.path for file in distinct)
        refuse_aliases(place, [file.entry for file in distinct])
        if taken and base == place.path:
            refuse_hidden_data(
                base, (f.path for f in found if f.hidden and self._is_wanted(f, self.extensions))
            )
        if chosen & written and (foreign := sorted(chosen - written)):
            self._warnings.append(
                f"reading a pipeline's output together with other files: {some(map(shown, foreign), 3)}"
            )
        self._bases.append(base)
        self._taken += taken
        self._skipped += rest
        self._others += [file for file in visible if file.path not in chosen]
        self._outputs |= outputs
        return None

    def _up_to_limit(self, files: Iterator[Found]) -> Iterator[Found]:
        wanted = 0
        for file in files:
            if wanted == self.limit:
                self._is_partial = True
                return
            wanted += not file.hidden and self._is_wanted(file, self.extensions)
            yield file

    @staticmethod
    def _is_wanted(file: Found, extensions: tuple[str, ...]) -> bool:
        return file.named or file.path.lower().endswith(extensions)

    def _with_live_files(self, found: list[Found], table: Location, whole: str | None) -> list[Found]:
        """`found` without the files that are no longer in a Delta table, and with all its files below `whole`."""
        live = tables.delta_files(table)
        self._live |= live
        kept = {f.path: f for f in found if f.path in live or not is_below(f.path, table.path)}
        for path in live.keys() - kept.keys() if whole is not None else ():
            if is_below(path, whole or ""):  # The log may be newer than the listing.
                if (entry := table.at(path).info()) is None:
                    raise SpecError(f"the Delta table {table} lacks a file that its log lists: {shown(path)}")
                kept[path] = Found(entry)
        return sorted(file._replace(hidden=False) if path in live else file for path, file in kept.items())

    def _choose(self, place: Location, files: Sequence[Found]) -> list[Found]:
        others = [file for file in files if not file.named]
        chosen = {f.path for f in others if f.path.lower().endswith(self.extensions)}
        chosen = chosen or {f.path for f in others if f.path.lower().endswith(self.otherwise)}
        if self.magic:
            names = {
                f.path: f.path.rpartition("/")[2] for f in others if f.entry.size and f.path not in chosen
            }
            # `_metadata` starts like a Parquet file, and holds no rows.
            bare = [
                p for p, name in names.items() if not name.startswith("_") and not (chosen and "." in name)
            ]
            starts = place.map(lambda path: place.at(path).read(0, len(self.magic)), bare)
            chosen |= {path for path, start in zip(bare, starts, strict=True) if start == self.magic}
        return [file for file in files if file.named or file.path in chosen]

    def listing(self, paths: tuple[str, ...], with_fields: bool) -> Listing:
        real = functools.cache(lambda folder: storage.locate(folder or "/").resolved())
        unique: dict[tuple[str, str], storage.Entry] = {}
        for file in self._taken:
            folder, _, name = file.path.rpartition("/")
            unique.setdefault((real(folder), name), file.entry)
        start = len(shared_folder(self._bases))
        relative = {entry.path: entry.path[start:].lstrip("/") for entry in unique.values()}
        stems = {path: _stem(name, self.extensions + self.otherwise) for path, name in relative.items()}
        uses = collections.Counter(
            [*stems.values(), *(n for path, n in relative.items() if n != stems[path])]
        )
        described = self._described(relative) if with_fields else {}
        files = []
        for entry in unique.values():
            path = entry.path
            if entry.problem:
                raise SpecError(f"{shown(path)} {entry.problem}")
            name = stems[path] if uses[stems[path]] == 1 else relative[path]
            facts = path, relative[path], name, entry.size, entry.version
            files.append(DatasetFile(*facts, *described[path]) if path in described else InputFile(*facts))
        others = {
            f.path: InputFile(f.path, f.path[start:].lstrip("/"), "", f.entry.size, f.entry.version)
            for f in self._others
        }
        unread = dict.fromkeys([*self._skipped, *(file.path for file in self._taken)])
        return Listing(
            paths,
            tuple(files),
            tuple(path for path in unread if path not in relative),
            tuple(file for path, file in others.items() if path not in relative),
            tuple(dict.fromkeys(self._warnings)),
            self._is_partial,
        )

    def _described(self, relative: Mapping[str, str]) -> dict[str, tuple[bytes, bytes]]:
        """The rest of a `DatasetFile`, by path. `relative` has each file's path below the shared folder."""
        folders = {folder_of(name): folder_of(path) for path, name in relative.items()}
        fields = folder_fields({name: self._recorded_types(folder) for name, folder in folders.items()})
        in_folders = {
            p: (fields[folder_of(name)], b"") for p, name in relative.items() if folder_of(name) in fields
        }
        return in_folders | self._live

    def _recorded_types(self, folder: str) -> dict[str, str]:
        """The types of the partitions that a writer made on the way to `folder`. Those it did not record are text."""
        root = folder
        while root and root not in self._outputs:
            root = folder_of(root)
        if not root:
            return {}
        return dict.fromkeys(values_in(folder[len(root) :]), "string") | dict(
            self._outputs[root].partition_types
        )


def _outputs_among(place: Location, folders: Mapping[str, set[str]]) -> dict[str, Published]:
    marked = [folder for folder, names in folders.items() if manifest.MANIFEST in names]
    records = place.map(lambda folder: published(place.at(folder)), marked)
    return {folder: record for folder, record in zip(marked, records, strict=True) if record}


def _stem(name: str, extensions: Sequence[str]) -> str:
    lower = name.lower()
    length = max((len(ending) for ending in extensions if lower.endswith(ending)), default=0)
    return name[: len(name) - length] or name
