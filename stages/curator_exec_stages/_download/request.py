"""What to download, and what a download gives."""

from __future__ import annotations

import hashlib
import re
from typing import Any
from urllib.parse import unquote, urlsplit

import attrs

from curator_exec import CuratorError, SpecError
from curator_exec.toolkit import checks, masked

_SCHEMES = ("http", "https", "s3")
_HEX_DIGITS = {"md5": 32, "sha1": 40, "sha256": 64, "sha512": 128}
_NAME_BYTES = 120


class DownloadError(CuratorError):
    """A URL could not be downloaded. `status` is the HTTP status, if that was the cause."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def check_url(url: Any) -> str:
    """`url`, if it is one that can be downloaded."""
    try:
        if not isinstance(url, str):
            raise ValueError(f"it is a {type(url).__name__}, not text")
        parts = urlsplit(url)
        if parts.scheme not in _SCHEMES:
            raise ValueError("it must start with http://, https:// or s3://")
        if not parts.hostname or parts.port == 0:
            raise ValueError("it names no host")
        if not url.isprintable():
            raise ValueError("it holds an invisible character")
    except ValueError as error:
        raise SpecError(f"{masked(url)[:200]!r} is not a URL to download: {error}") from None
    return url


def _checksum(value: str | None) -> str | None:
    if value is None:
        return None
    algorithm, _, digits = str(value).lower().rpartition(":")
    for name, length in _HEX_DIGITS.items():
        if algorithm in ("", name) and re.fullmatch(f"[0-9a-f]{{{length}}}", digits):
            return f"{name}:{digits}"
    raise SpecError(f"checksum={value!r}: use an md5, sha1, sha256 or sha512 digest, as in 'sha256:9f86...'")


@attrs.frozen
class DownloadRequest:
    """A URL, with what is known about its file.

    Attributes:
        checksum: A hexadecimal md5, sha1, sha256 or sha512 digest, with or without a prefix such as `md5:`.
        size: The file's length in bytes.
    """

    url: str = attrs.field(converter=check_url, repr=lambda url: repr(masked(url)))
    checksum: str | None = attrs.field(default=None, converter=_checksum, kw_only=True)
    size: int | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if problems := checks.attribute_problems(self, size=checks.optional(checks.whole())):
            raise SpecError(*problems)


def as_request(url: str | DownloadRequest) -> DownloadRequest:
    """A request, from one or from a bare URL."""
    return url if isinstance(url, DownloadRequest) else DownloadRequest(url)


@attrs.frozen
class DownloadedFile:
    """A whole file on disk. It can be passed to `open` and `Path` as it is."""

    url: str = attrs.field(repr=lambda url: repr(masked(url)))
    path: str
    size: int

    def __fspath__(self) -> str:
        return self.path


def file_name(url: str) -> str:
    """A digest of `url`, then the harmless part of its last segment, which keeps the extension."""
    digest = hashlib.sha256(url.partition("#")[0].encode()).hexdigest()[:24]
    segment = re.sub(r"[^\w.-]", "_", unquote(urlsplit(url).path.rpartition("/")[2]))
    ending = segment.encode()[-_NAME_BYTES:].decode(errors="ignore").strip(".")
    return f"{digest}-{ending}" if ending else digest
