"""The tasks of a document reader: parts of large files, and groups of small ones."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import attrs

from curator_exec_stages._base.compression import is_compressed
from curator_exec_stages._base.input_file import InputFile
from curator_exec_stages._base.messages import some
from curator_exec_stages._base.storage import digest

T = TypeVar("T")

# Up to this many files, each is a task of its own, so that a small job still uses every worker.
_FEW_FILES = 64
# Only evens out the tasks. Batches are cut by the size of what was really decoded.
_TYPICAL_COMPRESSION = 4


@attrs.frozen
class Span:
    """A part of a file, in the format's own unit. Without an `end`, it goes to the end of the file.

    Attributes:
        lines_before: How many lines precede `start`, where the format has counted them.
    """

    file: InputFile
    start: int = 0
    end: int | None = None
    lines_before: int = 0


@attrs.frozen(repr=False)
class Piece:
    """What one call reads: a part of a large file, one file, or several small ones."""

    name: str
    spans: tuple[Span, ...]

    @property
    def source_files(self) -> tuple[str, ...]:
        """The files that a failure names."""
        return tuple(span.file.shown for span in self.spans)

    def __repr__(self) -> str:
        return f"Piece({self.name!r}, files=[{some(span.file.relative for span in self.spans)}])"


def part_name(name: str, index: int, word: str = "part") -> str:
    """The name of one of several parts. The names sort in order."""
    return f"{name}.{word}-{index:05d}"


def numbered(name: str, parts: Iterable[T], word: str = "part") -> Iterator[tuple[str, T]]:
    """Each part with its name, which is plain `name` if there is only one."""
    rest = iter(parts)
    ahead = list(itertools.islice(rest, 2))
    if len(ahead) == 1:
        yield name, ahead.pop()
        return
    for index in range(len(ahead)):
        yield part_name(name, index, word), ahead.pop(0)
    for index, part in enumerate(rest, 2):
        yield part_name(name, index, word), part


def pieces_of(
    files: Sequence[InputFile],
    split: Callable[[InputFile], Iterable[Span]],
    batch_bytes: int,
    files_per_task: int | None,
) -> Iterator[Piece]:
    """The pieces, in order. A file is split only when its turn comes."""
    automatic = files_per_task is None and len(files) > _FEW_FILES
    most = len(files) if automatic else files_per_task or 1
    group: list[InputFile] = []
    size = 0
    for file in files:
        rest = _spans_of(file, split)
        spans = list(itertools.islice(rest, 2))
        weight = file.size * (_TYPICAL_COMPRESSION if is_compressed(file.path) else 1)
        if group and (len(spans) > 1 or len(group) == most or size + weight > batch_bytes):
            yield _grouped(group)
            group, size = [], 0
        if len(spans) > 1:
            yield from (
                Piece(name, (span,)) for name, span in numbered(file.name, itertools.chain(spans, rest))
            )
            continue
        group.append(file)
        size += weight
        # Groups also end at names picked by hash, so that a new file disturbs only its neighbours.
        if automatic and int(digest(file.name), 16) % 32 == 0:
            yield _grouped(group)
            group, size = [], 0
    if group:
        yield _grouped(group)


def _spans_of(file: InputFile, split: Callable[[InputFile], Iterable[Span]]) -> Iterator[Span]:
    """A file that cannot be split is left to the task that reads it, so that its fault costs no other file."""
    is_begun = False
    try:
        for span in () if file.entry.is_encoded else split(file):
            is_begun = True
            yield span
    except (OSError, ValueError):
        if is_begun:
            raise
    if not is_begun:
        yield Span(file)


def _grouped(files: Sequence[InputFile]) -> Piece:
    name = files[0].name
    if len(files) > 1:
        name += f".group-{digest(repr([file.name for file in files]))}"
    return Piece(name, tuple(map(Span, files)))
