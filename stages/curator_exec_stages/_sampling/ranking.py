"""Scores as records that sort the highest first."""

from __future__ import annotations

import fractions
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.runs import Keys, Table

_SIGN = np.uint64(1 << 63)
_LARGEST_EXACT = 2.0**53


@attrs.frozen(kw_only=True, slots=False)
class Scored(Part):
    """A stored batch, and how many of its rows have a score."""

    scores: int


def score_records(scores: Sequence[Any], first_row: int = 0) -> Table:
    """A record for each score that is not None, as `cutoffs` takes them."""
    rows = [row for row, score in enumerate(scores) if score is not None]
    key, rest = highest_first([scores[row] for row in rows])
    return Table.of(
        key=key, rest=rest, row=np.array(rows, np.int64) + first_row, size=np.ones(len(rows), np.int8)
    )


def highest_first(scores: Sequence[Any]) -> tuple[Keys, NDArray[np.float64]]:
    """Two columns that sort the highest score first. The second keeps what a float loses, as of a time in ns."""
    nearest = np.array(list(map(_as_float, scores)), np.float64) + 0.0  # Without -0.0.
    lost = np.zeros(len(scores))
    for at in np.flatnonzero(np.isfinite(nearest) & (np.abs(nearest) >= _LARGEST_EXACT)).tolist():
        lost[at] = fractions.Fraction(nearest[at]) - fractions.Fraction(scores[at])
    bits = nearest.view(np.uint64)
    return np.where(bits & _SIGN, bits, ~bits ^ _SIGN), lost


def _as_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf
