"""A reference set: rows that the input is compared with, and that are not passed on."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from curator_exec import PathUse, PreviewInfo, RunInfo, SpecError
from curator_exec.toolkit import checks
from curator_exec_stages._base.listing import absolute_paths, list_files
from curator_exec_stages._base.reading import DocumentReader
from curator_exec_stages._base.storage import Options, digest
from curator_exec_stages._documents.batch import DocumentBatch


def _is_path(value: object) -> bool:
    return isinstance(value, os.PathLike) or bool(checks.TEXT.test(value))


REFERENCE = checks.Rule(
    lambda v: (
        isinstance(v, DocumentReader)
        or _is_path(v)
        or (isinstance(v, list | tuple) and v and all(map(_is_path, v)))
    ),
    "a path, a list of paths, or a reader of files such as JsonlReader",
)


@attrs.frozen
class Reference:
    """A reader, or paths whose format is looked up when the run starts."""

    source: DocumentReader | tuple[str, ...]
    options: Options = attrs.field(default=None, repr=False)
    argument: str = "reference"

    @classmethod
    def of(cls, value: Any, options: Options, argument: str = "reference") -> Reference:
        """From the value of the stage's `argument`, which has passed `REFERENCE`."""
        return cls(
            value if isinstance(value, DocumentReader) else absolute_paths(value, argument), options, argument
        )

    def params(self) -> Mapping[str, Any]:
        if isinstance(self.source, tuple):
            return {"path": self.source}
        return {"reader": type(self.source).__name__, **self.source.params()}

    def for_preview(self, preview: PreviewInfo) -> Reference:
        """Its first rows."""
        return Reference(self._reader().for_preview(preview))

    def listed(self) -> ListedReference:
        """Its files as they are now. Raises if there are none."""
        lister, *loaders = self._reader().decompose()
        lister.preflight()
        return ListedReference(lister, PieceReader(loaders), self.argument)

    def _reader(self) -> DocumentReader:
        if not isinstance(self.source, tuple):
            return self.source
        from curator_exec_stages._formats.delimited import CsvReader
        from curator_exec_stages._formats.jsonl import JsonlReader
        from curator_exec_stages._formats.parquet_reader import ParquetReader
        from curator_exec_stages._formats.warc import WarcReader

        readers: dict[str, type[DocumentReader]] = {
            "JSONL": JsonlReader,
            "Parquet": ParquetReader,
            "CSV": CsvReader,
            "WARC": WarcReader,
        }
        usual = (*JsonlReader._extensions, *ParquetReader._extensions)
        rarer = (*JsonlReader._fallback_extensions, *CsvReader._extensions, *WarcReader._extensions)
        formats = {
            next(
                (name for name, kind in readers.items() if file.path.lower().endswith(kind._extensions)),
                "JSONL",
            )
            for file in list_files(self.source, usual, self.options, otherwise=rarer).files
        }
        first, *others = sorted(formats) or ["JSONL"]
        if others:
            raise SpecError(
                f"the reference set {', '.join(self.source)} holds both {first} and {others[0]} files: "
                "pass a reader, or a glob, for one of them"
            )
        return readers[first](self.source, storage_options=self.options)


@attrs.frozen
class PieceReader:
    """The stages of a reader that follow its listing."""

    _loaders: Sequence[Any]

    def read(self, piece: Any) -> Iterator[DocumentBatch]:
        first, *finishers = self._loaders
        batches: Iterator[DocumentBatch] = first.process(piece)
        for finisher in finishers:  # Such as the extraction of text from web pages.
            batches = map(finisher.process, batches)
        return batches


@attrs.frozen
class ListedReference:
    """A reference set whose files have been found."""

    _lister: Any
    reader: PieceReader
    _argument: str

    def version(self) -> str:
        """Text that changes when its files do."""
        files = self._lister._listing().files
        state = digest(repr([(file.path, file.size, file.version) for file in files]))
        return f"{len(files)} files, {sum(file.size for file in files)} bytes, version {state}"

    def declared_paths(self) -> Iterable[PathUse]:
        return [attrs.evolve(use, argument=self._argument) for use in self._lister.declared_paths()]

    def announce(self, run: RunInfo) -> None:
        """Call in `before_run`: warns of the files that are passed over."""
        self._lister._listing().announce(run)

    def pieces(self) -> list[Any]:
        """What `reader` takes."""
        return list(self._lister.process(None))
