"""A folder that one stage writes files into. They are published together, when the run has succeeded."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Self, get_args

import attrs

from curator_exec import CuratorError, PathUse, RunInfo, SpecError, storage
from curator_exec.storage import Location, StagedPath
from curator_exec.toolkit import FatalError, checks
from curator_exec_stages._base import claims
from curator_exec_stages._base.conflicts import Mode
from curator_exec_stages._base.manifest import Written
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.publication import Publication, in_the_way_message
from curator_exec_stages._base.storage import Options, PathLike, digest, file_stem
from curator_exec_stages._base.work_folder import WorkFolder

__all__ = ["Mode", "OutputFolder", "WrittenFile"]

_MOST_ORIGINS = 1000


class WrittenFile(str):
    """A file's path. It carries `num_rows`, so that a report counts the rows that a writer put out."""

    num_rows: int

    def __new__(cls, path: str, num_rows: int = 0) -> WrittenFile:
        written = super().__new__(cls, path)
        written.num_rows = num_rows
        return written


class FolderClosedError(FatalError, OSError):
    """A worker may not write to the output folder, and no retry would change that."""


@attrs.frozen(kw_only=True)
class _Terms:
    """What the workers are told about their run. Most attributes are those of `Publication`.

    Attributes:
        keeps_names: Whether a later stage gets the paths, so that a staged file keeps its name and extension.
    """

    run_id: str
    prefix: str
    checkpoint: str
    in_place: bool
    generation: int
    foreign: frozenset[str]
    keeps_names: bool


@attrs.define
class _Driver:
    """What stays on the driver. A stage's copies share it.

    Attributes:
        is_guarded: Whether the core will say how the run ended.
    """

    is_guarded: bool = False
    publication: Publication | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Driver, ()


