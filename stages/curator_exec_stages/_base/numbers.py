"""The numbers that rows hold in a field, and the shares that users give, for the stages that rank or weigh rows."""

from __future__ import annotations

import decimal
import fractions
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from curator_exec.toolkit import checks
from curator_exec_stages._base.fields import FieldError
from curator_exec_stages._documents.batch import DocumentBatch

_LARGEST_DENOMINATOR = 10**12


def are_shares(value: object) -> bool:
    """Whether `value` maps anything to fractions that add up to 1."""
    return (
        isinstance(value, Mapping)
        and all(map(checks.number(0, 1).test, value.values()))
        and math.isclose(math.fsum(value.values()), 1, abs_tol=1e-6)
    )


def as_fraction(number: Any) -> fractions.Fraction:
    """The fraction that the user meant: a fifth of 15 is 3, while 0.2 * 15 is a little more."""
    exact = fractions.Fraction(number if isinstance(number, numbers.Rational) else float(number))
    return exact.limit_denominator(_LARGEST_DENOMINATOR) or exact


def numbers_in(batch: DocumentBatch, field: str, values: Sequence[Any] | None = None) -> list[Any]:
    """Each row's number in `field`, or in `values` if given. Absent, null and NaN give None; all else is an error."""
    values = batch.column(field) if values is None else values
    if not {int, float, type(None)}.issuperset(map(type, values)):
        for row, value in enumerate(values):
            if isinstance(value, bool) or not isinstance(value, numbers.Real | decimal.Decimal | None):
                raise FieldError(
                    f"{batch.locate(row)}: the field {field!r} holds {type(value).__name__}, not a number"
                )
        values = list(map(_plain, values))
    return [value if value == value else None for value in values]


def _plain(number: Any) -> int | float | None:
    """Bounds are floats, and Decimal("0.1") is below the float 0.1. Whole numbers stay exact."""
    if number is None:
        return None
    return int(number) if math.isfinite(number) and number == int(number) else float(number)
