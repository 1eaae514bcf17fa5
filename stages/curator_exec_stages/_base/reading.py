"""The base of the document readers."""

from __future__ import annotations

import contextvars
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, ClassVar, Literal, Self, TypeVar

import attrs

from curator_exec import PreviewInfo, RunInfo, SpecError, count_dropped
from curator_exec.toolkit import checks, report_failure
from curator_exec_stages._base.compression import decompressed, with_compressed
from curator_exec_stages._base.file_reader import ListingReader, ReaderPart
from curator_exec_stages._base.folder_fields import with_fields_of
from curator_exec_stages._base.input_file import InputFile
from curator_exec_stages._base.left_out import ROW_FORMATS, refuse_left_out
from curator_exec_stages._base.listing import Listing, Paths, list_files
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.pieces import Piece, Span, numbered, pieces_of
from curator_exec_stages._base.storage import Options
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._documents.batch import as_whole_file, from_store, join, joinable, renamed
from curator_exec_stages._documents.origin import Origin
from curator_exec_stages._documents.stores import DictRows, Store

BATCH_BYTES = 8 << 20
MAX_LINE_BYTES = 64 << 20
_PREVIEW_BATCH_BYTES = 1 << 20
_BAD_LINES_LOGGED = 5

T = TypeVar("T")
OnBadLines = Literal["error", "skip"]
# A batch, and about how many bytes its rows take once decoded.
Sized = tuple[DocumentBatch, int]

COLUMNS = checks.optional(
    checks.Rule(
        lambda v: (
            isinstance(v, list | tuple) and all(isinstance(n, str) for n in v) and 0 < len(v) == len(set(v))
        ),
        "a list of different names",
    )
)


