"""Measures that several filters share. A limit of None never trips."""

from __future__ import annotations

from collections.abc import Iterable


def above(part: float, whole: float, limit: float | None) -> bool:
    """Whether part / whole is over `limit`."""
    return limit is not None and whole > 0 and part / whole > limit


def below(part: float, whole: float, limit: float | None) -> bool:
    """Whether part / whole is under `limit`."""
    return limit is not None and whole > 0 and part / whole < limit


def filled(pieces: Iterable[str]) -> list[str]:
    """The pieces that are not blank, without the white space around them."""
    return list(filter(None, map(str.strip, pieces)))


def repeats(pieces: list[str]) -> tuple[int, int]:
    """How many pieces repeat an earlier one, and how many characters those hold."""
    distinct = set(pieces)
    return len(pieces) - len(distinct), sum(map(len, pieces)) - sum(map(len, distinct))
