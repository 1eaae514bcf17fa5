"""Web archives: WARC, and Common Crawl's WET."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import IO, Any

from curator_exec import ProcessingStage, count, count_dropped, storage
from curator_exec_stages._base.compression import decompressed, with_compressed
from curator_exec_stages._base.file_reader import ReaderPart
from curator_exec_stages._base.listing import Listing, Paths
from curator_exec_stages._base.pieces import Span
from curator_exec_stages._base.reading import BATCH_BYTES, MAX_LINE_BYTES, DocumentReader, Sized, batched
from curator_exec_stages._base.storage import Options
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._documents.batch import with_store
from curator_exec_stages._documents.origin import Origin
from curator_exec_stages._documents.stores import DictRows
from curator_exec_stages._extras import require
from curator_exec_stages._formats.http_body import UnusableBodyError, decoded_body, is_binary
from curator_exec_stages._formats.pages import page_text, too_deep

FIELDS = ("text", "url", "date", "warc_id")
_HTML = ("text/html", "application/xhtml+xml")

# A page whose text is still to be extracted: its bytes, its declared charset, and whether it is HTML.
_Body = tuple[bytes, str | None, bool]


class WarcReader(DocumentReader):
    """Reads WARC and WET files into `DocumentBatch` tasks with the fields text, url, date and warc_id.

    The text of an HTML page is its main content, without menus and footers. Responses that failed, were
    cut short, or are neither HTML nor plain text are dropped and counted.

    The reasons are `http_status`, `not_text`, `truncated`, `content_encoding`, `too_large` (over 64 MiB) and `too_deep`
    (over 2,000 nested elements). Other kinds of record are counted in the metric `other_records`. A file that is cut
    short is an error. It needs the `text` extra, and extracts the text with Resiliparse in its child
    `WarcReader.extract`.

    Args:
        path: A file, a folder, a glob or a URL, or a list of them. A `key=value` subfolder adds a field.
        batch_bytes: About how much data, before extraction, makes one batch.
        files_per_task: How many small files may share a batch. By default they do only when there are many.
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = with_compressed(".warc", ".warc.wet", ".wet")

    def __init__(
        self,
        path: Paths,
        *,
        batch_bytes: int = BATCH_BYTES,
        files_per_task: int | None = None,
        storage_options: Options = None,
    ) -> None:
        super().__init__(
            path, batch_bytes=batch_bytes, files_per_task=files_per_task, storage_options=storage_options
        )

    def decompose(self) -> Sequence[ProcessingStage[Any, Any]]:
        # Extraction is most of the work, so it is a stage that can be given workers of its own.
        return [*super().decompose(), ExtractText(self, f"{self.name or type(self).__name__}.extract")]

    def _check_input(self, listing: Listing) -> None:
        require_warc_libraries()

    def _read(self, span: Span) -> Iterator[Sized]:
        origin = Origin(span.file.shown, "record")
        with self._open(span.file) as file:
            pages = _pages(file, origin.path)
            yield from batched(pages, origin, DictRows, _page_size, self.batch_bytes)


def _page_size(page: dict[str, Any]) -> int:
    return len(page["text"][0]) or len(page["url"] or " ")


class ExtractText(ReaderPart):
    """Replaces each page's bytes with its text."""

    def outputs(self) -> Sequence[str]:
        return FIELDS

    def process(self, task: DocumentBatch) -> DocumentBatch:
        rows = [{**row, "text": page_text(*row["text"])} for row in task.to_pylist()]
        return with_store(task, DictRows(rows))


def require_warc_libraries() -> None:
    """Call in `preflight`: says what to install."""
    require("reading WARC", "text", "warcio", "resiliparse", "w3lib", "brotli")


def warc_documents(path: str, options: Options = None) -> Iterator[dict[str, Any]]:
    """The documents in one WARC or WET file, as `WarcReader` gives them."""
    with storage.locate(path, options).open() as file:
        for _, page in _pages(file, path):
            yield {**page, "text": page_text(*page["text"])}


