"""The stages that turn images into what they are compared by."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from curator_exec import ProcessingStage, count
from curator_exec_stages._base.text_stage import checked_batch
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._extras import require
from curator_exec_stages._images.decoding import ImageError, decoding
from curator_exec_stages._images.hashing import colour_grid, perceptual_hash, thumbnail
from curator_exec_stages._images.samples import ImageBatch, ImageSample


class Fingerprint(NamedTuple):
    """One image. Without a `perceptual` hash, it matches only images with its `digest`."""

    id: str
    pixels: int
    size: int
    digest: bytes
    perceptual: bytes | None
    colours: bytes = b""
    batch: str = ""

    @property
    def look(self) -> bytes:
        """What is equal for images that cannot be told apart."""
        return self.perceptual + self.colours if self.perceptual else self.digest

    @property
    def rank(self) -> tuple[int, int, str]:
        """Of two copies, the one with the lower rank is kept."""
        return -self.pixels, -self.size, self.id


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
class HashImages(ProcessingStage[DocumentBatch, Hashes | Unreadable]):
    """Decodes and hashes each image."""

    image_field: str | None

    name = "hash_images"
    _results_version = 2

    def preflight(self) -> None:
        require("ImageDuplicatesFinder", "images", "PIL")

    def process(self, task: DocumentBatch) -> Iterator[Hashes | Unreadable]:
        images = []
        for sample in ImageBatch(checked_batch(task)):
            try:
                images.append(self._fingerprint(sample, task.name or "a batch"))
            except ImageError as error:
                yield Unreadable(str(error))
        yield Hashes(task.name, tuple(images))

    def _fingerprint(self, sample: ImageSample, batch: str) -> Fingerprint:
        content = sample.image_bytes(self.image_field)
        with decoding(content, sample.origin or sample.id) as image:
            pixels = image.width * image.height
            # The hash sees one frame, and animations that start alike may go on differently.
            animated = getattr(image, "is_animated", False) and image.format != "MPO"
            small = thumbnail(image)
        perceptual = None if animated else perceptual_hash(small)
        if perceptual is None:
            count("compared_by_bytes_only")
        digest = hashlib.sha256(content).digest()[:16]
        return Fingerprint(sample.id, pixels, len(content), digest, perceptual, colour_grid(small), batch)


class CheckImages(ProcessingStage[Hashes | Unreadable, Hashes]):
    """Fails for each unreadable image, so that its `on_error` decides what such an image costs."""

    name = "check_images"
    on_error = "skip"

    def process(self, task: Hashes | Unreadable) -> Hashes:
        if isinstance(task, Unreadable):
            raise ImageError(task.problem)
        return task
