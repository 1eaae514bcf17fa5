"""Documents from your own list of URLs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from curator_exec import PathUse, ProcessingStage, SpecError, storage
from curator_exec.toolkit import checks, masked
from curator_exec_stages._base.reading import DocumentReader
from curator_exec_stages._base.storage import PathLike
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._download.request import (
    DownloadedFile,
    DownloadRequest,
    as_request,
    file_name,
)
from curator_exec_stages._download.source import DownloadSource, Record
from curator_exec_stages._download.url_list import once_each, read_url_list
from curator_exec_stages._formats.delimited import CsvReader
from curator_exec_stages._formats.jsonl import JsonlReader
from curator_exec_stages._formats.parquet_reader import ParquetReader
from curator_exec_stages._formats.warc import WarcReader, require_warc_libraries

_READERS: tuple[type[DocumentReader], ...] = (JsonlReader, ParquetReader, CsvReader, WarcReader)


class UrlListSource(DownloadSource):
    """The rows of the JSONL, Parquet, CSV, WARC and WET files at a list of URLs.

    Args:
        urls: A list of URLs or `DownloadRequest`s, or the path of a file as `UrlListReader` reads it.
        reader: Makes the reader for a downloaded file's path, as `partial(CsvReader, delimiter=";")` does.
            By default each URL's extension decides.
    """

    def __init__(
        self,
        download_dir: PathLike,
        *,
        urls: PathLike | Sequence[str | DownloadRequest],
        reader: Callable[[str], DocumentReader] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(download_dir, **options)
        is_path = isinstance(urls, str | os.PathLike) and not str(urls).lower().startswith(
            ("http:", "https:")
        )
        if not (is_path or isinstance(urls, list | tuple)):  # The value is left out, as it may hold a secret.
            raise SpecError(f"{type(self).__name__}: urls: use a list, or a text file's path")
        self._check_options(
            {"reader": reader}, reader=checks.optional(checks.Rule(callable, "a reader's class"))
        )
        self._urls = (
            storage.locate(urls, owner=type(self).__name__).path
            if isinstance(urls, str | os.PathLike)
            else [as_request(url) for url in urls]
        )
        self.reader = reader

    def preflight(self) -> None:
        requests = list(once_each(self.list_urls()))
        # A file that cannot be read is better refused before the downloads than after them.
        reads_by_extension = self.reader is None and type(self).read_records is UrlListSource.read_records
        if reads_by_extension and WarcReader in {_reader_for(request.url) for request in requests}:
            require_warc_libraries()

    def _declared_paths(self) -> Iterator[PathUse]:
        if isinstance(self._urls, str):
            yield PathUse(self._urls, "input", argument="urls")
        # The last two suffixes of each name, as in ".jsonl.gz".
        endings = {
            "." + ".".join(file_name(as_request(r).url).lower().split(".")[-2:]) for r in self.list_urls()
        }
        yield PathUse(self.download_dir, "shared", argument="download_dir", extensions=tuple(endings))

    def list_urls(self) -> Iterable[DownloadRequest]:
        return read_url_list(self._urls) if isinstance(self._urls, str) else self._urls

    def read_records(self, file: DownloadedFile) -> Iterable[Record | DocumentBatch]:
        tasks: Iterable[Any] = [None]
        for part in (self.reader or _reader_for(file.url))(file.path).decompose():
            tasks = _through(part, tasks)
        return tasks


def _through(stage: ProcessingStage[Any, Any], tasks: Iterable[Any]) -> Iterator[Any]:
    for task in tasks:
        made = stage.process(task)
        if made is not None:
            yield from made if isinstance(made, Iterator) else [made]


def _reader_for(url: str) -> type[DocumentReader]:
    name = file_name(url).lower()
    for reader in _READERS:
        if name.endswith((*reader._extensions, *reader._fallback_extensions)):
            return reader
    raise SpecError(
        f"{masked(url)} does not end like a JSONL, Parquet, CSV, WARC or WET file: "
        "pass reader=, or define read_records in a subclass"
    )
