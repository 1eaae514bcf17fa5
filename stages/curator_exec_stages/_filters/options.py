"""Checks of constructor arguments. Each yields problems in the form "field=value: the fix"."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Collection, Iterator


def is_number(value: object) -> bool:
    """Whether `value` is a real number. A bool is not, nor is NaN."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and not math.isnan(value)


def limits(stage: object, *fields: str, least: float = 0, most: float = math.inf) -> Iterator[str]:
    """Each field must be a number within the bounds, or None."""
    span = f" from {least} to {most}" if most < math.inf else f" of {least} or more" if least == 0 else ""
    for field in fields:
        value = getattr(stage, field)
        if value is not None and not (is_number(value) and least <= value <= most):
            yield f"{field}={value!r}: use a number{span}, or None for no limit"


def counts(stage: object, *fields: str) -> Iterator[str]:
    """Each field must be a whole number of 0 or more, or None."""
    for field in fields:
        value = getattr(stage, field)
        if value is not None and not (
            is_number(value) and isinstance(value, numbers.Integral) and int(value) >= 0
        ):
            yield f"{field}={value!r}: use a whole number of 0 or more, or None for no limit"


def ordered(stage: object, low: str, high: str) -> Iterator[str]:
    """The field `low` must not be above the field `high`."""
    first, second = getattr(stage, low), getattr(stage, high)
    if is_number(first) and is_number(second) and first > second:
        yield f"{low}={first} is above {high}={second}, which would drop every row"


def choice(stage: object, field: str, *choices: object) -> Iterator[str]:
    """The field must be one of `choices`."""
    if (value := getattr(stage, field)) not in choices:
        yield f"{field}={value!r}: use {' or '.join(map(repr, choices))}"


def names(stage: object, *fields: str, optional: bool = False) -> Iterator[str]:
    """Each field must name a column."""
    for field in fields:
        value = getattr(stage, field)
        if not (isinstance(value, str) and value) and not (optional and value is None):
            yield f"{field}={value!r}: use the name of a field"


def new_fields(stage: object, *fields: str, optional: bool = False) -> Iterator[str]:
    """Each field must name a column that is neither the text's nor another of these."""
    yield from names(stage, *fields, optional=optional)
    for earlier, field in itertools.combinations(("text_field", *fields), 2):
        if (value := getattr(stage, field)) is not None and value == getattr(stage, earlier):
            yield f"{field}={value!r} would overwrite {earlier}: use another name"


def string_lists(stage: object, *fields: str) -> Iterator[str]:
    """Each field must be a collection of strings that are not blank."""
    for field in fields:
        value = getattr(stage, field)
        is_list = isinstance(value, Collection) and not isinstance(value, str)
        if not (is_list and all(isinstance(item, str) and item.strip() for item in value)):
            yield f"{field}={value!r}: use a list of strings that are not blank"
