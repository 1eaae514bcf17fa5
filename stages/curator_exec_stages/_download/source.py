"""The base of the sources that list URLs, download them and read the files as rows."""

from __future__ import annotations

import abc
import copy
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import attrs

from curator_exec import CompositeStage, PathUse, PreviewInfo, ProcessingStage, SpecError
from curator_exec.toolkit import checks, masked
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.reading import BATCH_BYTES
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._documents.batch import renamed, with_store
from curator_exec_stages._documents.stores import DictRows
from curator_exec_stages._documents.values import copied
from curator_exec_stages._download.request import (
    DownloadedFile,
    DownloadRequest,
    as_request,
    check_url,
)
from curator_exec_stages._download.stage import DownloadStage
from curator_exec_stages._download.url_list import once_each

Record = dict[str, Any]
_BATCH_ROWS = 10_000


class DownloadSource(CompositeStage):
    """Starts a pipeline with documents from the web. A subclass defines `list_urls` and `read_records`.

    Its children are `list_urls`, `download`, `read_records` and, if the subclass defines it, `extract`.

    Args:
        limit: Take only this many of the listed files.
        **download_options: The arguments of `DownloadStage`. They hold for `fetch` too.
    """

    downloads_per_node: ClassVar[int] = 2

    def __init__(
        self, download_dir: str | os.PathLike[str], *, limit: int | None = None, **download_options: Any
    ) -> None:
        self._check_options({"limit": limit}, limit=checks.optional(checks.whole(1)))
        self._download = DownloadStage(download_dir, **download_options)
        self.download_dir = self._download.download_dir
        self.limit = limit

    def params(self) -> Mapping[str, Any]:
        # Each file is a source of its own, so a run may resume with a higher limit.
        return {name: value for name, value in super().params().items() if name != "limit"}

    def preflight(self) -> None:
        """Runs on the driver before any cluster is started. Raise to refuse the run."""

    @abc.abstractmethod
    def list_urls(self) -> Iterable[str | DownloadRequest]:
        """What to download."""

    @abc.abstractmethod
    def read_records(self, file: DownloadedFile) -> Iterable[Record | DocumentBatch]:
        """The rows in one file, singly or in batches. One worker reads a whole file."""

    def extract(self, record: Record) -> Record | None:
        """A record's document, or None to drop it. Slow work belongs here, as it spreads over the cluster."""
        return record

    def fetch(self, url: str) -> bytes:
        """The content of a small file, such as an index, with the retries of a download."""
        download = self._download.with_()
        try:
            return download._read(check_url(url))
        finally:
            download.teardown()

    def decompose(self) -> Sequence[ProcessingStage[Any, Any]]:
        download = self._download.with_(name="download", num_workers_per_node=self.downloads_per_node)
        extracts = type(self).extract is not DownloadSource.extract
        return [ListUrls(self), download, ReadRecords(self), *([Extract(self)] if extracts else [])]

    def _declared_paths(self) -> Iterable[PathUse]:
        return ()

    def _check_options(self, values: Mapping[str, object], **rules: checks.Rule) -> None:
        refuse(type(self).__name__, values, **rules)


def base(url: str) -> str:
    """A checked base URL, to which a slash and a path can be added."""
    return check_url(url).rstrip("/")


@attrs.define(slots=False, eq=False)
class _Child:
    source: DownloadSource

    def params(self) -> Mapping[str, Any]:
        return {"source": type(self.source).__qualname__, **self.source.params()}


class ListUrls(_Child, ProcessingStage[None, DownloadRequest]):
    name = "list_urls"

    def preflight(self) -> None:
        self.source.preflight()

    def declared_paths(self) -> Iterable[PathUse]:
        return self.source._declared_paths()

    def process(self, task: None) -> Iterator[DownloadRequest]:
        if task is not None:
            raise SpecError(f"{type(self.source).__name__} lists its own URLs: put it first, with no inputs")
        yield from itertools.islice(once_each(map(as_request, self.source.list_urls())), self.source.limit)


class ReadRecords(_Child, ProcessingStage[DownloadedFile, DocumentBatch]):
    name = "read_records"
    _most_rows: int | None = None

    def for_preview(self, preview: PreviewInfo) -> ReadRecords:
        limited = copy.copy(self)
        limited._most_rows = preview.rows
        return limited

    def process(self, task: DownloadedFile) -> Iterator[DocumentBatch]:
        if not os.path.exists(task.path):
            raise FileNotFoundError(f"{task.path} is not on this node: every node must see one download_dir")
        name = os.path.basename(task.path).replace(".", "_")
        try:
            rows = 0
            for number, batch in enumerate(
                _batched(self.source.read_records(task), self._most_rows or _BATCH_ROWS)
            ):
                yield renamed(batch, f"{name}.batch-{number:05d}")
                rows += len(batch)
                if self._most_rows and rows >= self._most_rows:
                    return
        except Exception as error:
            raise ValueError(f"cannot read {masked(task.url)} (saved as {task.path}): {error}") from error


class Extract(_Child, ProcessingStage[DocumentBatch, DocumentBatch]):
    name = "extract"

    def process(self, task: DocumentBatch) -> DocumentBatch:
        documents, reasons = [], []
        for row, record in enumerate(task.to_pylist()):
            try:
                document = self.source.extract(record)
            except Exception as error:
                raise ValueError(f"{task.locate(row)}: {type(error).__name__}: {error}") from error
            reasons.append("nothing to extract" if document is None else None)
            if isinstance(document, Mapping):
                documents.append(document)
            elif document is not None:
                kind = type(document).__name__
                raise TypeError(f"{task.locate(row)}: extract must return a dict or None, not a {kind}")
        return with_store(task.drop_rows(reasons), DictRows([copied(dict(one)) for one in documents]))


def _batched(records: Iterable[Record | DocumentBatch], most_rows: int) -> Iterator[DocumentBatch]:
    rows: list[Record] = []
    size = 0
    for record in records:
        is_batch = isinstance(record, DocumentBatch)
        if rows and (is_batch or len(rows) == most_rows or size >= BATCH_BYTES):
            yield DocumentBatch(rows)
            rows, size = [], 0
        if isinstance(record, DocumentBatch):
            yield record
        elif isinstance(record, Mapping):
            rows.append(record)
            size += sum(len(value) for value in record.values() if isinstance(value, str | bytes))
        else:
            raise TypeError(f"read_records must yield dicts or batches, not a {type(record).__name__}")
    if rows:
        yield DocumentBatch(rows)
