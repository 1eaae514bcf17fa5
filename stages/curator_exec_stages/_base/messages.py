"""Wording that many messages share."""

from __future__ import annotations

from collections.abc import Iterable


def some(names: Iterable[str], limit: int = 10) -> str:
    """The first few of `names`, for a message."""
    listed = list(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")
