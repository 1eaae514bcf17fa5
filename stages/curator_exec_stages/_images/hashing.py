"""Perceptual hashes: the signs of an image's lowest frequencies, as in pHash.

The coarse hash (64 bits) finds candidates. The fine one (256 bits) rejects those that only share a layout. Both
see grey levels only, so a small grid of mean colours then rejects those that only share a shape.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

_SIDE = 64
_COARSE, _FINE = 8, 16  # Frequencies along each side.
_NOISE = 0.2 * _SIDE / 2  # The strength of a wave that is a fifth of a grey level high.
# With fewer frequencies above the noise (a plain colour, a gradient), unrelated images share a hash.
_FEWEST_FREQUENCIES = 20
_GRID = 8  # Cells along each side.
# In each cell, two copies may differ by so many levels in 255, plus this share of the stronger value.
_BRIGHTNESS_SLACK, _COLOUR_SLACK, _RELATIVE_SLACK = 16, 12, 0.25
_GREY_SLACK = 8  # How far a grey copy's brightness may be from the original's.


def perceptual_hash(picture: Image) -> bytes | None:
    """The coarse hash of a `thumbnail`, then its fine one.

    None if the image has too little structure to be told from others.
    """
    import numpy as np

    cosines, pixels = _cosines(), np.asarray(picture.convert("F"), dtype=np.float64)
    pixels = pixels - pixels.mean()
    if np.count_nonzero(np.abs(cosines @ pixels @ cosines.T) > _NOISE) < _FEWEST_FREQUENCIES:
        return None
    # Without a tilt, most frequencies of a symmetric image are zero, and noise decides their signs.
    tilted = cosines * np.linspace(0.6, 1.4, _SIDE)
    fine = tilted @ pixels @ tilted.T
    return np.packbits(np.append(fine[:_COARSE, :_COARSE], fine) > 0).tobytes()


def coarse(hashed: bytes) -> int:
    """The 64 bits of the coarse hash."""
    return int.from_bytes(hashed[:8])


def distance(one: bytes, other: bytes) -> int:
    """How many bits in 64 differ, in whichever of the two hashes differs more."""
    fine = (int.from_bytes(one[8:]) ^ int.from_bytes(other[8:])).bit_count()
    return max((coarse(one) ^ coarse(other)).bit_count(), math.ceil(fine / (_FINE / _COARSE) ** 2))


def colour_grid(picture: Image) -> bytes:
    """The mean brightness and colour, as YCbCr, of each cell of a `thumbnail`."""
    return picture.reduce(_SIDE // _GRID).convert("RGB").convert("YCbCr").tobytes()


def has_colours_of(copy: bytes, original: bytes) -> bool:
    """Whether the first `colour_grid` could be a copy of the second: in the same colours, or turned grey."""
    import numpy as np

    if copy == original:
        return True
    one, other = (np.frombuffer(grid, np.uint8).reshape(-1, 3) - [0.0, 128, 128] for grid in (copy, original))
    brightness = np.abs(one[:, 0] - other[:, 0])
    if np.abs(one[:, 1:]).max() <= 1 and brightness.max() <= _GREY_SLACK:
        return True
    colour, *strengths = (np.linalg.norm(cells[:, 1:], axis=1) for cells in (one - other, one, other))
    return bool(
        (brightness <= _BRIGHTNESS_SLACK + _RELATIVE_SLACK * np.maximum(one[:, 0], other[:, 0])).all()
        and (colour <= _COLOUR_SLACK + _RELATIVE_SLACK * np.maximum(*strengths)).all()
    )


def thumbnail(image: Image) -> Image:
    """The first frame of a freshly opened image as a viewer shows it, in levels from 0 to 255."""
    import numpy as np
    from PIL import Image, ImageOps

    image.draft("RGB", (2 * _SIDE, 2 * _SIDE))  # JPEG can decode at an eighth of the size.
    ImageOps.exif_transpose(image, in_place=True)
    deep = image.mode.startswith(("I", "F"))  # Converting these to 8 bits would clip them to white.
    if deep:
        image = image.convert("F")
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    elif image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    small = image.resize((_SIDE, _SIDE), Image.Resampling.LANCZOS, reducing_gap=3)
    if not deep:
        return small
    pixels = np.nan_to_num(np.asarray(small), posinf=0, neginf=0)
    top = np.abs(pixels).max()
    # White is 1 or the largest number of some bits. The filter may have overshot it a little.
    white = 2.0 ** math.ceil(math.log2(top / 1.2)) if top else 1
    return Image.fromarray(pixels * np.float32(255 / white))


@functools.cache
def _cosines() -> NDArray[np.float64]:
    import numpy as np

    angles = np.outer(np.arange(_FINE), np.arange(_SIDE) + 0.5) * np.pi / _SIDE
    return np.asarray(np.cos(angles) * (2 / _SIDE) ** 0.5, dtype=np.float64)