class OutputFolder:
    """The stage that owns one passes on `preflight`, `declared_paths`, `before_run` and `after_run`.

    Only files that the folder's manifest lists, at the size it records, are ever replaced or removed.

    Args:
        mode: What to do with earlier output. See `FileWriter`.
        extensions: The endings of the files written. Other people's files with these get a warning.
        owner: The stage's class, for errors.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        mode: Mode = "update",
        extensions: tuple[str, ...] = (),
        storage_options: Options = None,
        owner: str = "writer",
    ) -> None:
        refuse(owner, {"mode": mode}, mode=checks.one_of(*get_args(Mode)))
        self.location = storage.locate(path, storage_options, owner=owner)
        self.path = self.location.path
        self.mode = mode
        self._extensions = extensions
        self.holds_dropped_rows = self.keeps_checksums = False
        self._driver = _Driver()
        self._terms: _Terms | None = None

    def for_dropped_rows(self) -> Self:
        """A copy for rows that a stage drops. They may not be redacted yet, so they are private."""
        folder = copy.copy(self)
        folder.location = storage.locate(self.path, self.location.options, private=True)
        folder.holds_dropped_rows, folder._driver = True, _Driver()
        return folder

    def for_run(self) -> Self:
        """A copy for one run, since a run's copy of a stage shares its attributes with the user's."""
        if self._driver.is_guarded:  # A stage that wraps the writer has shared it with a live run.
            return self
        folder = copy.copy(self)
        folder._driver = _Driver()
        return folder

    def preflight(self) -> None:
        """Refuse a path that cannot be a folder."""
        try:
            self.location.check_writable()
        except OSError as error:
            raise SpecError(f"cannot write to {self.location}: {error}") from None

    def declared_paths(self) -> Iterable[PathUse]:
        """The folder, with a guard that publishes the files if the run succeeds."""
        yield PathUse(
            self.path,
            "folder",
            extensions=self._extensions,
            storage_options=self.location.options,
            private=self.holds_dropped_rows,
            takes_shards=True,
            guard=self._guarded,
        )

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        self._driver.is_guarded = True
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError, CuratorError):  # The next run clears up instead.
                self._end(succeeded=False)
            raise
        else:
            self._end(succeeded=True)
        finally:
            self._driver.is_guarded = False

    def _end(self, *, succeeded: bool) -> None:
        publication, self._driver.publication = self._driver.publication, None
        try:
            if publication:
                publication.end(succeeded=succeeded)
        except OSError as error:
            raise CuratorError(f"the output in {self.location} could not be published: {error}") from error

    def before_run(self, run: RunInfo) -> None:
        """Refuse to replace what is not the run's own, and have the checkpoint redo files that are damaged."""
        kind = Publication
        if run.shard:
            from curator_exec_stages._base.shard_publication import ShardPublication

            kind = ShardPublication
        try:
            begun = kind(self.location, run, self.mode, self._extensions, dropped=self.holds_dropped_rows)
        except OSError as error:
            raise SpecError(f"cannot write to {self.location}: {error}") from error
        self._driver.publication = begun
        self._terms = _Terms(
            run_id=begun.prefix + run.run_id,
            prefix=begun.prefix,
            checkpoint=begun.checkpoint,
            in_place=begun.in_place,
            generation=begun.generation,
            foreign=begun.foreign,
            keeps_names=not (run.is_last or self.holds_dropped_rows),
        )

    def name_for(self, name: str, extension: str, partition: str = "") -> str:
        """The relative path of the file for the data called `name`, which may be any text."""
        appended = f".append-{self._terms.generation:04d}" if self._terms and self._terms.generation else ""
        return f"{partition}{file_stem(name)}{appended}{extension}"

    def write(
        self, name: str, data: bytes, *, rows: int = 1, origins: Callable[[], Collection[str]] = tuple
    ) -> str:
        """In a worker: write and claim the file that `name_for` named. Returns the path where it is now.

        Args:
            origins: Gives the input files that its rows came from, if they are known.
        """
        final, terms = self.location / name, self._terms
        if terms is None:  # The stage is called directly, outside a run.
            final.write(data)
            return WrittenFile(final.path, rows)
        if name in terms.foreign:
            raise FolderClosedError(in_the_way_message(final))
        work, written = WorkFolder(self.location), Written(terms.prefix + os.urandom(10).hex(), len(data))
        if not work.gate(terms.run_id).info():
            raise FolderClosedError(
                f"{self.location} is not open for this run. Either this node does not see the driver's folder, "
                "and you need one that all nodes share or a URL, or the run has ended or lost its lease"
            )
        place = final
        if not (terms.in_place and self._write_in_place(work, name, data, written, terms)):
            place = work.place_for(written.id, name if terms.keeps_names else "")
            # Waiting for the disk matters only when a checkpoint will vouch for the file.
            place.in_place_of(final).write(data, sync=bool(terms.checkpoint))
        if terms.checkpoint or self.keeps_checksums:
            written = claims.stamped(written, place, data)
        if terms.checkpoint:
            known = " ".join(map(digest, inputs)) if len(inputs := origins()) <= _MOST_ORIGINS else ""
            written = written._replace(checkpoint=terms.checkpoint, origins=known)
        claims.claim(final.path, written)
        return WrittenFile(final.path, rows) if place is final else StagedPath(place.path, final.path, rows)

    def _write_in_place(
        self, work: WorkFolder, name: str, data: bytes, written: Written, terms: _Terms
    ) -> bool:
        """False if another attempt was first. Neither may replace the other: the driver knows which one counts."""
        if (self.location / name).info():  # Some stores accept a conditional write and ignore the condition.
            return False
        (marker := work.marker(name, written.id, written.size)).write(b"")
        try:
            (self.location / name).write(
                data, sync=bool(terms.checkpoint), exclusive=True, scratch=work.location
            )
        except FileExistsError:
            marker.remove()
            return False
        return True

    def settle(self, run: RunInfo) -> dict[str, Location]:
        """The first half of `after_run`. Returns the files that will be published, by name, where they are now."""
        return self._publication().settle(run)

    def put(self, name: str, data: bytes) -> None:
        """Between `settle` and `seal`: add a file to the output, or publish other contents for one."""
        self._publication().put(name, data)

    def put_unlisted(self, name: str, data: bytes) -> None:
        """Between `settle` and `seal`: publish a file that the user may edit, and that no later run removes."""
        self._publication().stage(name, data)

    @property
    def is_complete(self) -> bool:
        """After `settle`: whether it returned all of the folder's files, and not only those of one shard."""
        return self._publication().is_complete

    def checksum(self) -> str:
        """Between `settle` and `seal`: a digest of the files' names and, with `keeps_checksums`, their contents."""
        files = self._publication().files
        return digest(repr([(name, file.size, file.checksum) for name, file in files.items()]))

    def seal(self, partition_types: Mapping[str, str] | None = None) -> None:
        """The second half of `after_run`: the output is whole."""
        self._publication().seal(partition_types or {})
        if not self._driver.is_guarded:
            self._end(succeeded=True)

    def after_run(self, run: RunInfo) -> None:
        """Publish the files as they were written."""
        self.settle(run)
        self.seal()

    def _publication(self) -> Publication:
        if self._driver.publication is None:
            raise RuntimeError("a stage that passes after_run on to a writer must pass on before_run too")
        return self._driver.publication
