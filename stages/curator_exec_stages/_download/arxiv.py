"""Papers from arXiv's bulk source files."""

from __future__ import annotations

import gzip
import io
import os
import posixpath
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from curator_exec import count, count_dropped
from curator_exec.toolkit import checks, masked
from curator_exec_stages._base.tars import tar_files
from curator_exec_stages._download.request import DownloadedFile, DownloadError, DownloadRequest
from curator_exec_stages._download.source import DownloadSource, Record, base
from curator_exec_stages._extras import require

_LARGEST_PAPER = 512 << 20
_MONTHS = checks.Rule(
    lambda v: (
        isinstance(v, list | tuple) and v and all(isinstance(m, str) and re.fullmatch(r"\d{4}", m) for m in v)
    ),
    "a list of YYMM in quotes, as in ['2401']",
)
_BEGIN = re.compile(r"\\begin\s*\{document\}")
_END = re.compile(r"\\end\s*\{document\}")
_INPUT = re.compile(r"\\(?:input|include)(?:\s*\{\s*([^{}]+?)\s*\}|[ \t]+([\w./-]+))")
# The first group is what may hold a percent sign that starts no comment.
_COMMENT = re.compile(
    r"(\\begin\{(verbatim|lstlisting|minted)\}.*?(?:\\end\{\2\}|\Z)|\\(?:url|href)\{[^{}\n]*\}"
    r"|\\verb\*?([^\w\s])[^\n]*?\3|\\.)|^[ \t]*%[^\n]*\n?|%[^\n]*",
    re.DOTALL | re.MULTILINE,
)


class ArxivSource(DownloadSource):
    """arXiv's papers, as rows of `id`, `url`, `preamble` and `text`, which is the LaTeX body.

    The default bucket is requester-pays: it needs AWS credentials, and AWS bills the transfer to them.

    The text is that of a paper's longest document, with its included files filled in and its comments removed. Macros
    are not expanded. Papers that have no LaTeX, are damaged or unpack to over 512 MiB are dropped and counted. The
    other arguments are those of `DownloadSource`, and `base_url` names a mirror.

    Args:
        months: The months to take, as in ["2401", "2402"]. By default all.
    """

    downloads_per_node = 4

    def __init__(
        self,
        download_dir: str | os.PathLike[str],
        *,
        months: Sequence[str] | None = None,
        base_url: str = "s3://arxiv",
        **options: Any,
    ) -> None:
        given = options.get("storage_options") or {}
        if isinstance(given, Mapping):  # DownloadStage refuses anything else.
            options["storage_options"] = {"requester_pays": True, **given}
        super().__init__(download_dir, **options)
        self._check_options({"months": months}, months=checks.optional(_MONTHS))
        self.months = None if months is None else sorted(months)
        self.base_url = base(base_url)

    def preflight(self) -> None:
        if self.base_url.startswith("s3:"):
            require(self.base_url, "s3", "s3fs")

    def list_urls(self) -> list[DownloadRequest]:
        from xml.etree.ElementTree import ParseError, fromstring

        manifest = f"{self.base_url}/src/arXiv_src_manifest.xml"
        try:
            files = [
                {field.tag: field.text or "" for field in f}
                for f in fromstring(self.fetch(manifest)).iter("file")
            ]
            requests = [
                DownloadRequest(f"{self.base_url}/{f['filename']}", checksum=f["md5sum"], size=int(f["size"]))
                for f in files
                if self.months is None or f["yymm"] in self.months
            ]
        except (ParseError, KeyError, ValueError) as error:
            raise DownloadError(f"{masked(manifest)} is not a manifest of arXiv: {error!r}") from error
        absent = sorted(set(self.months or ()) - {f.get("yymm") for f in files})
        if absent or not requests:
            raise DownloadError(f"{masked(manifest)} lists no file for {', '.join(absent) or 'any month'}")
        return requests

    def read_records(self, file: DownloadedFile) -> Iterator[Record]:
        with open(file, "rb") as tar:
            for name, content in tar_files(tar, "the tar", _is_source):
                paper = _paper_named(name)
                try:
                    preamble, text = _paper(content)
                except _Unusable as reason:
                    count_dropped(str(reason), [paper], source=f"{file}, {name}")
                    continue
                yield {**paper, "preamble": preamble, "text": text}


class _Unusable(Exception):
    """Why a paper gives no document."""


def _paper_named(name: str) -> dict[str, str]:
    # Until 2007 an id was like hep-th/0001001, and its file like hep-th0001001.gz.
    paper = re.sub(r"^([a-zA-Z.-]+)(?=\d)", r"\1/", posixpath.splitext(posixpath.basename(name))[0])
    return {"id": paper, "url": f"https://arxiv.org/abs/{paper}"}


def _is_source(name: str) -> bool:
    if not name.endswith(".gz"):
        count_dropped("no source, only a PDF", [_paper_named(name)], source=name)
    return name.endswith(".gz")


def _paper(packed: bytes) -> tuple[str, str]:
    """The preamble and body of a gzipped LaTeX file, or of a gzipped tar of a paper's files."""
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(_LARGEST_PAPER + 1)
        if len(content) > _LARGEST_PAPER:
            raise _Unusable(f"source larger than {_LARGEST_PAPER >> 20} MB")
        files = [("main.tex", content)]
        if content[257:262] == b"ustar":
            files = list(tar_files(io.BytesIO(content), "", lambda n: n.lower().endswith((".tex", ".ltx"))))
    except (OSError, EOFError, ValueError, zlib.error):
        raise _Unusable("damaged source") from None
    sources = {posixpath.normpath(name): _without_comments(raw) for name, raw in files}
    # Figures and cover letters are documents too; the paper is the longest.
    wholes = [
        _inlined(name, dict(sources))
        for name, tex in sources.items()
        if re.search(r"\\document(class|style)", tex)
    ]
    parts = [_BEGIN.split(whole, maxsplit=1) for whole in wholes]
    papers = [(part[0].strip(), _END.split(part[1])[0].strip()) for part in parts if part[1:]]
    preamble, body = max(papers, key=lambda paper: len(paper[1]), default=("", ""))
    if not body:
        raise _Unusable("no LaTeX document")
    return preamble, body


def _without_comments(raw: bytes) -> str:
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError:  # Common in older papers, and nobody is there to save them again.
        text = raw.decode("latin-1")
        count("files_read_as_latin1")
    return _COMMENT.sub(lambda found: found[1] or "", re.sub(r"\r\n?", "\n", text))


def _inlined(name: str, unused: dict[str, str], depth: int = 0) -> str:
    """A file with the files that it inputs put in place, each once."""

    def content(found: re.Match[str]) -> str:
        path = posixpath.normpath(found[1] or found[2])
        known = next((p for p in (f"{path}.tex", path) if p in unused), None)
        return _inlined(known, unused, depth + 1) if known and depth < 15 else found[0]

    return _INPUT.sub(content, unused.pop(name))
