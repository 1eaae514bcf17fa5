"""How stages take paths, and how they name files."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

PathLike = str | os.PathLike[str]
Options = Mapping[str, Any] | None

_LONGEST_STEM = 150


def digest(text: str) -> str:
    """A short, stable hash."""
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=5).hexdigest()


def file_stem(name: str) -> str:
    """`name` made safe as one visible file name. Names that had to change get a hash, so they stay apart."""
    # Other tools skip names that start with a dot or an underscore.
    safe = re.sub(r'[\x00-\x1f\\:*?"<>|\[\]\ud800-\udfff]', "_", name.replace("/", "__")).lstrip("._")
    safe = safe.encode()[:_LONGEST_STEM].decode(errors="ignore")
    return name if safe == name and name else f"{safe or 'part'}-{digest(name)}"
