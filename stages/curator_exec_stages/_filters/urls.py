"""Filtering by the host of a URL."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import io
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from curator_exec import PathUse, SpecError, WorkerInfo, count, storage
from curator_exec.toolkit import checks
from curator_exec_stages._base.compression import decompressed
from curator_exec_stages._base.encodings import MARK_BYTES, encoding_of
from curator_exec_stages._base.fields import FIELD
from curator_exec_stages._base.filtering import DocumentFilter, Verdict
from curator_exec_stages._base.storage import Options

_HOST = re.compile(r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*|[0-9a-f:.]*:[0-9a-f:.]*:[0-9a-f:.]*")
_SCHEME = re.compile(r"(?:https?|ftp):/*|(?:[a-z][a-z0-9+.-]*:)?//", re.IGNORECASE)
# A line of a list: an address as in a hosts file, the domain, and a comment.
_ENTRY = re.compile(
    r"\s*(?:(?:0\.0\.0\.0|127\.0\.0\.1|::1?)\s+(?=[^\s#]))?\*?\.?([^\s#]*)\s*(?:#.*)?", re.DOTALL
)
_BUCKETS = 1 << 16


@dataclasses.dataclass(eq=False)
class UrlFilter(DocumentFilter):
    """Drops the rows whose URL's host is a listed domain, or is under one, with the reason `listed_domain`.

    So "example.com" drops `https://www.example.com/a`, but not `https://notexample.com`. Letter case, ports and a final
    dot do not matter, an international name equals its punycode, and a URL may lack its scheme. A row whose URL has no
    host is kept, and counted as `no_host`. Each worker holds the list, in about 40 MB for each million domains.

    Attributes:
        domains: A list of domains, or the path or URL of a file, plain or compressed, with one on each line. Every
            node must be able to read that file. Empty lines, `#` comments, a leading `*.` and the `0.0.0.0` of a hosts
            file are passed over. Any other line that is no domain, such as a page's address, is an error.
        field: The field that holds the URL, or a path to it.
        on_missing: What happens to a row whose URL is null or absent: "keep" it, "drop" it, or stop with an "error".
        storage_options: Passed to fsspec, when `domains` is a URL.
    """

    domains: Collection[str] | str | os.PathLike[str]
    field: str = "url"
    _: dataclasses.KW_ONLY
    on_missing: Literal["drop", "keep", "error"] = "keep"
    storage_options: Options = dataclasses.field(default=None, repr=False)
    text_field: str = dataclasses.field(default="url", init=False, repr=False)

    def __post_init__(self) -> None:
        self.text_field = self.field if FIELD.test(self.field) else "url"
        super().__post_init__()
        self._file = None
        if isinstance(self.domains, str | os.PathLike):
            self._file = storage.locate(self.domains, self.storage_options, owner=type(self).__name__)
            self.domains = self._file.path

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from checks.attribute_problems(self, field=FIELD)
        if checks.PATH.test(self.domains):
            return
        if not checks.TEXTS.test(self.domains):
            yield "domains: use a list of domains, or the path of a file with one on each line"
        elif bad := [entry for entry in self.domains if _domain(entry) is None]:  # type: ignore[union-attr]
            yield f"domains holds {bad[0]!r}, which is no domain: use names such as 'example.com'"

    def params(self) -> Mapping[str, Any]:
        return {k: v for k, v in super().params().items() if k not in ("text_field", "storage_options")}

    def declared_paths(self) -> Iterator[PathUse]:
        yield from super().declared_paths()
        if self._file:
            yield PathUse(self._file.path, "input", argument="domains", storage_options=self._file.options)

    def preflight(self) -> None:
        super().preflight()
        if self._file and ((entry := self._file.info()) is None or entry.is_folder):
            raise SpecError(
                f"UrlFilter: {self._file} is no file. For one domain, give a list, as in ['example.com']"
            )

    def setup(self, worker: WorkerInfo) -> None:
        _ = self._listed

    def teardown(self) -> None:
        vars(self).pop("_listed", None)

    def drop_reason(self, text: str) -> Verdict:
        if not (host := _host(text)):
            count("no_host")
        while host:
            if host in self._listed:
                return "listed_domain", host
            host = host.partition(".")[2]
        return None

    @functools.cached_property
    def _listed(self) -> _Domains:
        if self._file is None:
            return _Domains(filter(None, map(_domain, self.domains)))  # type: ignore[arg-type]
        path = str(self._file)
        with self._file.open() as file, decompressed(file, path) as stream:
            encoding = encoding_of(stream.peek(MARK_BYTES)[:MARK_BYTES], "utf-8")  # type: ignore[attr-defined]
            listed = _Domains(_domains_in(io.TextIOWrapper(stream, encoding, "replace"), path))
        if not listed:
            raise ValueError(f"{path} lists no domain")
        return listed


class _Domains:
    """A set of names. They lie end to end in buckets, in a third of the memory that a `set` would take."""

    def __init__(self, names: Iterable[str]) -> None:
        self._buckets: dict[int, bytearray] = collections.defaultdict(bytearray)
        for name in names:
            line = f" {name}\n".encode()
            self._buckets[zlib.crc32(line) % _BUCKETS] += line

    def __bool__(self) -> bool:
        return bool(self._buckets)

    def __contains__(self, name: str) -> bool:
        line = f" {name}\n".encode(errors="replace")
        return line in self._buckets.get(zlib.crc32(line) % _BUCKETS, b"")


def _domains_in(lines: Iterable[str], path: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if _HOST.fullmatch(name := line.rstrip()):
            yield name
        elif (domain := _domain(line)) is None:
            raise ValueError(
                f"{path}, line {number} is no domain: each line must be a name such as example.com"
            )
        elif domain:
            yield domain


def _domain(entry: str) -> str | None:
    """The domain in one entry of a list. It is empty for a comment, and None for anything else."""
    if not (found := _ENTRY.fullmatch(entry)):
        return None
    if not found[1]:
        return None if entry.strip(" \t\r\n").startswith(("*", ".")) else ""
    name = _plain(_SCHEME.sub("", found[1], count=1).removesuffix("/").strip("[]"))
    return name if _HOST.fullmatch(name) else None


def _host(url: str) -> str:
    """The host that a browser would ask. It takes a backslash for a slash."""
    url = url.strip().strip("<>").replace("\\", "/")  # Some web archives put brackets around a URL.
    scheme = _SCHEME.match(url)
    try:
        return _plain(unquote(urlsplit("//" + url[scheme.end() if scheme else 0 :]).hostname or ""))
    except ValueError:
        return ""


def _plain(name: str) -> str:
    """A host in lower case and in ASCII, without a final dot."""
    if not name.isascii():
        import idna

        with contextlib.suppress(idna.IDNAError):
            labels = idna.uts46_remap(name, std3_rules=False).split(".")
            name = ".".join(
                label if label.isascii() else f"xn--{label.encode('punycode').decode()}" for label in labels
            )
    return name.lower().rstrip(".")
