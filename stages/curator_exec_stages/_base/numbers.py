"""The numbers that rows hold in a field, for the stages that rank or weigh rows by them."""

from __future__ import annotations

import decimal
import fractions
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._base.fields import FieldError
from curator_exec_stages._documents.batch import DocumentBatch

_SIGN = np.uint64(1 << 63)
_LARGEST_EXACT = 2.0**53


def numbers_in(batch: DocumentBatch, field: str, values: Sequence[Any] | None = None) -> list[Any]:
    """Each row's number, or None where it is absent, null or NaN. Anything else is an error."""
    values = batch.column(field) if values is None else values
    if not {int, float, type(None)}.issuperset(map(type, values)):
        for row, value in enumerate(values):
            if isinstance(value, bool) or not isinstance(value, numbers.Real | decimal.Decimal | None):
                raise FieldError(
                    f"{batch.locate(row)}: the field {field!r} holds {type(value).__name__}, not a number"
                )
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
    return [value if value == value else None for value in values]


def highest_first(scores: Sequence[Any]) -> tuple[NDArray[np.uint64], NDArray[np.float64]]:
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