class DocumentReader(ListingReader):
    """Reads files into `DocumentBatch` tasks. For a format of your own, set `extensions` and define `read`.

    The base lists the files, unpacks them, cuts batches, names them, and lets a checkpoint skip finished files.

    The input is listed once, before any work, and read in order of name. A file that changes during the run is an
    error. A file that is named outright is read whatever its extension. A folder gives each row once:

    - It is refused if it has no matching file, data that would not be read, two forms of one file, a file and a link to
      it, data in a folder whose name starts with `_`, an unfinished output, or both an output and one made from it.
    - Hidden files, files that are not data, folders such as `_temporary`, dropped rows, and output that was made from
      this very folder are passed over, and counted as `files_skipped`.

    A field from a `key=value` folder has the type that `partition_by` gave it. Otherwise it is an integer if all its
    values are, and else text. A reader stands for two stages, `NAME.list` and `NAME`, so `with_` must name one.

    Args:
        path: A file, a folder, a glob or a URL, or a list of them. A `key=value` subfolder adds a field.
        batch_bytes: About how much data makes one batch.
        files_per_task: How many small files may share a batch. By default they do only when there are many.
        on_bad_lines: What `bad_line` does: "error" raises, and "skip" counts the drop `bad_line`.
        storage_options: Passed to fsspec for a URL.

    Attributes:
        extensions: The endings of the files to take from a folder. Their compressed forms are taken too.
    """

    _is_base = True
    extensions: ClassVar[Sequence[str]] = ()

    _extensions: ClassVar[tuple[str, ...]] = ()
    _fallback_extensions: ClassVar[tuple[str, ...]] = ()
    _magic: ClassVar[bytes] = b""
    _bad_lines = 0
    _keeps_dropped = False
    _feeds_tables = False  # Whether the next stage will ask each batch for its Arrow table.

    def __init__(
        self,
        path: Paths,
        *,
        batch_bytes: int = BATCH_BYTES,
        files_per_task: int | None = None,
        on_bad_lines: OnBadLines = "error",
        storage_options: Options = None,
    ) -> None:
        super().__init__(path, storage_options)
        refuse(
            type(self).__name__,
            locals(),
            batch_bytes=checks.whole(1),
            files_per_task=checks.optional(checks.whole(1)),
            on_bad_lines=checks.one_of("error", "skip"),
        )
        self.batch_bytes = int(batch_bytes)
        self.files_per_task = None if files_per_task is None else int(files_per_task)
        # Not a parameter: a run that stopped at a bad line can be resumed with "skip".
        self._skips_bad_lines = on_bad_lines == "skip"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if endings := vars(cls).get("extensions"):
            listed = [endings] if isinstance(endings, str) else endings
            cls._extensions = with_compressed(*(ending.lower() for ending in listed))

    def read(self, file: IO[bytes], path: str) -> Iterable[Mapping[str, Any]]:
        """The rows of one file, in order. `file` is open and unpacked, and `path` is its name."""
        raise NotImplementedError

    def bad_line(self, problem: str) -> None:
        """Call in `read` for a record that gives no row, saying where it is and what is wrong."""
        self._bad_line(problem, advises_skipping=True)

    def _bad_line(self, problem: str, *, advises_skipping: bool) -> None:
        if not self._skips_bad_lines:
            advice = '. To drop such lines and go on, set on_bad_lines="skip"' if advises_skipping else ""
            raise ValueError(problem + advice) from None
        where, found, cause = problem.partition(": ")
        count_dropped("bad_line", [{}], values=[cause or problem], source=where if found else None)
        if self._logs_bad_line():
            from loguru import logger

            self._bad_lines += 1
            more = ". Further bad lines are only counted" if self._bad_lines == _BAD_LINES_LOGGED else ""
            logger.warning("skipped {}{}", problem, more)

    def _logs_bad_line(self) -> bool:
        return self._bad_lines < _BAD_LINES_LOGGED

    def for_preview(self, preview: PreviewInfo) -> Self:
        limited = super().for_preview(preview)
        limited.batch_bytes, limited.files_per_task = min(self.batch_bytes, _PREVIEW_BATCH_BYTES), 1
        return limited

    def _check(self) -> None:
        super()._check()
        kind = type(self)
        if not self._extensions or (kind.read is DocumentReader.read and kind._read is DocumentReader._read):
            raise SpecError(
                f'{kind.__name__}: set extensions, as in (".txt",), and define read(self, file, path)'
            )

    def _listing(self, limit: int | None = None) -> Listing:
        listing = list_files(
            self._paths(),
            self._extensions,
            self._options,
            otherwise=self._fallback_extensions,
            magic=self._magic,
            with_fields=True,
            limit=limit,
        )
        if not listing.is_partial:
            # Beside the files of a user's own format, a table is more likely to describe them.
            related = () if set(self._extensions).isdisjoint(ROW_FORMATS) else ROW_FORMATS
            endings = (*self._extensions, *related)
            refuse_left_out(listing.files, listing.others, endings, self._row_test(listing.files))
        return attrs.evolve(listing, others=())

    def _paths(self) -> Sequence[str]:
        """The files, folders and globs to list."""
        return self.path

    def _row_test(self, files: Sequence[InputFile]) -> Callable[[InputFile], bool]:
        """A function that tells whether a file with another extension holds rows like those of `files`."""
        return lambda other: False

    def _pieces(self, files: Sequence[InputFile]) -> Iterator[Piece]:
        return pieces_of(files, self._spans, self.batch_bytes, self.files_per_task)

    def _unsplit_pieces(self, files: Sequence[InputFile]) -> Iterable[Piece]:
        return pieces_of(files, lambda file: [Span(file)], self.batch_bytes, self.files_per_task)

    def _pieces_by_file(self, files: Sequence[InputFile]) -> Iterable[Iterable[Piece]]:
        return (self._pieces([file]) for file in files)

    def _reading_stage(self, name: str) -> ReaderPart:
        return ReadPieces(copy.copy(self), name)

    def _spans(self, file: InputFile) -> Iterable[Span]:
        """The parts of `file` that different workers can read."""
        return [Span(file)]

    def _batches(self, span: Span) -> Iterator[Sized]:
        """The batches of `_read`, with the fields of the file's `key=value` folders."""
        return ((with_fields_of(span.file, batch), size) for batch, size in self._read(span))

    def _read(self, span: Span) -> Iterator[Sized]:
        """The span's rows, in batches of about `batch_bytes`."""
        path = span.file.shown
        with self._open(span.file) as file, decompressed(file, path) as stream:
            rows = self._checked_rows(stream, path)
            yield from batched(rows, Origin(path, "row"), DictRows, value_size, self.batch_bytes)

    def _checked_rows(self, stream: IO[bytes], path: str) -> Iterator[tuple[int, dict[str, Any]]]:
        number = 1
        try:
            for row in self.read(stream, path):
                if not isinstance(row, Mapping):
                    raise TypeError(f"read() must yield dictionaries, but it gave a {type(row).__name__}")
                yield number, dict(row)
                number += 1
        except Exception as error:
            raise ValueError(f"{path}, at row {number}: {type(error).__name__}: {error}") from error


