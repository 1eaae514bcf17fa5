"""Rows that hold images, seen as samples."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from curator_exec_stages._base.fields import field_names, missing_field
from curator_exec_stages._documents.batch import (
    DocumentBatch,
    from_store,
    join,
    renamed,
    rows_by_origin,
    source_of,
)
from curator_exec_stages._documents.origin import InMemory, Origin
from curator_exec_stages._formats.sample_files import (
    KEY,
    Sample,
    SampleFile,
    as_key,
    files_of,
    sample_of,
    sample_store,
    samples_in,
)
from curator_exec_stages._images.decoding import ImageError, is_image, open_image

if TYPE_CHECKING:
    from PIL.Image import Image

ID = "__id__"
_ID_FIELDS = (ID, KEY, "id", "path")
_IN_TAR = ", sample "  # In a sample's origin, what stands between a tar and a key.
_IN_FILE = re.compile(r"(.+?), (sample|row|line|item|record) .+", re.DOTALL)


@attrs.frozen
class ImageSample:
    """An image and its companions, still encoded.

    Attributes:
        id: What lists of duplicates call it.
        files: The bytes of each file by extension, as in `{"jpg": ..., "txt": ...}`.
        key: Its name in a WebDataset tar, before the extension. By default the id, with dots escaped.
        origin: Where it was read, for messages.
    """

    id: str
    files: Mapping[str, bytes] = attrs.field(repr=lambda files: repr(list(files)), hash=False)
    key: str = attrs.field(kw_only=True)
    origin: str = attrs.field(default="", kw_only=True, eq=False)

    @key.default
    def _key_from_id(self) -> str:
        return as_key(self.id)

    def image_bytes(self, field: str | None = None) -> bytes:
        """The file `field`, or else the sample's one image. A plain `jpg` wins over a `mask.png`."""
        return self.files[image_field_of(self.files, field, self.origin or self.id)]

    def open(self, field: str | None = None) -> Image:
        """The image, opened by Pillow, which decodes it on first use."""
        return open_image(self.image_bytes(field), self.origin or self.id)


class ImageBatch(DocumentBatch):
    """A `DocumentBatch` that gives an `ImageSample` for each row when it is iterated. `ImageReader` makes these.

    Its rows have the fields `__key__` and `__id__`, and one for each file, as those of `WebDatasetReader` do. So every
    stage for rows takes it. `filter` and `take` give an `ImageBatch` again, and the other methods plain rows.

    Args:
        samples: `ImageSample` objects, or any `DocumentBatch`, to see its rows as samples.
        name: Writers name their file after it, so it must be unique in a run. By default that of the rows.
    """

    __slots__ = ()

    def __init__(self, samples: Iterable[ImageSample] | DocumentBatch, *, name: str | None = None) -> None:
        rows = samples if isinstance(samples, DocumentBatch) else _rows_of(samples)
        self.__attrs_init__(name or rows.name, rows._store, rows._origins, rows._places)

    @property
    def samples(self) -> tuple[ImageSample, ...]:
        """All the samples."""
        return tuple(self)

    def __iter__(self) -> Iterator[ImageSample]:  # type: ignore[override]
        in_memory = {
            row for origin, rows in rows_by_origin(self) if isinstance(origin, InMemory) for row in rows
        }
        for row, (sample, name) in enumerate(zip(samples_in(self), ids_of(self), strict=True)):
            files = {file.field: file.content for file in files_of(sample)}
            key = sample.row.get(KEY)
            key = as_key(name) if key is None else key
            yield ImageSample(
                name, files, key=key, origin="" if row in in_memory else place_of(self, row, key)
            )

    def _picked(self, chosen: list[int]) -> ImageBatch:
        return ImageBatch(super()._picked(chosen))

    def __repr__(self) -> str:
        return f"ImageBatch({len(self)} samples, name={self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageBatch, (renamed(self, self.name),)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """Releases up to 0.2.0 stored the samples and the name."""
        ImageBatch.__init__(self, state["samples"], name=state["name"])


def image_row(name: str, key: str, files: Iterable[SampleFile]) -> Sample:
    """A row of an `ImageBatch`. The id `name` is escaped if it is not UTF-8, so that Parquet can hold it."""
    name = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return sample_of({KEY: key, ID: name}, files, is_strict=False)


def ids_of(batch: DocumentBatch) -> list[str]:
    """What lists of duplicates call each row: the first of its fields `__id__`, `__key__`, `id` and `path`."""
    ids: list[Any] = [None] * len(batch)
    for field in _ID_FIELDS:
        if None in ids:
            ids = [new if old is None else old for old, new in zip(ids, batch.column(field), strict=True)]
    if None in ids:
        row = ids.index(None)
        raise missing_field(KEY, field_names(batch.take([row])), where=batch.locate(row))
    return list(map(str, ids))


def place_of(batch: DocumentBatch, row: int, key: object) -> str:
    """Words for a row, which name a sample of a tar by its key and a loose file by its path."""
    place, source = batch.locate(row), source_of(batch, row)
    if key is not None and place.startswith(source + _IN_TAR):
        return f"{source}{_IN_TAR}{key!r}"
    return source if is_image(source) else place


def image_field_of(fields: Collection[str], wanted: str | None, where: str) -> str:
    """`wanted`, or else the one of a sample's `fields` that is an image. A plain `jpg` wins over a `mask.png`."""
    images = [name for name in fields if is_image(name)] or ["bytes"]
    found = [wanted] if wanted else [name for name in images if "." not in name] or images
    if len(found) == 1 and found[0] in fields:
        return found[0]
    fault = "has several images; choose one with image_field" if found[1:] else f"has no {wanted or 'image'}"
    raise ImageError(f"{where} {fault} (its files: {', '.join(fields)})")


def _rows_of(samples: Iterable[ImageSample]) -> DocumentBatch:
    batches = []
    for origin, own in itertools.groupby(enumerate(samples, 1), lambda item: _origin(item[1])):
        rows = {
            number: image_row(sample.id, sample.key, map(_file, sample.files.items()))
            for number, sample in own
        }
        batches.append(from_store(sample_store(list(rows.values())), origin, rows))
    return join(batches) if batches else DocumentBatch([])


def _file(item: tuple[str, bytes]) -> SampleFile:
    if not isinstance(item[1], bytes | bytearray):
        raise TypeError(
            f"an ImageSample's files are bytes, but files[{item[0]!r}] is a {type(item[1]).__name__}"
        )
    return SampleFile(item[0], bytes(item[1]))


def _origin(sample: ImageSample) -> Origin:
    if found := _IN_FILE.fullmatch(sample.origin):
        return Origin(found[1], found[2])
    return Origin(sample.origin, "row") if sample.origin else InMemory("the batch", "sample")
