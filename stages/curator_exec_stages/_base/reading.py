"""The base of the document readers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, ClassVar, Literal, Self, TypeVar

from curator_exec import PreviewInfo, SpecError, count_dropped
from curator_exec.toolkit import checks
from curator_exec_stages._base.compression import decompressed, with_compressed
from curator_exec_stages._base.file_reader import FileReader, ReaderPart
from curator_exec_stages._base.input_file import InputFile
from curator_exec_stages._base.listing import Listing, Paths, list_files, some
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.pieces import Piece, Span, numbered, pieces_of
from curator_exec_stages._base.storage import Options
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._documents.batch import from_store, join, joinable, renamed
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


class DocumentReader(FileReader):
    """Reads files into `DocumentBatch` tasks. For a format of your own, set `extensions` and define `read`.

    The base lists the files, unpacks them, cuts batches, names them, and lets a checkpoint skip finished files.

    Args:
        path: A file, a folder, a glob or a URL, or a list of them.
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
    # Arguments that format 1 checkpoints lack. While they have these values, `params` leaves them out.
    _unrecorded_defaults: ClassVar[Mapping[str, Any]] = {}
    _bad_lines = 0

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
        count_dropped("bad_line")
        if self._logs_bad_line():
            from loguru import logger

            self._bad_lines += 1
            more = ". Further bad lines are only counted" if self._bad_lines == _BAD_LINES_LOGGED else ""
            logger.warning("skipped {}{}", problem, more)

    def _logs_bad_line(self) -> bool:
        return self._bad_lines < _BAD_LINES_LOGGED

    def params(self) -> Mapping[str, Any]:
        usual = self._unrecorded_defaults
        return {name: v for name, v in super().params().items() if name not in usual or v != usual[name]}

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
        return list_files(
            self.path,
            self._extensions,
            self._options,
            otherwise=self._fallback_extensions,
            magic=self._magic,
            limit=limit,
        )

    def _pieces(self, files: Sequence[InputFile]) -> Iterator[Piece]:
        return pieces_of(files, self._spans, self.batch_bytes, self.files_per_task)

    def _reading_stage(self, name: str) -> ReaderPart:
        return ReadPieces(copy.copy(self), name)

    def _spans(self, file: InputFile) -> Iterable[Span]:
        """The parts of `file` that different workers can read."""
        return [Span(file)]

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

    def process(self, task: Piece) -> Iterator[DocumentBatch]:
        try:
            for name, batch in numbered(task.name, self._batches_of(task), "batch"):
                yield renamed(batch, name)
        except (OSError, ValueError) as error:
            if self.on_error != "skip":
                raise
            raise ValueError(f"{error}. {self._loss(task)}") from error

    def _batches_of(self, piece: Piece) -> Iterator[DocumentBatch]:
        """The batches of small files are joined, while they stay small and none fills a batch by itself."""
        held: list[DocumentBatch] = []
        room = 0
        for span in piece.spans:
            is_first = True
            for batch, size in self._reader._read(span):
                if not len(batch):
                    continue
                if len(piece.spans) == 1:
                    yield batch
                    continue
                if held and not (is_first and size <= room and joinable(held[0], batch)):
                    yield join(held)
                    held = []
                room = (room if held else 2 * self._reader.batch_bytes) - size
                held.append(batch)
                is_first = False
        if held:
            yield join(held)

    def _loss(self, piece: Piece) -> str:
        """Says what skipping `piece` costs. The rows are counted by reading it again, past bad lines."""
        lenient = copy.copy(self._reader)
        lenient._skips_bad_lines, lenient._bad_lines = True, _BAD_LINES_LOGGED
        rows, is_exact = 0, True
        for span in piece.spans:
            try:
                for batch, _ in lenient._read(span):
                    rows += len(batch)
            except (OSError, ValueError):
                is_exact = False
        files = some(piece.source_files, 100)
        return f"The skipped task holds {'' if is_exact else 'at least '}{rows:,} readable rows of {files}"
