"""Images with the files that belong to them, and batches of these."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import attrs

from curator_exec import CuratorError
from curator_exec_stages._documents.values import finished

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_EXTENSIONS = ("jpg", "jpeg", "png", "webp", "avif", "gif", "bmp", "tif", "tiff", "ppm", "pgm", "pbm")
# Only these decoders see the bytes, whatever the extension says. Pillow's others include one that
# starts Ghostscript.
_DECODERS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
IN_TAR = ", sample "  # In an origin, what stands between a tar and a key.


class ImageError(CuratorError):
    """A sample has no image that can be read."""


def is_image(name: str) -> bool:
    """Whether a file name, or a sample's field, ends like an image's."""
    return name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS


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
        images = [name for name in self.files if is_image(name)]
        found = [field] if field else [name for name in images if "." not in name] or images
        if len(found) == 1 and found[0] in self.files:
            return self.files[found[0]]
        fault = (
            "has several images; choose one with image_field" if found[1:] else f"has no {field or 'image'}"
        )
        raise ImageError(f"{self.origin or self.id} {fault} (its files: {', '.join(self.files)})")

    def open(self, field: str | None = None) -> Image:
        """The image, opened by Pillow, which decodes it on first use."""
        from PIL import Image, UnidentifiedImageError

        try:
            return Image.open(io.BytesIO(self.image_bytes(field)), formats=_DECODERS)
        except UnidentifiedImageError:
            raise ImageError(
                f"{self.origin or self.id} is not an image in one of these formats: {', '.join(_DECODERS)}"
            ) from None


def as_key(name: str) -> str:
    """`name` as a WebDataset key, which ends at the first dot of its last part. Distinct names stay so."""
    folder, slash, last = name.rpartition("/")
    return folder + slash + last.replace("%", "%25").replace(".", "%2E")


def _frozen(samples: Iterable[ImageSample]) -> tuple[ImageSample, ...]:
    return tuple(samples)


@attrs.frozen
class ImageBatch:
    """The samples of one shard. Writers name their file after `name`, which is unique in a run."""

    samples: tuple[ImageSample, ...] = attrs.field(converter=_frozen, repr=lambda s: f"<{len(s)} samples>")
    name: str | None = attrs.field(default=None, kw_only=True)

    @property
    def num_rows(self) -> int:
        return len(self.samples)

    @property
    def source_files(self) -> tuple[str, ...]:
        """The tars or image files that the samples were read from."""
        return tuple(dict.fromkeys(s.origin.partition(IN_TAR)[0] for s in self.samples if s.origin))

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[ImageSample]:
        return iter(self.samples)

    def filter(self, mask: Iterable[object]) -> ImageBatch:
        """The samples whose entry in `mask` is true, under the same name."""
        return ImageBatch(
            (s for s, keep in zip(self.samples, mask, strict=True) if finished(keep)), name=self.name
        )


def expect_batch(task: object, owner: str) -> None:
    """Refuse a task that is not an `ImageBatch`."""
    if not isinstance(task, ImageBatch):
        raise TypeError(f"{owner} takes ImageBatch tasks, as ImageReader makes, not a {type(task).__name__}")
