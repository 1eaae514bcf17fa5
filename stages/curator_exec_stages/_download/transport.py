"""One attempt at reading a URL, from an offset, over HTTP or S3."""

from __future__ import annotations

import contextlib
import email.utils
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import attrs

from curator_exec.toolkit import masked
from curator_exec_stages._base.retry_after import retry_after_s
from curator_exec_stages._download.request import DownloadError
from curator_exec_stages._extras import require

if TYPE_CHECKING:
    import requests

_CHUNK = 1 << 20
_S3_CHUNK = 16 << 20  # Each is a request of its own.
_PUBLIC_HEADERS = frozenset({"user-agent", "from", "accept", "accept-language", "accept-encoding"})
_TRANSIENT_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504})


class TransientError(DownloadError):
    """A fault that another attempt may not meet. `wait_s` is how long the server asked us to stay away."""

    wait_s = 0.0


class CannotResume(Exception):
    """The server's answer does not continue the bytes that we have."""


@attrs.frozen
class Body:
    """A file's bytes from `offset` on. `version` changes when the file does, if the server tells.

    Attributes:
        framed: Whether an early end shows as an error. Without a length or chunks, it looks like the real end.
        weak_version: A weak ETag, which tells whether the file has changed, but does not allow joining its parts.
        modified: When the file last changed, in seconds since the epoch.
        url: Where redirects have led.
    """

    offset: int
    total: int | None
    version: str | None
    chunks: Iterator[bytes]
    framed: bool = True
    weak_version: str | None = None
    modified: float | None = None
    url: str = ""

    @property
    def any_version(self) -> str | None:
        """The best sign of a change that the server gives."""
        return self.weak_version or self.version


class Transport:
    """Keeps connections open between the files of one worker."""

    def __init__(self, headers: Mapping[str, str], stall_s: float, s3_options: Mapping[str, Any]) -> None:
        self._headers = headers
        self._stall_s = stall_s
        self._s3_options = s3_options

    def open(self, url: str, offset: int, version: str | None) -> contextlib.AbstractContextManager[Body]:
        """The file from `offset` on if it still has `version`, and otherwise from its start."""
        return (self._open_s3 if url.lower().startswith("s3:") else self._open_http)(url, offset, version)

    def peek(self, url: str) -> Body:
        """What the server says about the file. Its bytes are not read."""
        if not url.lower().startswith("s3:"):
            # Some servers refuse HEAD, and a signed URL is valid for GET alone.
            with contextlib.suppress(DownloadError), self._open_http(url, 0, None, "HEAD") as body:
                return body
        with self.open(url, 0, None) as body:
            return body

    def close(self) -> None:
        if "_session" in vars(self):
            self._session.close()

    @cached_property
    def _session(self) -> requests.Session:
        from importlib.metadata import version

        import requests

        private = [name for name in self._headers if name.lower() not in _PUBLIC_HEADERS]

        class Session(requests.Session):
            def rebuild_auth(self, redirected: Any, response: Any) -> None:
                """requests withholds only Authorization from another origin, but any header may hold a key."""
                if self.should_strip_auth(response.request.url, redirected.url):  # type: ignore[no-untyped-call]
                    for name in private:
                        redirected.headers.pop(name, None)
                super().rebuild_auth(redirected, response)  # type: ignore[no-untyped-call]

        session = Session()
        agent = f"curator-exec/{version('curator-exec')} {requests.utils.default_user_agent()}"
        # Lengths, ranges and checksums all refer to the bytes as stored, so nothing may be recoded.
        session.headers.update({"User-Agent": agent, "Accept-Encoding": "identity", **self._headers})
        return session

    @contextlib.contextmanager
    def _open_http(self, url: str, offset: int, version: str | None, method: str = "GET") -> Iterator[Body]:
        import ssl

        import requests
        import urllib3

        headers = {"Range": f"bytes={offset}-"} if offset else {}
        if offset and version:
            headers["If-Range"] = version
        try:
            with self._session.request(
                method, url, headers=headers, stream=True, timeout=self._stall_s
            ) as response:
                yield _http_body(response, offset, version)
        except (requests.Timeout, urllib3.exceptions.TimeoutError) as error:
            raise TransientError(f"the server sent nothing for {self._stall_s:g} s") from error
        except (requests.ConnectionError, urllib3.exceptions.HTTPError) as error:
            cause = _root_cause(error)
            kind = DownloadError if isinstance(cause, ssl.SSLCertVerificationError) else TransientError
            missing = getattr(cause, "expected", None)
            how = f"it ended {missing:,} bytes short" if missing else str(cause) or type(cause).__name__
            raise kind(f"the connection failed: {how}") from None
        except requests.RequestException as error:
            raise DownloadError(masked(error)) from None

    @contextlib.contextmanager
    def _open_s3(self, url: str, offset: int, version: str | None) -> Iterator[Body]:
        require("a download from s3://", "s3", "s3fs")
        import s3fs

        timeouts = {"connect_timeout": self._stall_s, "read_timeout": self._stall_s}
        options = {"config_kwargs": timeouts, "use_listings_cache": False, **self._s3_options}
        with _s3_errors():
            file = s3fs.S3FileSystem(**options).open(url, "rb", cache_type="none")

        def read() -> bytes:
            with _s3_errors():
                return bytes(file.read(_S3_CHUNK))

        with file:
            current = file.details.get("ETag") or None
            file.seek(offset if version == current and offset <= file.size else 0)
            modified = (time := file.details.get("LastModified")) and time.timestamp()
            yield Body(file.tell(), file.size, current, iter(read, b""), modified=modified, url=url)


@contextlib.contextmanager
def _s3_errors() -> Iterator[None]:
    from botocore.exceptions import NoCredentialsError

    try:
        yield
    except FileNotFoundError as error:
        raise DownloadError("there is no such object", 404) from error
    except (PermissionError, NoCredentialsError, TypeError, ValueError) as error:
        raise DownloadError(f"{error}; check the AWS credentials and storage_options") from error
    except Exception as error:  # s3fs, botocore and aiohttp share no base class.
        raise TransientError(f"{type(error).__name__}: {error}") from error


def _http_body(response: requests.Response, offset: int, version: str | None) -> Body:
    status, headers = response.status_code, response.headers
    etag = headers.get("ETag", "")
    current = etag if etag and not etag.startswith("W/") else headers.get("Last-Modified")
    # read1 hands over what has arrived, so a broken connection loses none of it.
    chunks = iter(lambda: response.raw.read1(_CHUNK, decode_content=False), b"")
    if status == 200:
        length = response.raw.length_remaining
        if response.request.method == "HEAD":
            length = (
                int(told) if (told := headers.get("Content-Length", "")).isdecimal() and int(told) else None
            )
        modified = email.utils.parsedate_tz(headers.get("Last-Modified", ""))
        return Body(
            0,
            length,
            current,
            chunks,
            framed=length is not None or response.raw.chunked,
            weak_version=etag if etag.startswith("W/") else None,
            modified=modified and email.utils.mktime_tz(modified),
            url=response.url,
        )
    if offset and status in (206, 416):
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers.get("Content-Range", ""))
        if status == 416 or not span or int(span[1]) != offset or (current or version) != version:
            raise CannotResume
        return Body(offset, int(span[2]), version, chunks, url=response.url)
    answer = f"HTTP {status} {response.reason}".strip()
    if status not in _TRANSIENT_STATUSES:
        raise DownloadError(answer, status)
    fault = TransientError(answer, status)
    fault.wait_s = retry_after_s(headers) or 0
    raise fault


def _root_cause(error: BaseException) -> BaseException:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return error
