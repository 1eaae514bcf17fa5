"""The stage that turns URLs into whole files."""

from __future__ import annotations

import copy
import os
import random
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs

from curator_exec import PreviewInfo, ProcessingStage, Resources, SpecError, count, storage
from curator_exec.toolkit import checks, masked
from curator_exec_stages._download.contents import checksum_like, ends_properly, is_page_instead
from curator_exec_stages._download.request import (
    DownloadedFile,
    DownloadError,
    DownloadRequest,
    as_request,
)
from curator_exec_stages._download.store import Partial, Receipt, Slot
from curator_exec_stages._download.transport import Body, CannotResume, TransientError, Transport

T = TypeVar("T")
_BUSY_STATUSES = (429, 503)
_LONGEST_BUSY_WAIT_S = 10


@attrs.define(slots=False, eq=False)
class DownloadStage(ProcessingStage[str | DownloadRequest, DownloadedFile]):
    """Downloads each URL or `DownloadRequest` into `download_dir`, unless it is there, whole and up to date.

    A worker fetches one file at a time, and a node has two workers unless `with_` says otherwise.

    It takes http, https and s3 URLs, and gives a `DownloadedFile` for each. The bytes are stored as they were sent,
    under a name made of a digest of the URL and its last segment.

    The statuses 408, 425, 429, 500, 502, 503 and 504 are tried again, after at least `Retry-After`. A broken download
    continues from its last byte if the server can show that the file is the same, and otherwise starts again. Any other
    status, a bad certificate, or a wrong size or checksum fails at once. If nothing shows that a file is whole, it is
    counted as `files_unverified`, and is fetched again whenever its task runs.

    The other metrics are `files_downloaded`, `bytes_downloaded`, `files_already_present` and `download_retries`.
    Proxies and certificates follow the environment variables that `requests` reads.

    Attributes:
        download_dir: A local or mounted folder. On a cluster, every node must see the same one.
        revalidate: Whether to ask the server if a file that is already there has changed. A file with a
            checksum is never asked about.
        max_attempts: Attempts per URL, for faults that may pass: broken connections, 429, 503 and the like.
            An attempt that gets further than any before starts the count again, unless this is 1.
        max_busy_attempts: If set, the answers 429 and 503 count towards this instead, and the waits between
            them grow to 10 seconds only.
        backoff_s: The wait after the first failed attempt. It doubles each time.
        max_wait_s: The longest wait. A URL whose server asks for a longer one fails at once.
        stall_timeout_s: How long a server may stay silent.
        max_bytes: Larger files are refused.
        headers: Sent with every HTTP request. After a redirect to another origin, only `User-Agent`, `From` and
            the `Accept` headers are.
        storage_options: Passed to `s3fs.S3FileSystem` for s3:// URLs.
    """

    download_dir: str | os.PathLike[str]
    revalidate: bool = attrs.field(default=True, kw_only=True)
    max_attempts: int = attrs.field(default=5, kw_only=True)
    max_busy_attempts: int | None = attrs.field(default=None, kw_only=True)
    backoff_s: float = attrs.field(default=0.5, kw_only=True)
    max_wait_s: float = attrs.field(default=300, kw_only=True)
    stall_timeout_s: float = attrs.field(default=60, kw_only=True)
    max_bytes: int | None = attrs.field(default=None, kw_only=True)
    headers: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)
    storage_options: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True, repr=False)
    _transport: Transport | None = attrs.field(default=None, init=False, repr=False)
    _earlier_dir: str | None = attrs.field(default=None, init=False, repr=False)

    resources = Resources(cpus=0.25)  # A worker mostly waits for the network.

    def __attrs_post_init__(self) -> None:
        problems = checks.attribute_problems(
            self,
            download_dir=checks.PATH,
            revalidate=checks.FLAG,
            max_attempts=checks.whole(1),
            max_busy_attempts=checks.optional(checks.whole(1)),
            backoff_s=checks.number(0),
            max_wait_s=checks.number(0),
            stall_timeout_s=checks.POSITIVE,
            max_bytes=checks.optional(checks.whole(1)),
        )
        # These two may hold secrets, so their values are left out.
        if not (isinstance(self.headers, Mapping) and all(map(_is_header, self.headers.items()))):
            problems.append("headers: map each header's name to one line of ASCII text")
        if not isinstance(self.storage_options, Mapping):
            problems.append("storage_options: use a mapping")
        if problems:
            raise SpecError(*(f"{type(self).__name__}: {problem}" for problem in problems))
        folder = storage.locate(self.download_dir, owner=type(self).__name__)
        if not folder.local:  # A download is resumed by appending, and later stages open it as a file.
            raise SpecError(
                f"{type(self).__name__}: download_dir={str(folder)!r}: use a local or mounted folder"
            )
        self.download_dir = folder.local

    def num_workers_per_node(self) -> float | None:
        return 2

    def params(self) -> Mapping[str, Any]:
        # Patience and credentials may change between a run and its resumption.
        own = attrs.fields_dict(DownloadStage).keys() - {"download_dir"}
        return {name: value for name, value in super().params().items() if name not in own}

    def for_preview(self, preview: PreviewInfo) -> DownloadStage:
        elsewhere = copy.copy(self)
        elsewhere.download_dir, elsewhere._earlier_dir = preview.folder, os.fspath(self.download_dir)
        return elsewhere

    def preflight(self) -> None:
        folder = os.fspath(self.download_dir)
        while not os.path.lexists(folder):
            folder = os.path.dirname(folder)
        if not os.path.isdir(folder):
            raise SpecError(f"cannot download to {self.download_dir}: {folder} is not a folder")

    def process(self, task: str | DownloadRequest) -> DownloadedFile:
        if task is None:
            raise SpecError("there are no URLs: pass them to run(), or start with a UrlListReader")
        request = as_request(task)
        slot = Slot(os.fspath(self.download_dir), request)
        outdated = slot.stamp()
        if self._earlier_dir and self._is_current(earlier := Slot(self._earlier_dir, request)):
            slot, fetched = earlier, False
        elif fetched := not self._is_current(slot):
            with slot.locked() as partial:
                # Another worker may have had the same URL.
                if fetched := slot.stamp() == outdated or not slot.is_whole():
                    self._with_retries(request.url, lambda: self._attempt(slot, partial), partial.size)
        count("files_downloaded" if fetched else "files_already_present")
        return DownloadedFile(request.url, str(slot.final), slot.final.stat().st_size)

    def teardown(self) -> None:
        if self._transport is not None:
            self._transport.close()
            self._transport = None

    def _read(self, url: str) -> bytes:
        """A listing, fetched afresh and not stored."""

        def attempt() -> bytes:
            with self._connection().open(url, 0, None) as body:
                return b"".join(body.chunks)

        return self._with_retries(url, attempt)

    def _connection(self) -> Transport:
        if self._transport is None:
            self._transport = Transport(self.headers, self.stall_timeout_s, self.storage_options)
        return self._transport

    def _with_retries(self, url: str, attempt: Callable[[], T], progress: Callable[[], int] = int) -> T:
        """Repeat `attempt` until it succeeds. `progress` tells how many bytes have been kept."""
        failed = {True: 0, False: 0}  # By whether they count towards max_busy_attempts.
        backoff, furthest = self.backoff_s, progress()
        while True:
            try:
                return attempt()
            except DownloadError as fault:
                busy = self.max_busy_attempts is not None and fault.status in _BUSY_STATUSES
                if progress() > furthest and self.max_attempts > 1:
                    failed, backoff, furthest = {True: 0, False: 0}, self.backoff_s, progress()
                else:
                    failed[busy] += 1
                if not isinstance(fault, TransientError):
                    ending = ""
                elif fault.wait_s > self.max_wait_s:
                    ending = f"; the server asks for {fault.wait_s:.0f} s, and max_wait_s={self.max_wait_s:g}"
                elif failed[busy] == (self.max_busy_attempts if busy else self.max_attempts):
                    ending = f"; gave up after {failed[busy]} attempt{'s' * (failed[busy] > 1)}"
                else:
                    count("download_retries")
                    longest = min(self.max_wait_s, _LONGEST_BUSY_WAIT_S) if busy else self.max_wait_s
                    time.sleep(max(fault.wait_s, min(backoff * random.uniform(1, 1.25), longest)))
                    backoff = min(backoff * 2, longest)
                    continue
                raise DownloadError(f"{masked(url)}: {fault}{ending}", fault.status) from fault.__cause__

    def _is_current(self, slot: Slot) -> bool:
        """Whether the folder has the whole file, in the version that the server has now."""
        if not slot.is_whole():
            return False
        if slot.request.checksum or not self.revalidate:
            return True
        url = slot.request.url
        try:
            return slot.is_same_as(self._with_retries(url, lambda: self._connection().peek(url)))
        except DownloadError as fault:
            raise DownloadError(
                f"{fault}. An earlier download of it is in download_dir, but may be out of date: to use such files "
                "without asking the server, pass revalidate=False",
                fault.status,
            ) from fault.__cause__

    def _attempt(self, slot: Slot, partial: Partial) -> None:
        try:
            body, is_whole = self._transfer(slot, partial)
        except CannotResume:
            partial.empty()
            body, is_whole = self._transfer(slot, partial)
        if (
            not is_whole
        ):  # Nothing shows whether it was cut short, but two cuts would hardly fall on one byte.
            count("files_unverified")
            first_size = partial.size()
            partial.empty()
            body, is_whole = self._transfer(slot, partial)
            if not is_whole and (size := partial.size()) != first_size:
                partial.empty()
                raise TransientError(
                    f"the server gives no length, and sent {first_size:,} bytes and then {size:,}, so the file may be "
                    "cut short"
                )
        count("bytes_downloaded", partial.size())
        slot.publish(partial, body.any_version)

    def _transfer(self, slot: Slot, partial: Partial) -> tuple[Body, bool]:
        """Fill the partial file. Returns the server's answer, and whether the file is known to be whole."""
        request, known = slot.request, slot.receipt()
        # With neither a version nor a checksum, two different files could be joined unnoticed.
        offset = partial.size() if known.version or request.checksum else 0
        with self._connection().open(request.url, offset, known.version) as body:
            if body.offset and known.size not in (None, body.total):
                raise CannotResume
            if not body.offset:
                partial.empty()
                slot.record(Receipt(size=body.total, version=body.version))
            total = request.size if body.total is None else body.total
            if request.size not in (None, total):
                raise DownloadError(f"expected {request.size:,} bytes, but the server has {total:,}")
            self._check_limit(total or 0, partial)
            for chunk in body.chunks:
                self._check_limit(partial.size() + len(chunk), partial)
                partial.append(chunk)
                if total is not None and partial.size() > total:
                    partial.empty()
                    raise DownloadError(f"the server sent more than the expected {total:,} bytes")
        if total is not None and partial.size() < total:
            raise TransientError(f"got {partial.size():,} of {total:,} bytes")
        found = request.checksum and checksum_like(request.checksum, slot.partial)
        if found and found == request.checksum:
            return body, True
        if is_page_instead(slot.partial, request.url, body.url):
            partial.empty()
            raise DownloadError(
                "the server sent an HTML web page in place of the file. It may want you to sign in (pass a key in "
                "headers=), or the URL may be that of a page about the file. If the page is right, give its checksum"
            )
        if found:
            if body.offset:
                raise CannotResume
            partial.empty()
            # Without a length, it may only have been cut.
            kind = DownloadError if body.framed or total is not None else TransientError
            raise kind(f"expected the checksum {request.checksum}, but the file has {found}")
        if total is not None:
            return body, True
        if (proper := ends_properly(slot.partial, slot.final.name)) is False:
            raise TransientError(f"the file is cut short after {partial.size():,} bytes")
        return body, bool(proper or body.framed)

    def _check_limit(self, size: int, partial: Partial) -> None:
        if self.max_bytes is not None and size > self.max_bytes:
            partial.empty()
            raise DownloadError(f"the file is larger than max_bytes={self.max_bytes:,}")


def _is_header(pair: tuple[object, object]) -> bool:
    return all(isinstance(text, str) and text.isascii() and text.isprintable() for text in pair)
