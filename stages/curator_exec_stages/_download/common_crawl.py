"""Web pages from Common Crawl."""

from __future__ import annotations

import gzip
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from curator_exec_stages._download.request import DownloadedFile, DownloadError, shown
from curator_exec_stages._download.source import DownloadSource, Record, base
from curator_exec_stages._formats.warc import require_warc_libraries, warc_documents

_CRAWL = re.compile(r"CC-MAIN-\d{4}-\d{2}|CC-NEWS/\d{4}/\d{2}")


class CommonCrawlSource(DownloadSource):
    """The pages of one or more crawls, as rows of `text`, `url`, `date` and `warc_id`.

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
        super().__init__(download_dir, **options)
        names = list(crawls) if isinstance(crawls, list | tuple) else [crawls]
        self._require(
            names and all(isinstance(name, str) and _CRAWL.fullmatch(name) for name in names),
            f"crawls={crawls!r}: use names such as 'CC-MAIN-2024-22' or 'CC-NEWS/2024/05'",
        )
        self._require(format in ("warc", "wet"), f"format={format!r}: use 'warc' or 'wet'")
        self._require(format == "warc" or "NEWS" not in str(names), "format='wet': CC-NEWS has only 'warc'")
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
                raise DownloadError(f"{shown(index)} is not a gzipped list of paths: {error}") from error
            if not paths:
                raise DownloadError(f"{shown(index)} lists no file")
            yield from (f"{self.base_url}/{path}" for path in paths)

    def read_records(self, file: DownloadedFile) -> Iterator[Record]:
        return warc_documents(file.path)
