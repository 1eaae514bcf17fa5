"""Downloading files, and ready sources of documents from the web."""

from curator_exec_stages._download.arxiv import ArxivSource
from curator_exec_stages._download.common_crawl import CommonCrawlSource
from curator_exec_stages._download.listed import UrlListSource
from curator_exec_stages._download.request import DownloadedFile, DownloadRequest
from curator_exec_stages._download.source import DownloadSource
from curator_exec_stages._download.stage import DownloadStage
from curator_exec_stages._download.url_list import UrlListReader
from curator_exec_stages._download.wikipedia import WikipediaSource

__all__ = [
    "ArxivSource",
    "CommonCrawlSource",
    "DownloadRequest",
    "DownloadSource",
    "DownloadStage",
    "DownloadedFile",
    "UrlListReader",
    "UrlListSource",
    "WikipediaSource",
]
