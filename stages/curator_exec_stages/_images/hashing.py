"""Perceptual hashes: the signs of an image's lowest frequencies, as in pHash.

The coarse hash (64 bits) finds candidates. The fine one (256 bits) rejects those that only share a layout.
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


def perceptual_hash(image: Image) -> bytes | None:
    """The coarse hash of a freshly opened image, then its fine one.

    None if the image has too little structure to be told from others.
    """
    import numpy as np

    cosines, pixels = _cosines(), _thumbnail(image)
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


def _thumbnail(image: Image) -> NDArray[np.float64]:
    """The first frame as a viewer shows it, in grey levels from 0 to 255."""
    import numpy as np
    from PIL import Image, ImageOps

    image.draft("L", (2 * _SIDE, 2 * _SIDE))  # JPEG can skip its colours and decode at an eighth of the size.
    ImageOps.exif_transpose(image, in_place=True)
    deep = image.mode.startswith(("I", "F"))  # Converting these to 8 bits would clip them to white.
    if deep:
        image = image.convert("F")
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("L")
    else:
        image = image.getchannel("L") if image.mode == "LAB" else image.convert("L")
    small = image.resize((_SIDE, _SIDE), Image.Resampling.LANCZOS, reducing_gap=3)
    pixels = np.nan_to_num(np.asarray(small, dtype=np.float64), posinf=0, neginf=0)
    return pixels * (255 / (np.abs(pixels).max() or 1)) if deep else pixels


@functools.cache
def _cosines() -> NDArray[np.float64]:
    import numpy as np

    angles = np.outer(np.arange(_FINE), np.arange(_SIDE) + 0.5) * np.pi / _SIDE
    return np.asarray(np.cos(angles) * (2 / _SIDE) ** 0.5, dtype=np.float64)
