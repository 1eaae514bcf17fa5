"""What the readers of documents, images and audio share: one listing per run, resume and preview."""

from __future__ import annotations

import abc
import contextlib
import copy
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, Self

import attrs

from curator_exec import (
    CompositeStage,
    PathUse,
    PreviewInfo,
    ProcessingStage,
    RunInfo,
    SpecError,
    count,
    storage,
)
from curator_exec.toolkit import report_failure
from curator_exec_stages._base.input_file import InputFile, open_input
from curator_exec_stages._base.listing import Listing, Paths, absolute_paths
from curator_exec_stages._base.spread import sample_across
from curator_exec_stages._base.stamps import stamped
from curator_exec_stages._base.storage import Options

_MOST_FILES_LISTED = 10_000  # For a preview, which must start at once.


class ListingReader(CompositeStage):
    """Stands for a stage that lists files and yields pieces of work, and a stage that reads each piece."""

    _is_base = True
    _preview_rows: int | None = None

    def __init__(self, path: Paths, storage_options: Options = None) -> None:
        self.path = absolute_paths(path, type(self).__name__)
        self._options = storage.locate(self.path[0], storage_options, owner=type(self).__name__).options

    def decompose(self) -> Sequence[ProcessingStage[Any, Any]]:
        name = self.name or type(self).__name__
        read = self._reading_stage(name)
        if self._preview_rows is None:
            return [self._listing_stage(f"{name}.list"), read]
        return [_ListForPreview(self, f"{name}.list"), _ReadForPreview(self, name, read)]

    def for_preview(self, preview: PreviewInfo) -> Self:
        limited = copy.copy(self)
        limited._preview_rows = preview.rows
        return limited

    @abc.abstractmethod
    def _listing(self, limit: int | None = None) -> Listing:
        """Finds the files: all of them, or about the first `limit`."""

    @abc.abstractmethod
    def _pieces(self, files: Sequence[InputFile]) -> Iterator[Any]:
        """The tasks of the reading stage. A checkpoint knows each by its fields."""

    @abc.abstractmethod
    def _reading_stage(self, name: str) -> ReaderPart:
        """The stage that turns a piece into batches."""

    def _pieces_by_file(self, files: Sequence[InputFile]) -> Iterable[Iterable[Any]]:
        """For a preview: the pieces, in groups of which each can be read, or left unread, by itself."""
        return ([piece] for piece in self._pieces(files))

    def _unsplit_pieces(self, files: Sequence[InputFile]) -> Iterable[Any]:
        """No more pieces than `_pieces` gives, found without opening a file."""
        return ()

    def _listing_stage(self, name: str) -> ListFiles:
        return ListFiles(self, name)

    def _check_input(self, listing: Listing) -> None:
        """Runs in `preflight`: raise if the files cannot be read as the arguments ask."""

    def _open(
        self, file: InputFile, read_ahead: int | None = None
    ) -> contextlib.AbstractContextManager[IO[bytes]]:
        return open_input(file, self._options, read_ahead=read_ahead)


class ReaderPart(ProcessingStage[Any, Any]):
    """One of the stages that a reader stands for."""

    _is_base = True

    def __init__(self, reader: Any, name: str) -> None:
        self._reader = reader
        self._label = name

    def _default_name(self) -> str:
        return self._label

    def params(self) -> Mapping[str, Any]:
        params = {"reader": type(self._reader).__name__, **self._reader.params()}
        return params | (
            {"path": [storage.shown(path) for path in params["path"]]} if "path" in params else {}
        )


def refuse_skipping(lister: ProcessingStage[Any, Any]) -> None:
    """In `preflight` of the stage that yields a reader's sources. Its one task is the whole input."""
    if lister.on_error == "skip":
        raise SpecError(
            f'{lister.name or lister._default_name()}: on_error="skip" would give up all the input after a fault. '
            "Set it on the stage that reads, whose name lacks the .list"
        )


class ListFiles(ReaderPart):
    """Lists the input once, in `preflight`, and yields the pieces to read. They are the run's sources."""

    _found: Listing | None = None

    def preflight(self) -> None:
        refuse_skipping(self)
        self._found = None
        self._listing()

    def declared_paths(self) -> Iterable[PathUse]:
        listing = self._listing()
        first, *others = listing.paths
        files = {f.path: f"{f.size}:{f.version}" for f in listing.files}
        yield PathUse(first, "input", files=files, storage_options=self._reader._options)
        yield from (PathUse(path, "input", files=()) for path in others)

    def before_run(self, run: RunInfo) -> None:
        listing = self._listing()
        listing.announce(run)
        if run.checkpointed:
            self._found = attrs.evolve(listing, files=stamped(listing.files, run))

    def process(self, task: None) -> Iterator[Any]:
        if task is not None:
            raise TypeError("a reader finds its own input: put it first, and call run() without inputs")
        listing = self._listing()
        self._count(listing)
        yield from self._pieces(listing)

    def _yields_at_least(self, tasks: int) -> bool:
        """Whether that is sure without opening a file. An engine then starts the later steps' workers at once."""
        pieces = self._reader._unsplit_pieces(self._listing().files)
        return any(itertools.islice(pieces, tasks - 1, None))

    def _listing(self) -> Listing:
        if self._found is None:
            found = self._list()
            self._reader._check_input(found)
            self._found = found
        return self._found

    def _list(self) -> Listing:
        listing: Listing = self._reader._listing()
        return listing

    def _count(self, listing: Listing) -> None:
        count("files", len(listing.files))
        if listing.skipped:
            count("files_skipped", len(listing.skipped))

    def _pieces(self, listing: Listing) -> Iterator[Any]:
        yield from self._reader._pieces(listing.files)


class _ListForPreview(ListFiles):
    """Yields one task, the listing, since only reading shows how much is needed. A very long one is cut short."""

    def _list(self) -> Listing:
        listing: Listing = self._reader._listing(
            limit=max(self._reader._preview_rows + 1, _MOST_FILES_LISTED)
        )
        return listing

    def _pieces(self, listing: Listing) -> Iterator[Listing]:
        yield listing


class _ReadForPreview(ReaderPart):
    """Reads the first rows of files from across the listing, until there are enough."""

    fan_out = False

    def __init__(self, reader: ListingReader, name: str, read: ReaderPart) -> None:
        super().__init__(reader, name)
        self._read = read

    def before_run(self, run: RunInfo) -> None:
        self._read.before_run(run)

    def process(self, task: Listing) -> Iterator[Any]:
        wanted = self._reader._preview_rows
        for batch in self._sample(task.files, wanted):
            wanted -= getattr(batch, "num_rows", 1)
            yield batch
        if wanted > 0 and task.is_partial:  # Most of the files had no rows.
            done = {file.path for file in task.files}
            yield from self._sample([f for f in self._reader._listing().files if f.path not in done], wanted)

    def _sample(self, files: Sequence[InputFile], rows: int) -> list[Any]:
        return sample_across([self._read_all(pieces) for pieces in self._reader._pieces_by_file(files)], rows)

    def _read_all(self, pieces: Iterable[Any]) -> Generator[Any, None, None]:
        for piece in pieces:
            try:
                made = self._read.process(piece)
                yield from made if isinstance(made, Generator) else [made]
            except (OSError, ValueError) as error:
                if self._read.on_error != "skip":
                    raise
                report_failure(f"{type(error).__name__}: {error}", files=piece.source_files)
