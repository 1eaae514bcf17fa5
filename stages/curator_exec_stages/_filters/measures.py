"""Limits and measures that several filters share. A limit of None never trips."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator

from curator_exec.toolkit import checks
from curator_exec_stages._base.filtering import Reason
from curator_exec_stages._base.measuring import measured

COUNT = checks.optional(checks.whole())
RATIO = checks.optional(checks.number(0, infinite=True))
SHARE = checks.optional(checks.number(0, 1))


def order_problems(stage: object, low: str, high: str) -> Iterator[str]:
    """The option `low` must not be above the option `high`."""
    first, second = getattr(stage, low), getattr(stage, high)
    if isinstance(first, numbers.Real) and isinstance(second, numbers.Real) and second < first:
        yield f"{low}={first} is above {high}={second}, which would drop every row"


def above(
    reason: str, part: float, whole: float, option: str, limit: float | None, *, rule: str = ""
) -> Reason | None:
    """`reason`, if part / whole is over `limit`, which is the value of `option`. It also records that value.

    Args:
        rule: The name to record it under, where `option` limits several measures.
    """
    if whole <= 0:
        return None
    value = part if whole == 1 else part / whole
    if (by_rule := measured.get()) is not None:
        by_rule[rule or option, limit].append(value)
    return None if limit is None or value <= limit else Reason(reason, value, f"{value:g} > {option}={limit}")


def below(reason: str, part: float, whole: float, option: str, limit: float | None) -> Reason | None:
    """`reason`, if part / whole is under `limit`, which is the value of `option`. It also records that value."""
    if whole <= 0:
        return None
    value = part if whole == 1 else part / whole
    if (by_rule := measured.get()) is not None:
        by_rule[option, limit].append(value)
    return None if limit is None or value >= limit else Reason(reason, value, f"{value:g} < {option}={limit}")


def filled(pieces: Iterable[str]) -> list[str]:
    """The pieces that are not blank, without the white space around them."""
    return list(filter(None, map(str.strip, pieces)))


def repeats(pieces: list[str]) -> tuple[int, int]:
    """How many pieces repeat an earlier one, and how many characters those hold."""
    distinct = set(pieces)
    return len(pieces) - len(distinct), sum(map(len, pieces)) - sum(map(len, distinct))
