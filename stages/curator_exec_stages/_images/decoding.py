"""Opening an image's bytes."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING

from curator_exec import CuratorError

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_EXTENSIONS = ("jpg", "jpeg", "png", "webp", "avif", "gif", "bmp", "tif", "tiff", "ppm", "pgm", "pbm")
# Only these decoders see the bytes, whatever the extension says. Pillow's others include one that
# starts Ghostscript.
_DECODERS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")


class ImageError(CuratorError):
    """A sample has no image that can be read."""


def is_image(name: str) -> bool:
    """Whether a file name, or a sample's field, ends like an image's."""
    return name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS


def open_image(content: bytes, where: str) -> Image:
    """The image, opened by Pillow, which decodes it on first use."""
    from PIL import Image, UnidentifiedImageError

    try:
        return Image.open(io.BytesIO(content), formats=_DECODERS)
    except UnidentifiedImageError:
        raise ImageError(f"{where} is not an image in one of these formats: {', '.join(_DECODERS)}") from None


@contextlib.contextmanager
def decoding(content: bytes, where: str) -> Iterator[Image]:
    """The open image. Whatever its damage raises in the block becomes an ImageError that names it."""
    try:
        with open_image(content, where) as image:
            yield image
    except (ImageError, ImportError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise ImageError(f"{where} cannot be decoded: {error}") from error
