"""What a downloaded file's own bytes show: its checksum, whether it was cut short, and whether it is a web page."""

from __future__ import annotations

import hashlib
import json
import os
import re
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

from curator_exec_stages._base.compression import decompressed, is_compressed

_PARQUET = b"PAR1"
_LONGEST_LAST_ROW = 16 << 20
_WEB_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?<(!doctype\s+html|html|head|body)[\s>]",
    re.IGNORECASE | re.DOTALL,
)
_DATA_FILE = re.compile(
    r"\.(jsonl?|ndjson|csv|tsv|txt|xml|parquet|arrow|warc|wet|wat|gz|bz2|xz|zstd?|zip|7z|tar|tgz|pdf|xlsx?"
    r"|wav|flac|mp[34]|ogg|opus|jpe?g|png|webp|np[yz]|bin|onnx|gguf|safetensors)$",
    re.IGNORECASE,
)
_SIGN_IN = re.compile(r"log[-_]?(in|on)|sign[-_]?in|\b(sso|saml|o?auth2?|authorize)\b", re.IGNORECASE)


def checksum_like(expected: str, path: Path) -> str:
    """The checksum of `path`, by the algorithm of `expected`."""
    algorithm = expected.partition(":")[0]
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return f"{algorithm}:{digest.hexdigest()}"


def ends_properly(path: Path, name: str) -> bool | None:
    """Whether a file has the end that its format needs. None if its format cannot tell."""
    with path.open("rb") as file:
        if file.read(len(_PARQUET)) == _PARQUET:
            file.seek(-len(_PARQUET), os.SEEK_END)
            return file.tell() > 0 and file.read() == _PARQUET
        if not is_compressed(name):
            return _ends_like_text(file, name)
        if not file.tell():
            return False
        file.seek(0)
        try:
            with decompressed(file, name) as stream:
                while stream.read(1 << 20):
                    pass
        except ValueError as error:  # Any other damage may only be a misleading name.
            return False if isinstance(error.__cause__, EOFError) else None
        return True


def is_page_instead(path: Path, asked: str, answered: str) -> bool:
    """Whether the file is a web page, although the URL that was `asked` names data or has led to a sign-in."""
    with path.open("rb") as file:
        if not _WEB_PAGE.match(file.read(4096)):
            return False
    wanted, reached = urlsplit(asked), urlsplit(answered)
    was_sent_to_sign_in = _SIGN_IN.search(f"{reached.hostname}{reached.path}") and not _SIGN_IN.search(asked)
    return bool(_DATA_FILE.search(wanted.path) or was_sent_to_sign_in)


def _ends_like_text(file: BinaryIO, name: str) -> bool | None:
    """A web page shows its end. JSON Lines show a cut inside a row, but not one between two rows."""
    start = max(0, file.seek(0, os.SEEK_END) - _LONGEST_LAST_ROW)
    file.seek(start)
    tail = file.read()
    if tail.rstrip()[-7:].lower() == b"</html>":
        return True
    _, newline, last_row = tail.rpartition(b"\n")
    if name.lower().endswith((".jsonl", ".ndjson")) and last_row.strip() and (newline or not start):
        try:
            json.loads(last_row)
        except ValueError:
            return False
    return None
