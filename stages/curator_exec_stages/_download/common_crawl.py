"""Web pages from Common Crawl."""

from __future__ import annotations

import gzip
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from curator_exec.toolkit import checks, masked
from curator_exec_stages._download.request import DownloadedFile, DownloadError
from curator_exec_stages._download.source import DownloadSource, Record, base
from curator_exec_stages._formats.warc import require_warc_libraries, warc_documents

_CRAWL = re.compile(r"CC-MAIN-\d{4}-\d{2}|CC-NEWS/\d{4}/\d{2}")
# status.commoncrawl.org advises 1,000 attempts at a 503, no more often than once a second.
_BUSY_ATTEMPTS = 1000


class CommonCrawlSource(DownloadSource):
    """The pages of one or more crawls, as rows of `text`, `url`, `date` and `warc_id`.

    The host answers 503 to everyone when it is overloaded, so a busy answer is tried again up to 1,000 times. CC-NEWS
    has no WET files. The other arguments are those of `DownloadSource`, and `base_url` names a mirror.

    Args:
        crawls: A crawl such as "CC-MAIN-2024-22", a month of news such as "CC-NEWS/2024/05", or a list.
        format: "warc" extracts each page's main text from its HTML. "wet" takes Common Crawl's own text,
            which is a smaller download, but includes menus and footers.
    """

    downloads_per_node = 2  # The host answers 503 to clients that ask for much at once.

    def __init__(
        self,
        download_dir: str | os.PathLike[str],
        *,
        crawls: str | Sequence[str],
        format: Literal["warc", "wet"] = "warc",
        base_url: str = "https://data.commoncrawl.org",
        **options: Any,
    ) -> None:
        if "max_attempts" not in options:
            options.setdefault("max_busy_attempts", _BUSY_ATTEMPTS)
        super().__init__(
            download_dir, **{"backoff_s": 1, "revalidate": False, **options}
        )  # A crawl never changes.
        names = list(crawls) if isinstance(crawls, list | tuple) else [crawls]
        has_news = any(str(name).startswith("CC-NEWS") for name in names)
        self._check_options(
            {"crawls": crawls, "format": format},
            crawls=checks.Rule(
                lambda _: names and all(isinstance(name, str) and _CRAWL.fullmatch(name) for name in names),
                "names such as 'CC-MAIN-2024-22' or 'CC-NEWS/2024/05'",
            ),
            format=checks.Rule(lambda v: v == "warc", '"warc": CC-NEWS has only that')
            if has_news
            else checks.one_of("warc", "wet"),
        )
        self.crawls = names
        self.format = format
        self.base_url = base(base_url)

    def preflight(self) -> None:
        require_warc_libraries()

    def list_urls(self) -> Iterator[str]:
        for crawl in self.crawls:
            index = f"{self.base_url}/crawl-data/{crawl}/{self.format}.paths.gz"
            try:
                paths = gzip.decompress(self.fetch(index)).decode().split()
            except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeDecodeError) as error:
                raise DownloadError(f"{masked(index)} is not a gzipped list of paths: {error}") from error
            if not paths:
                raise DownloadError(f"{masked(index)} lists no file")
            yield from (f"{self.base_url}/{path}" for path in paths)

    def read_records(self, file: DownloadedFile) -> Iterator[Record]:
        return warc_documents(file.path)