def _pages(file: IO[bytes], path: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record that holds a page, with its number. Its "text" is a `_Body`."""
    from warcio.archiveiterator import WARCIterator
    from warcio.exceptions import ArchiveLoadFailed
    from warcio.statusandheaders import StatusAndHeadersParserException

    with decompressed(file, path) as stream:
        source = _Source(stream)
        number = 1
        try:
            records = WARCIterator(source, no_record_parse=True)
            for record in records:
                header = record.rec_headers.get_header
                if not (header("Content-Length") or "").isdigit():
                    raise _DamagedError("it has no Content-Length")
                try:
                    body = _body(record, records.loader)
                except UnusableBodyError as reason:
                    body = None
                    page = {"url": header("WARC-Target-URI"), "warc_id": header("WARC-Record-ID")}
                    count_dropped(reason.args[0], [page], source=f"{path}, record {number}")
                while record.raw_stream.read(1 << 20):
                    pass
                if record.raw_stream.limit:  # warcio takes an early end for the end of the record.
                    raise _DamagedError("the file is cut short")
                records.read_to_end()
                if records.err_count:
                    raise _DamagedError("it is longer than its Content-Length")
                if body is not None:
                    values = (body, header("WARC-Target-URI"), header("WARC-Date"), header("WARC-Record-ID"))
                    yield number, dict(zip(FIELDS, values, strict=True))
                number += 1
            source.check_end()
        except (_DamagedError, ArchiveLoadFailed, StatusAndHeadersParserException) as error:
            # warcio's own messages quote the file.
            cause = error if isinstance(error, _DamagedError) else "it does not start with a WARC header"
            raise ValueError(f"{path}, record {number} cannot be read as WARC: {cause}") from None


class _DamagedError(Exception):
    """A record that cannot be read, and why."""


class _Source:
    """A stream that remembers how it ended, since warcio stops without a word at any EOFError."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._error: EOFError | None = None

    def read(self, size: int = -1) -> bytes:
        try:
            return self._stream.read(size)
        except EOFError as error:
            self._error = error
            raise

    def tell(self) -> int:
        return self._stream.tell()

    def check_end(self) -> None:
        if self._error is not None:
            raise self._error


def _body(record: Any, loader: Any) -> _Body | None:
    import email.message

    if record.rec_type not in ("response", "resource", "conversion"):
        count("other_records")
        return None
    # Parsed only now: within warcio's own loop, a file that ends here would pass for a whole one.
    uri = record.rec_headers.get_header("WARC-Target-URI") or ""
    try:
        http = loader.load_http_headers(record.rec_type, uri, record.raw_stream, record.length)
    except EOFError:
        raise _DamagedError("the file is cut short") from None
    if http is not None and not http.get_statuscode().startswith("2"):
        raise UnusableBodyError("http_status")
    declared = email.message.Message()
    identified = record.rec_headers.get_header("WARC-Identified-Payload-Type")
    own = (record.rec_headers if http is None else http).get_header("Content-Type")
    declared["Content-Type"] = own or identified or "text/html"
    kind = declared.get_content_type()
    if kind not in (*_HTML, "text/plain"):
        raise UnusableBodyError("not_text")
    if any(
        record.rec_headers.get_header(name) is not None for name in ("WARC-Truncated", "WARC-Segment-Number")
    ):
        raise UnusableBodyError("truncated")
    content = record.raw_stream.read(MAX_LINE_BYTES + 1)
    if len(content) > MAX_LINE_BYTES:
        raise UnusableBodyError("too_large")
    content = decoded_body(content, (lambda _: None) if http is None else http.get_header, MAX_LINE_BYTES)
    if is_binary(content, own):
        raise UnusableBodyError("not_text")
    if kind in _HTML and too_deep(content):
        raise UnusableBodyError("too_deep")
    charset = declared.get_content_charset("utf-8" if record.rec_type == "conversion" else None)
    return content, charset, kind in _HTML
