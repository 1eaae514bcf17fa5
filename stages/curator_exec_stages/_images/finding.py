"""Finding exact and near duplicates among images."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from curator_exec import (
    Barrier,
    CompositeStage,
    PathUse,
    PreviewInfo,
    ProcessingStage,
    SpecError,
    count,
    storage,
)
from curator_exec.toolkit import checks
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.storage import Options, PathLike
from curator_exec_stages._extras import require
from curator_exec_stages._images.hashing import colour_grid, has_colours_of, perceptual_hash, thumbnail
from curator_exec_stages._images.samples import ImageBatch, ImageError, ImageSample, expect_batch
from curator_exec_stages._images.search import near_duplicates

_FILE = "duplicates.parquet"
_COLUMNS = {"id": "string", "duplicate_of": "string", "distance": "int32", "exact": "bool"}
_LARGEST_DISTANCE = 12  # Beyond this, unrelated images match and the search approaches all pairs.


class ImageDuplicatesFinder(CompositeStage):
    """Writes the ids of duplicate images to `duplicates.parquet` in a folder, and returns that file's path.

    Of each set of copies, the one with the most pixels, then the most bytes, stays off the list. An image
    that cannot be decoded is one of the run's `failures`.

    Args:
        removal_parquets_dir: The folder, or a URL, to give to `ImageDuplicatesRemovalStage` afterwards.
        max_distance: How many bits in 64 two perceptual hashes may differ in. None finds equal bytes only.
        image_field: The extension of the image to compare, where a sample has several.
        storage_options: Passed to fsspec for a URL.
    """

    def __init__(
        self,
        removal_parquets_dir: PathLike,
        *,
        max_distance: int | None = 8,
        image_field: str | None = None,
        storage_options: Options = None,
    ) -> None:
        owner = type(self).__name__
        refuse(
            type(self).__name__,
            locals(),
            max_distance=checks.optional(checks.whole(0, _LARGEST_DISTANCE)),
            image_field=checks.optional(checks.Rule(checks.TEXT.test, "an extension such as 'jpg'")),
        )
        self._folder = storage.locate(removal_parquets_dir, storage_options, owner=owner)
        self.removal_parquets_dir = self._folder.path
        self.max_distance = None if max_distance is None else int(max_distance)
        self.image_field = image_field

    def decompose(self) -> Sequence[ProcessingStage[Any, Any] | Barrier[Any, Any]]:
        match = MatchImages(self.removal_parquets_dir, self.max_distance, self._folder.options)
        return [HashImages(self.image_field), CheckImages(), match]


class Fingerprint(NamedTuple):
    id: str
    pixels: int
    size: int
    digest: bytes
    perceptual: bytes | None
    colours: bytes = b""


@attrs.frozen
class Hashes:
    """The fingerprints of one batch."""

    name: str | None
    images: tuple[Fingerprint, ...]

    @property
    def num_rows(self) -> int:
        return len(self.images)


@attrs.frozen
class Unreadable:
    """One sample that could not be hashed. As a task of its own, it fails without taking its batch along."""

    problem: str


@attrs.define(slots=False, eq=False)
class HashImages(ProcessingStage[ImageBatch, Hashes | Unreadable]):
    image_field: str | None

    name = "hash_images"
    _results_version = 2

    def preflight(self) -> None:
        require("ImageDuplicatesFinder", "images", "PIL")

    def process(self, task: ImageBatch) -> Iterator[Hashes | Unreadable]:
        expect_batch(task, "ImageDuplicatesFinder")
        images = []
        for sample in task:
            try:
                images.append(self._fingerprint(sample))
            except ImageError as error:
                yield Unreadable(str(error))
        yield Hashes(task.name, tuple(images))

    def _fingerprint(self, sample: ImageSample) -> Fingerprint:
        content = sample.image_bytes(self.image_field)
        try:
            with sample.open(self.image_field) as image:
                pixels = image.width * image.height
                # The hash sees one frame, and animations that start alike may go on differently.
                animated = getattr(image, "is_animated", False) and image.format != "MPO"
                small = thumbnail(image)
        except (ImageError, ImportError, MemoryError):
            raise
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise ImageError(f"{sample.origin or sample.id} cannot be decoded: {error}") from error
        perceptual = None if animated else perceptual_hash(small)
        if perceptual is None:
            count("compared_by_bytes_only")
        digest = hashlib.sha256(content).digest()[:16]
        return Fingerprint(sample.id, pixels, len(content), digest, perceptual, colour_grid(small))


class CheckImages(ProcessingStage[Hashes | Unreadable, Hashes]):
    name = "check_images"
    on_error = "skip"

    def process(self, task: Hashes | Unreadable) -> Hashes:
        if isinstance(task, Unreadable):
            raise ImageError(task.problem)
        return task


@attrs.define(slots=False, eq=False)
class MatchImages(Barrier[Hashes, str]):
    folder: str
    max_distance: int | None
    _options: Mapping[str, Any] = attrs.field(repr=False)

    name = "match_images"

    def preflight(self) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        file = self._file()
        file.parent.check_writable()
        if not ((entry := file.info()) and entry.size):
            return
        with contextlib.suppress(pa.ArrowException), file.open() as opened:
            if pq.read_schema(opened).names == list(_COLUMNS):
                return
        raise SpecError(
            f"ImageDuplicatesFinder would replace {file}, which is not a list of duplicates that it wrote: "
            "rename that file, or give another removal_parquets_dir"
        )

    def _file(self) -> storage.Location:
        return storage.locate(self.folder, self._options) / _FILE

    def declared_paths(self) -> list[PathUse]:
        path = self._file().path
        return [PathUse(path, "file", argument="removal_parquets_dir", storage_options=self._options)]

    def for_preview(self, preview: PreviewInfo) -> None:
        return None

    def regroup(self, tasks: list[Hashes]) -> list[str]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        _refuse_repeated_ids(tasks)
        images = sorted((i for task in tasks for i in task.images), key=lambda i: (-i.pixels, -i.size, i.id))
        rows = [
            {"id": copy.id, "duplicate_of": kept.id, "distance": apart, "exact": copy.digest == kept.digest}
            for copy, kept, apart in sorted(self._duplicates(images))
        ]
        with self._file().publish() as file:
            pq.write_table(pa.Table.from_pylist(rows, pa.schema(_COLUMNS)), file)
        return [self._file().path]

    def _duplicates(self, images: list[Fingerprint]) -> Iterator[tuple[Fingerprint, Fingerprint, int]]:
        """Each image to remove, the one kept in its place, and their distance. Earlier images are kept."""
        by_bytes: dict[bytes, Fingerprint] = {}
        hashed, hashes = [], []
        for image in images:
            if image.perceptual is not None and self.max_distance is not None:
                hashed.append(image)
                hashes.append(image.perceptual)
            elif (kept := by_bytes.setdefault(image.digest, image)) is not image:
                yield image, kept, 0

        def same_colours(copy: int, kept: int) -> bool:
            return has_colours_of(hashed[copy].colours, hashed[kept].colours)

        for position, nearest, apart in near_duplicates(hashes, self.max_distance or 0, same_colours):
            yield hashed[position], hashed[nearest], apart


def _refuse_repeated_ids(tasks: list[Hashes]) -> None:
    homes: dict[str, str | None] = {}
    for task in tasks:
        for image in task.images:
            if image.id in homes:
                raise ValueError(
                    f"the id {image.id!r} is in both {homes[image.id]!r} and {task.name!r}, so removing it "
                    "would remove both images: use ImageReader(..., prefix_ids=True), here and for removal"
                )
            homes[image.id] = task.name
