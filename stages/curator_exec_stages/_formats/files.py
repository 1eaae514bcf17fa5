"""A row for each file: its bytes, its text, or the text of a PDF."""

from __future__ import annotations

import abc
import codecs
import contextlib
import io
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from curator_exec import count
from curator_exec.toolkit import checks
from curator_exec_stages._base.compression import decompressed, with_compressed
from curator_exec_stages._base.encodings import ENCODING, MARK_BYTES, encoding_of, wrong_encoding
from curator_exec_stages._base.input_file import InputFile
from curator_exec_stages._base.listing import Listing, Paths, list_files
from curator_exec_stages._base.media_reading import MAX_FILE_BYTES, MediaReader
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.pieces import Span
from curator_exec_stages._base.reading import BATCH_BYTES, Sized
from curator_exec_stages._base.storage import Options
from curator_exec_stages._documents.batch import from_store
from curator_exec_stages._documents.origin import Origin
from curator_exec_stages._documents.stores import DictRows
from curator_exec_stages._extras import require
from curator_exec_stages._formats.signatures import refuse_binary

_START_BYTES, _BLOCK_BYTES = 4096, 1 << 20
_ENDING = checks.Rule(lambda v: isinstance(v, str) and re.fullmatch(r"\.?[\w+-]+(\.[\w+-]+)*", v), "")
_EXTENSIONS = checks.optional(
    checks.Rule(
        lambda v: _ENDING.test(v) or (isinstance(v, list | tuple) and v and all(map(_ENDING.test, v))),
        'an ending such as ".wav", or a list of them',
    )
)
_PDFIUM = threading.Lock()  # PDFium may be used by one thread at a time.


class _WholeFileReader(MediaReader):
    """Gives each file as a row with the fields "path" and `_field`."""

    _is_base = True
    _field: ClassVar[str] = "text"
    _unpacks: ClassVar[bool] = True
    extensions: Any = None  # type: ignore[misc]

    def _choose(self, extensions: str | Sequence[str] | None) -> None:
        refuse(type(self).__name__, locals(), extensions=_EXTENSIONS)
        listed = [extensions] if isinstance(extensions, str) else extensions
        self.extensions = listed and tuple(f".{ending.lower().removeprefix('.')}" for ending in listed)

    def _listing(self, limit: int | None = None) -> Listing:
        if self._unpacks and not self.extensions:
            return super()._listing(limit)
        endings = self.extensions or self._extensions
        endings, may_repeat = (with_compressed(*endings), ()) if self._unpacks else (endings, endings)
        return list_files(
            self.path, endings, self._options, with_fields=True, may_repeat=may_repeat, limit=limit
        )

    def _read(self, span: Span) -> Iterator[Sized]:
        path = span.file.shown
        value = self._value(self._content(span.file), path)
        # A name that is not UTF-8 is escaped, so that Parquet can hold it.
        row = {
            "path": path.encode(errors="surrogateescape").decode(errors="backslashreplace"),
            self._field: value,
        }
        yield from_store(DictRows([row]), Origin(path, "row"), [1]), len(value)

    def _content(self, file: InputFile) -> bytes:
        self._check_size(file.size, file.shown)
        with self._open(file) as opened, decompressed(opened, file.shown if self._unpacks else "") as stream:
            blocks = [stream.read(file.size + 1)]
            size = len(blocks[0])
            while size <= self._max_file_bytes and (block := stream.read(_BLOCK_BYTES)):
                blocks.append(block)
                size += len(block)
        self._check_size(size, f"{file.shown}, once unpacked,")
        return b"".join(blocks)

    @abc.abstractmethod
    def _value(self, content: bytes, path: str) -> str | bytes:
        """What the row holds of a file's contents."""


