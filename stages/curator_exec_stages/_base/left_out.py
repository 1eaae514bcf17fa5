"""Refuses a folder whose rows would be read twice, or only in part."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Sequence

from curator_exec import SpecError
from curator_exec.storage import Entry, Location, shown
from curator_exec_stages._base.compression import SUFFIXES
from curator_exec_stages._base.input_file import InputFile
from curator_exec_stages._base.messages import some

_COMPRESSED = "|".join(map(re.escape, SUFFIXES))
_PACKING = re.compile(rf"(?:{_COMPRESSED})\Z", re.IGNORECASE)
_ARCHIVE = re.compile(r"(?:\.warc)?\.(?:warc|wet)\Z", re.IGNORECASE)
# Packed in a way that is not read, cut into numbered parts, or still being downloaded.
_UNREADABLE = r"\.(?:zip|7z|rar|tar|tgz|lz4|lzma|lzo|br|snappy|deflate|z|\d+|part|partial|crdownload)"
# Hidden folders, and those in which Spark, Hive, Delta, macOS and Python keep unfinished work or their own records.
_NOT_DATA = re.compile(
    r"/(?:\.|_+(?:temporary|te?mp|staging|magic|logs|delta_log|change_data|MACOSX|pycache)[^/]*/)"
)
ROW_FORMATS = (
    *(".jsonl", ".ndjson", ".parquet", ".csv", ".tsv", ".warc", ".wet"),
    *(".json.gz", ".json.zst", ".json.zip", ".arrow", ".avro", ".feather", ".orc", ".ods", ".xls", ".xlsx"),
)


def refuse_twins(paths: Iterable[str]) -> None:
    """Raise if a file is there both plain and compressed, or a crawl both as WARC and as WET."""
    seen: dict[str, str] = {}
    crawls: dict[str, str] = {}
    for path in paths:
        plain = _PACKING.sub("", path)
        other = seen.setdefault(plain, path)
        if other == path and (archive := _ARCHIVE.search(plain)):
            # Common Crawl keeps the two kinds in folders named warc and wet.
            other = crawls.setdefault(re.sub(r"/(?:warc|wet)/", "/", plain[: archive.start()]), path)
        if other != path:
            raise SpecError(
                f"{shown(other)} and {shown(path)} look like two forms of the same data. Choose one with a "
                f"glob such as **/*{_ending(other)}, or give a list of two globs to read both"
            )


def refuse_aliases(place: Location, files: Sequence[Entry]) -> None:
    """Raise if a file is a symbolic link to another of `files`. Other links to equal data count as copies do."""
    names = collections.defaultdict(list)
    for file in files:
        if file.inode and file.size:
            names[file.inode].append(place.at(file.path))
    for linked in (found for found in names.values() if len(found) > 1):
        own = {f"{file.parent.resolved()}/{file.name}": file for file in linked}
        for path, link in own.items():
            if (target := link.resolved()) != path and target in own:
                raise SpecError(
                    f"{link} is a link to {own[target]}, so their rows would be read twice. Leave one out with a "
                    "glob, or give a list of paths to read both"
                )


def refuse_hidden_data(base: str, paths: Iterable[str]) -> None:
    """Raise if some of these files, which a reader passes over, are in a folder such as `_unsorted`."""
    if unread := [shown(path) for path in paths if not _NOT_DATA.search(path, len(base))]:
        raise SpecError(
            f"some files seem to be data, but are in a folder whose name starts with _: {some(unread)}. To leave "
            "them out, end the path with /**. To read them, do that, and add their folder as a second path"
        )


def refuse_left_out(
    read: Sequence[InputFile],
    others: Sequence[InputFile],
    endings: Iterable[str],
    holds_data: Callable[[InputFile], bool] = lambda file: False,
) -> None:
    """Raise if some of `others` are data. One that has the name of a file in `read` is that file in another form.

    Args:
        endings: Those of the files that are data, whether or not the reader can read them.
        holds_data: Judges a file that has none of these.
    """
    listed = "|".join(map(re.escape, endings))
    data = re.compile(rf"(?:{listed})(?:{_COMPRESSED}|{_UNREADABLE})*\Z", re.IGNORECASE)
    stems = {data.sub("", file.path) for file in read} if others else set()

    def is_data(file: InputFile) -> bool:
        if (ending := data.search(file.path)) is None:
            return holds_data(file)
        is_numbered = re.search(r"\.\d+(\.|\Z)", ending[0])  # As a rotated log's older parts are.
        return bool(is_numbered) or file.path[: ending.start()] not in stems

    if read and (unread := [file.shown for file in others if file.size and is_data(file)]):
        raise SpecError(
            f"some files seem to be data, but would not be read: {some(unread)}. To leave them out, end the path "
            f"with a glob such as **/*{_ending(read[0].path)}. To read them, add them to the reader's paths, or "
            "convert them if their format is another"
        )


def _ending(path: str) -> str:
    """The file's extension, with that of its compression."""
    plain = _PACKING.sub("", path)
    return path[plain.rfind(".") :] if "." in plain.rpartition("/")[2] else ""