def batched(
    rows: Iterable[tuple[int, T]],
    origin: Origin,
    store: Callable[[list[T]], Store],
    size_of: Callable[[T], int],
    batch_bytes: int,
) -> Iterator[Sized]:
    """Numbered rows in batches, each of which ends once it holds `batch_bytes`."""
    held: dict[int, T] = {}
    size = 0
    for number, row in rows:
        held[number] = row
        size += size_of(row)
        if size >= batch_bytes:
            yield from_store(store(list(held.values())), origin, held), size
            held, size = {}, 0
    yield from_store(store(list(held.values())), origin, held), size


def value_size(value: Any) -> int:
    """About how many bytes a Python value holds."""
    if isinstance(value, str | bytes):
        return 8 + len(value)
    if isinstance(value, dict | list | tuple):
        return 8 + sum(map(value_size, value.values() if isinstance(value, dict) else value))
    return int(getattr(value, "nbytes", 8))


class ReadPieces(ReaderPart):
    """Turns a piece into named batches: one, unless the file is long and cannot be split."""

    # It fuses with the stages after it, which then get each batch as soon as it is read.
    fan_out = False
    _can_pause = True

    def before_run(self, run: RunInfo) -> None:
        self._reader = copy.copy(self._reader)
        self._reader._keeps_dropped = run.keeps_dropped
        self._reader._feeds_tables = any(
            getattr(kind, "_takes_tables", False) for kind in run.later_stages[:1]
        )

    def process(self, task: Piece) -> Iterator[DocumentBatch]:
        try:
            batches = (
                self._joined(task.spans) if task.spans[1:] else (b for b, _ in self._read(task.spans[0]))
            )
            for name, batch in numbered(task.name, batches, "batch"):
                yield renamed(batch, name)
        except (OSError, ValueError) as error:
            if self.on_error != "skip":
                raise
            raise ValueError(f"{error}. {self._loss(task.spans[0])}") from error

    def _read(self, span: Span) -> Iterator[Sized]:
        """The span's batches that have rows. One that is all of its file is marked so."""
        filled = (sized for sized in self._reader._batches(span) if len(sized[0]))
        ahead = list(itertools.islice(filled, 2))
        if len(ahead) == 1 and span == Span(span.file):
            ahead = [(as_whole_file(batch), size) for batch, size in ahead]
        while ahead:
            yield ahead.pop(0)
        yield from filled

    def _joined(self, spans: Sequence[Span]) -> Iterator[DocumentBatch]:
        """The batches of small files are joined, while they stay small and none fills a batch by itself."""
        held: list[DocumentBatch] = []
        room = 0
        for span in spans:
            is_first = True
            for batch, size in self._all_or_none(span) if self.on_error == "skip" else self._read(span):
                if held and not (is_first and size <= room and joinable(held[0], batch)):
                    yield join(held)
                    held = []
                room = (room if held else 2 * self._reader.batch_bytes) - size
                held.append(batch)
                is_first = False
        if held:
            yield join(held)

    def _all_or_none(self, span: Span) -> list[Sized]:
        """The batches of one small file among several. Its fault is a failure of its own, and costs no other file."""
        try:
            return list(self._read(span))
        except (OSError, ValueError) as error:
            report_failure(f"{type(error).__name__}: {error}. {self._loss(span)}", files=(span.file.shown,))
            return []

    def _loss(self, span: Span) -> str:
        """Says what skipping `span` costs. The rows are counted by reading it again, past bad lines."""
        lenient = copy.copy(self._reader)
        lenient._skips_bad_lines, lenient._bad_lines = True, _BAD_LINES_LOGGED
        rows, is_exact, batches = 0, True, lenient._read(span)
        outside = contextvars.Context()  # What this second reading drops or counts is no part of the run.
        try:
            while sized := outside.run(next, batches, None):
                rows += len(sized[0])
        except (OSError, ValueError):
            is_exact = False
        return f"That skips {'' if is_exact else 'at least '}{rows:,} readable rows of {span.file.shown}"