class FileReader(_WholeFileReader):
    """Reads each file as a row with the fields `path` and `bytes`. Nothing is decoded or unpacked.

    A file that cannot be read, or is too large, is one of the run's `failures`, and the other files go on. To stop at
    the first, use `.with_({"FileReader": {"on_error": "raise"}})`.

    Args:
        path: A file, a folder, a glob or a URL, or a list of them. A `key=value` subfolder adds a field.
        extensions: The endings of the files to take from a folder, such as ".wav". By default, all but hidden files.
        max_file_bytes: A larger file is refused without being read.
        batch_bytes: About how much data makes one batch. A larger file is a batch of its own.
        files_per_task: How many small files may share a batch. By default they do only when there are many.
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = ("",)
    _field, _unpacks = "bytes", False

    def __init__(
        self,
        path: Paths,
        *,
        extensions: str | Sequence[str] | None = None,
        max_file_bytes: int = MAX_FILE_BYTES,
        batch_bytes: int = BATCH_BYTES,
        files_per_task: int | None = None,
        storage_options: Options = None,
    ) -> None:
        super().__init__(
            path,
            max_file_bytes=max_file_bytes,
            batch_bytes=batch_bytes,
            files_per_task=files_per_task,
            storage_options=storage_options,
        )
        self._choose(extensions)

    def _value(self, content: bytes, path: str) -> bytes:
        return content


class TextReader(_WholeFileReader):
    """Reads each text file, plain or compressed, as a row with the fields `path` and `text`. Lines end in LF.

    A file that is not text in its encoding, or is too large, is one of the run's `failures`, and the other files go on.
    To stop at the first, use `.with_({"TextReader": {"on_error": "raise"}})`.

    Args:
        path: A file, a folder, a glob or a URL, or a list of them. A `key=value` subfolder adds a field.
        extensions: The endings of the files to take from a folder. By default .txt, .text, .md, .markdown and .rst.
        encoding: The encoding of the files that have no byte-order mark.
        max_file_bytes: A file that is larger, once unpacked, is refused.
        batch_bytes: About how much data makes one batch. A larger file is a batch of its own.
        files_per_task: How many small files may share a batch. By default they do only when there are many.
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = with_compressed(".txt", ".text", ".md", ".markdown", ".rst")

    def __init__(
        self,
        path: Paths,
        *,
        extensions: str | Sequence[str] | None = None,
        encoding: str = "utf-8",
        max_file_bytes: int = MAX_FILE_BYTES,
        batch_bytes: int = BATCH_BYTES,
        files_per_task: int | None = None,
        storage_options: Options = None,
    ) -> None:
        super().__init__(
            path,
            max_file_bytes=max_file_bytes,
            batch_bytes=batch_bytes,
            files_per_task=files_per_task,
            storage_options=storage_options,
        )
        self._choose(extensions)
        refuse(type(self).__name__, locals(), encoding=ENCODING)
        self.encoding = codecs.lookup(encoding).name

    def _value(self, content: bytes, path: str) -> str:
        start = content[:_START_BYTES]
        refuse_binary(start, path)
        # Without a mark, any bytes can pass for UTF-16.
        encoding = encoding_of(start[:MARK_BYTES], self.encoding)
        try:
            text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise ValueError(f"{path}, line {line}: {wrong_encoding(encoding)}") from None
        if "\0" in text[:_START_BYTES]:
            raise ValueError(f"{path} holds NUL characters, so it is not text, or needs encoding='utf-16-le'")
        return text


class PdfReader(_WholeFileReader):
    """Reads each PDF as a row with the fields `path` and `text`. It needs the `pdf` extra.

    The text is what PDFium finds, with an empty line between pages. Scanned pages have none, and are counted in the
    metric `pages_without_text`. A file that is damaged, cut short, locked by a password or too large is one of the
    run's `failures`, and the other files go on. To stop at the first, use `.with_({"PdfReader": {"on_error": "raise"}})`.
    Only a file that crashes PDFium takes the others of its task along, which `files_per_task=1` prevents.

    Args:
        path: A file, a folder, a glob or a URL, or a list of them. A `key=value` subfolder adds a field.
        max_file_bytes: A larger file is refused without being read.
        batch_bytes: About how many bytes of PDF make one batch.
        files_per_task: How many small files may share a batch. By default they do only when there are many.
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = with_compressed(".pdf")
    _magic = b"%PDF-"

    def __init__(
        self,
        path: Paths,
        *,
        max_file_bytes: int = MAX_FILE_BYTES,
        batch_bytes: int = BATCH_BYTES,
        files_per_task: int | None = None,
        storage_options: Options = None,
    ) -> None:
        super().__init__(
            path,
            max_file_bytes=max_file_bytes,
            batch_bytes=batch_bytes,
            files_per_task=files_per_task,
            storage_options=storage_options,
        )

    def _check_input(self, listing: Listing) -> None:
        require(self, "pdf", "pypdfium2")

    def _value(self, content: bytes, path: str) -> str:
        import pypdfium2

        # PDFium would give what is left of a cut file, without a word.
        if self._magic in content[:_START_BYTES] and b"%%EOF" not in content.rstrip(b"\0")[-_START_BYTES:]:
            raise ValueError(f"{path} is cut short: it lacks the mark that ends a PDF")
        try:
            with _PDFIUM, contextlib.closing(pypdfium2.PdfDocument(content)) as document:
                pages = list(map(_page_text, document))
        except pypdfium2.PdfiumError as error:
            raise ValueError(f"{path} cannot be read as PDF: {str(error).rstrip('.')}") from None
        count("pages", len(pages))
        if empty := pages.count(""):
            count("pages_without_text", empty)
        return "\n\n".join(filter(None, pages))


def _page_text(page: Any) -> str:
    with contextlib.closing(page):
        text: str = page.get_textpage().get_text_bounded()
    # PDFium joins a word that a hyphen splits across lines, and leaves this character in its place.
    return re.sub(r"\r\n?", "\n", text).replace("\x02", "").strip()
