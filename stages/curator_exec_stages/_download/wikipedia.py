"""Articles from Wikimedia's XML dumps."""

from __future__ import annotations

import bz2
import json
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from curator_exec import count_dropped
from curator_exec_stages._download.request import DownloadedFile, DownloadError, DownloadRequest, shown
from curator_exec_stages._download.source import DownloadSource, Record, base
from curator_exec_stages._extras import require

_FILE_AND_CATEGORY = ("6", "14")  # Namespace numbers, the same in every language.
_MEDIA = re.compile(r":.*\.(jpe?g|png|gif|svg|tiff?|webp|og[gav]|webm|pdf)$")
_HIDDEN_TAGS = {"ref", "references", "table", "gallery", "imagemap", "timeline", "score", "graph", "mapframe"}


class WikipediaSource(DownloadSource):
    """The articles of one Wikipedia, as rows of `id`, `title`, `url`, `language` and plain `text`.

    Args:
        language: The first part of the wiki's host name: "en", "simple", "zh-yue".
        date: The dump, as in "20260101". By default the newest that is finished.
    """

    downloads_per_node = 1  # Wikimedia allows an address only a few connections.

    def __init__(
        self,
        download_dir: str | os.PathLike[str],
        *,
        language: str = "en",
        date: str | int | None = None,
        base_url: str = "https://dumps.wikimedia.org",
        **options: Any,
    ) -> None:
        super().__init__(download_dir, **options)
        is_code = isinstance(language, str) and re.fullmatch(r"[a-z][a-z_-]+", language)
        self._require(is_code, f"language={language!r}: use a code such as 'en', in quotes")
        self._require(date is None or re.fullmatch(r"\d{8}", str(date)), f"date={date!r}: use 'YYYYMMDD'")
        self.language = language
        self.date = None if date is None else str(date)
        self.base_url = base(base_url)

    def preflight(self) -> None:
        require(self, "text", "mwparserfromhell")

    def list_urls(self) -> list[DownloadRequest]:
        wiki = f"{self.base_url}/{self.language.replace('-', '_')}wiki/"
        dates = [self.date] if self.date else re.findall(r'href="(\d{8})/?"', self.fetch(wiki).decode())
        for date in sorted(dates, reverse=True):
            if files := self._finished_files(f"{wiki}{date}/"):
                return files
        looked_at = ", ".join(dates) or "none are listed"
        raise DownloadError(f"{shown(wiki)} has no finished dump of articles (dates: {looked_at})")

    def _finished_files(self, folder: str) -> list[DownloadRequest]:
        status = f"{folder}dumpstatus.json"
        try:
            job = json.loads(self.fetch(status))["jobs"].get("articlesmultistreamdump", {})
        except DownloadError as error:
            if error.status == 404:
                return []
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise DownloadError(f"{shown(status)} is not the status of a dump: {error!r}") from error
        if job.get("status") != "done":
            return []
        names = [name for name in job["files"] if re.search(r"multistream\d*\.xml", name)]
        # A large wiki comes in parts, which hold the same pages as the file that joins them.
        names = [name for name in names if "multistream.xml" not in name] or names
        names.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
        return [
            DownloadRequest(folder + quote(name), checksum=facts.get("sha1"), size=facts.get("size"))
            for name in names
            for facts in [job["files"][name]]
        ]

    def read_records(self, file: DownloadedFile) -> Iterator[Record]:
        from xml.etree.ElementTree import iterparse

        site, hidden = f"https://{self.language.replace('_', '-')}.wikipedia.org/wiki/", "file|image|category"
        with bz2.open(file) as xml:
            events = iterparse(xml, ("start", "end"))
            _, root = next(events)
            if not root.tag.endswith("mediawiki"):
                raise ValueError(f"it is not a MediaWiki export: it starts with <{root.tag}>")
            for event, element in events:
                tag = element.tag.rpartition("}")[2] if event == "end" else None
                if tag == "namespace" and element.get("key") in _FILE_AND_CATEGORY:
                    hidden += f"|{element.text}".lower()
                elif tag == "page":
                    if element.findtext("{*}ns") != "0":
                        count_dropped("not an article")
                    elif element.find("{*}redirect") is not None:
                        count_dropped("redirect")
                    else:
                        title = element.findtext("{*}title", "")
                        yield {
                            "id": element.findtext("{*}id"),
                            "title": title,
                            "url": site + quote(title.replace(" ", "_"), safe="/:(),"),
                            "language": self.language,
                            "text": element.findtext("{*}revision/{*}text", ""),
                            "hidden_namespaces": hidden,
                        }
                    root.clear()

    def extract(self, record: Record) -> Record | None:
        import mwparserfromhell

        hidden = set(record.pop("hidden_namespaces").split("|"))
        # Bold and italics are often unbalanced, which would make the parser give up on what encloses them.
        markup = mwparserfromhell.parse(record["text"], skip_style_tags=True)
        text = re.sub(r"__[A-Z]+__", "", "".join(_prose(markup, hidden)))
        lines = (re.sub(r" +", " ", line).strip() for line in text.split("\n"))
        text = re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()
        return {**record, "text": text} if text else None


def _prose(markup: Any, hidden: set[str]) -> Iterator[str]:
    """What a reader sees of parsed wikitext, less templates, tables, footnotes, pictures and categories."""
    for node in markup.nodes if markup is not None else ():
        match type(node).__name__:
            case "Text":
                yield re.sub(r"'''''|'''|''", "", node.value)
            case "HTMLEntity":
                character = node.normalize()
                yield str(node) if "\ud800" <= character <= "\udfff" else character
            case "Heading":
                yield from _prose(node.title, hidden)
            case "ExternalLink":
                yield from _prose(node.title if node.brackets else node.url, hidden)
            case "Wikilink":
                target = str(node.title).strip().lower()
                namespace, colon, _ = target.partition(":")
                if not (colon and namespace.strip() in hidden) and not _MEDIA.search(target):
                    yield "".join(_prose(node.text or node.title, hidden)).removeprefix(":")
            case "Tag":
                tag = str(node.tag).strip().lower()
                if tag == "br":
                    yield "\n"
                elif tag in ("math", "nowiki", "pre", "syntaxhighlight"):
                    yield str(node.contents)
                elif tag not in _HIDDEN_TAGS:
                    yield from _prose(node.contents, hidden)
