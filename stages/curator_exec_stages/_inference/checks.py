"""Checks that the model and audio stages share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from curator_exec import SpecError
from curator_exec_stages._filters.options import is_number


def refuse(stage: object, problems: Iterable[str]) -> None:
    """Raise one `SpecError` for all of `problems`, if there are any."""
    if named := [f"{type(stage).__name__}: {problem}" for problem in problems]:
        raise SpecError(*named)


def whole(stage: object, field: str, least: int = 1) -> Iterator[str]:
    """The field must be a whole number of at least `least`."""
    if type(value := getattr(stage, field)) is not int or value < least:
        yield f"{field}={value!r}: use a whole number of {least} or more"


def between(stage: object, field: str, least: float, most: float = math.inf) -> Iterator[str]:
    """The field must be a finite number within the bounds."""
    if not (is_number(value := getattr(stage, field)) and least <= value <= most and value < math.inf):
        span = f"from {least} to {most}" if most < math.inf else f"of {least} or more"
        yield f"{field}={value!r}: use a number {span}"
