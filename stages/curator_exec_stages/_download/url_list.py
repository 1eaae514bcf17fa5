"""Reading a text file of URLs."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator

import attrs

from curator_exec import PathUse, ProcessingStage, SpecError, count_dropped, storage
from curator_exec_stages._base.storage import PathLike
from curator_exec_stages._download.request import DownloadRequest, file_name


def read_url_list(path: str) -> Iterator[DownloadRequest]:
    """Each line's URL and optional checksum. Blank lines and lines that start with # are passed over."""
    request = None
    for number, line in enumerate(_text_of(storage.locate(path)).splitlines(), 1):
        words = line.split()
        if not words or words[0].startswith("#"):
            continue
        try:
            request = DownloadRequest(words[0])
            if words[1:]:
                request = attrs.evolve(request, checksum=" ".join(words[1:]))
        except SpecError as error:
            hint = " (a line is a URL, then maybe a checksum; write a space in a URL as %20)"
            raise SpecError(
                f"{storage.shown(path)}, line {number}: {error}{hint if words[1:] else ''}"
            ) from None
        yield request
    if request is None:  # Going on would replace a writer's earlier output with nothing.
        raise SpecError(f"{storage.shown(path)} lists no URL")


def _text_of(file: storage.Location) -> str:
    try:
        data = file.read()
        return data.decode(json.detect_encoding(data))  # UTF-8, or UTF-16 as PowerShell writes it.
    except (FileNotFoundError, IsADirectoryError):
        raise SpecError(f"{file} is not a file: name a text file with one URL on each line") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{file}, line {line}: this is not UTF-8 text: save the file as UTF-8") from None


def once_each(requests: Iterable[DownloadRequest]) -> Iterator[DownloadRequest]:
    """One request for each file, with all that its repeats know about it."""
    unique: dict[str, DownloadRequest] = {}
    for request in requests:
        name = file_name(request.url)
        if first := unique.get(name):
            for field in ("checksum", "size"):
                values = {getattr(first, field), getattr(request, field)} - {None}
                if len(values) > 1:
                    raise SpecError(f"one URL is listed with two {field}s: {first} and {request}")
                first = attrs.evolve(first, **{field: next(iter(values), None)})
            count_dropped("repeated URL")
        unique[name] = first or request
    return iter(unique.values())


class UrlListReader(ProcessingStage[None, DownloadRequest]):
    """Yields a `DownloadRequest` for each distinct URL in a text file: one a line, then maybe a checksum.

    Blank lines and lines that start with `#` are passed over. A bad line is refused before the run starts.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = storage.locate(path, owner=type(self).__name__).path

    def preflight(self) -> None:
        once_each(read_url_list(self.path))

    def declared_paths(self) -> Iterable[PathUse]:
        return [PathUse(self.path, "input")]

    def process(self, task: None) -> Iterator[DownloadRequest]:
        if task is not None:
            raise SpecError("UrlListReader finds its own input: put it first, and call run() without inputs")
        yield from once_each(read_url_list(self.path))
