"""Names the format of a file that a reader of text was given by mistake."""

from __future__ import annotations

from curator_exec_stages._base.compression import MAGICS

_WORKBOOK = "it is a spreadsheet's workbook, not text: save each sheet as CSV"
_ZIP = b"PK\x03\x04"
# A workbook is a zip archive, and one of its first members has such a name.
_IN_WORKBOOK = (b"[Content_Types].xml", b"_rels/", b"docProps/", b"xl/", b"opendocument.spreadsheet")
_OTHERS: tuple[tuple[bytes | tuple[bytes, ...], str], ...] = (
    (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", _WORKBOOK),
    (_ZIP, "it is a zip archive, not text: unpack it first"),
    (MAGICS, "it is compressed, not UTF-8 text: give it the extension that says so"),
    (b"PAR1\x15", "it is a Parquet file, not UTF-8 text: use ParquetReader"),
)


def refuse_binary(start: bytes, path: str) -> None:
    """Raise if `start` begins a known binary format. Skipping bad lines would drop such a file line by line."""
    if start.startswith(_ZIP) and any(name in start for name in _IN_WORKBOOK):
        raise ValueError(f"{path}, line 1: {_WORKBOOK}")
    for signature, problem in _OTHERS:
        if start.startswith(signature):
            raise ValueError(f"{path}, line 1: {problem}")
