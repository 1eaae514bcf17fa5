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
from curator_exec.toolkit import checks, masked
from curator_exec_stages._download.request import DownloadedFile, DownloadError, DownloadRequest
from curator_exec_stages._download.source import DownloadSource, Record, base
from curator_exec_stages._download.wikitext import hidden_namespaces, plain_text
from curator_exec_stages._extras import require

_FILE_AND_CATEGORY = ("6", "14")  # Namespace numbers, the same in every language.
_EXPORTS = "other/mediawiki_content_current"
_CHECKSUM_LINE = re.compile(r"^([0-9a-fA-F]{64}) [ *]?(?:\./)?(\S+\.xml\.bz2)\s*$", re.MULTILINE)


class WikipediaSource(DownloadSource):
    """The articles of one Wikipedia, as rows of `id`, `title`, `url`, `language` and plain `text`.

    It reads both of Wikimedia's layouts: the dumps in `WIKI/DATE/`, and the exports that are replacing them.

    Redirects and pages that are not articles are dropped. The text omits tables, footnotes, pictures and categories.
    Templates are removed and not expanded, so a value that one would print, such as a converted unit, is missing. The
    other arguments are those of `DownloadSource`, and `base_url` names a mirror.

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
        self._check_options(
            {"language": language, "date": date},
            language=checks.Rule(
                lambda v: isinstance(v, str) and re.fullmatch(r"[a-z][a-z_-]+", v),
                "a code such as 'en', in quotes",
            ),
            date=checks.optional(checks.Rule(lambda v: re.fullmatch(r"\d{8}", str(v)), "'YYYYMMDD'")),
        )
        self.language = language
        self.date = None if date is None else str(date)
        self.base_url = base(base_url)

    def preflight(self) -> None:
        require(self, "text", "mwparserfromhell", "mwconstants")

    def list_urls(self) -> list[DownloadRequest]:
        wiki = f"{self.language.replace('-', '_')}wiki"
        dumps, exports = f"{self.base_url}/{wiki}/", f"{self.base_url}/{_EXPORTS}/{wiki}/"
        dump_dates, export_dates = self._dates(dumps), self._dates(exports)
        dates = sorted(dump_dates | export_dates, reverse=True)
        for date in dates:
            # On one date the dump comes first: it leaves out talk and user pages, so it is smaller.
            if date in dump_dates and (files := self._dump_files(f"{dumps}{date}/")):
                return files
            folder = f"{exports}{date[:4]}-{date[4:6]}-{date[6:]}/xml/bzip2/"
            if date in export_dates and (files := self._export_files(folder)):
                return files
        raise DownloadError(
            f"{masked(dumps)} has no finished dump of articles (dates: {', '.join(dates) or 'none are listed'}), "
            f"and nor has {masked(exports)}"
        )

    def _dates(self, folder: str) -> set[str]:
        if self.date:
            return {self.date}
        links = re.findall(r'href="(\d{4}-?\d\d-?\d\d)/?"', self._text_at(folder))
        return {link.replace("-", "") for link in links}

    def _text_at(self, url: str) -> str:
        """An index, or nothing if it is not there. A mirror may have one layout only, and forbid the other."""
        try:
            return self.fetch(url).decode(errors="replace")
        except DownloadError as error:
            if error.status == 404 or (error.status == 403 and url.startswith(f"{self.base_url}/{_EXPORTS}")):
                return ""
            raise

    def _export_files(self, folder: str) -> list[DownloadRequest]:
        index = f"{folder}SHA256SUMS"  # It appears once the export is finished.
        listed = self._text_at(index)
        checksums = {name: checksum for checksum, name in _CHECKSUM_LINE.findall(listed)}
        if listed and (not checksums or len(checksums) != listed.count(".xml.bz2")):
            raise DownloadError(f"{masked(index)} is not a list of checksums and .xml.bz2 files")
        return [
            DownloadRequest(folder + quote(n), checksum=checksums[n]) for n in sorted(checksums, key=_numbers)
        ]

    def _dump_files(self, folder: str) -> list[DownloadRequest]:
        status = f"{folder}dumpstatus.json"
        if not (listed := self._text_at(status)):
            return []
        try:
            job = json.loads(listed)["jobs"].get("articlesmultistreamdump", {})
        except (ValueError, KeyError, TypeError) as error:
            raise DownloadError(f"{masked(status)} is not the status of a dump: {error!r}") from error
        if job.get("status") != "done":
            return []
        names = [name for name in job["files"] if re.search(r"multistream\d*\.xml", name)]
        # A large wiki comes in parts, which hold the same pages as the file that joins them.
        names = [name for name in names if "multistream.xml" not in name] or names
        return [
            DownloadRequest(folder + quote(name), checksum=facts.get("sha1"), size=facts.get("size"))
            for name in sorted(names, key=_numbers)
            for facts in [job["files"][name]]
        ]

    def read_records(self, file: DownloadedFile) -> Iterator[Record]:
        from xml.etree.ElementTree import iterparse

        language = self.language.replace("_", "-")
        site, hidden = (
            f"https://{language}.wikipedia.org/wiki/",
            "|".join(sorted(hidden_namespaces(language))),
        )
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
                    title = element.findtext("{*}title", "")
                    url = site + quote(title.replace(" ", "_"), safe="/:(),")
                    page = {"id": element.findtext("{*}id"), "title": title, "url": url}
                    if element.findtext("{*}ns") != "0":
                        count_dropped("not an article", [page], source=str(file))
                    elif element.find("{*}redirect") is not None:
                        count_dropped("redirect", [page], source=str(file))
                    else:
                        yield {
                            **page,
                            "language": self.language,
                            "text": element.findtext("{*}revision/{*}text", ""),
                            "hidden_namespaces": hidden,
                        }
                    root.clear()

    def extract(self, record: Record) -> Record | None:
        hidden = set(record.pop("hidden_namespaces").split("|"))
        text = plain_text(record["text"], self.language, hidden)
        return {**record, "text": text} if text else None


def _numbers(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", name)]
