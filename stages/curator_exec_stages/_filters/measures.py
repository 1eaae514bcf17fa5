"""Limits and measures that several filters share. A limit of None never trips."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator

from curator_exec.toolkit import checks
from curator_exec_stages._base.filtering import Reason

COUNT = checks.optional(checks.whole())
RATIO = checks.optional(checks.number(0, infinite=True))
SHARE = checks.optional(checks.number(0, 1))


def order_problems(stage: object, low: str, high: str) -> Iterator[str]:
    """The option `low` must not be above the option `high`."""
    first, second = getattr(stage, low), getattr(stage, high)
    if isinstance(first, numbers.Real) and isinstance(second, numbers.Real) and second < first:
        yield f"{low}={first} is above {high}={second}, which would drop every row"


def above(reason: str, part: float, whole: float, option: str, limit: float | None) -> Reason | None:
    """`reason`, if part / whole is over `limit`, which is the value of `option`."""
    if limit is None or whole <= 0 or part / whole <= limit:
        return None
    return Reason(reason, f"{part / whole:g} > {option}={limit}")


def below(reason: str, part: float, whole: float, option: str, limit: float | None) -> Reason | None:
    """`reason`, if part / whole is under `limit`, which is the value of `option`."""
    if limit is None or whole <= 0 or part / whole >= limit:
        return None
    return Reason(reason, f"{part / whole:g} < {option}={limit}")


def filled(pieces: Iterable[str]) -> list[str]:
    """The pieces that are not blank, without the white space around them."""
    return list(filter(None, map(str.strip, pieces)))


def repeats(pieces: list[str]) -> tuple[int, int]:
    """How many pieces repeat an earlier one, and how many characters those hold."""
    distinct = set(pieces)
    return len(pieces) - len(distinct), sum(map(len, pieces)) - sum(map(len, distinct))
