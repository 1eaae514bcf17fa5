"""The one way to check an option. A problem reads "name=value: use what is allowed"."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from curator_exec._util import secrets


class Rule(NamedTuple):
    """A test of a value, and what passes it, in words that can follow "use"."""

    test: Callable[[Any], object]
    allowed: str


def problems(values: Mapping[str, Any], rules: Mapping[str, Rule]) -> list[str]:
    """What is wrong with those of `values` that have a rule."""
    return [
        f"{name}={_shown(name, values[name])}: use {rule.allowed}"
        for name, rule in rules.items()
        if name in values and not rule.test(values[name])
    ]


def _shown(name: str, value: object) -> str:
    if name == "env":
        value = secrets.shown_variables(value) if isinstance(value, Mapping) else "***"
    return secrets.hidden(repr(value))


def attribute_problems(owner: object, /, **rules: Rule) -> list[str]:
    """As `problems`, for the attributes of `owner`."""
    return problems({name: getattr(owner, name) for name in rules}, rules)


def is_number(value: object) -> bool:
    """Whether `value` is a finite real number. NumPy's numbers are; a bool is not."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def number(least: float = -math.inf, most: float = math.inf, *, infinite: bool = False) -> Rule:
    """A number within the bounds. With `infinite`, it may be infinity."""
    return Rule(
        lambda v: (is_number(v) or (infinite and isinstance(v, float))) and least <= v <= most,
        f"a number{_bounds(least, most)}",
    )


def whole(least: int = 0, most: float = math.inf) -> Rule:
    """An integer within the bounds."""
    return Rule(
        lambda v: is_number(v) and isinstance(v, numbers.Integral) and least <= int(v) <= most,
        f"a whole number{_bounds(least, most)}",
    )


def one_of(*choices: str) -> Rule:
    """One of these words."""
    return Rule(lambda v: isinstance(v, str) and v in choices, " or ".join(f'"{c}"' for c in choices))


def optional(rule: Rule) -> Rule:
    """What `rule` allows, or None."""
    return Rule(lambda v: v is None or rule.test(v), f"{rule.allowed}, or None")


def _bounds(least: float, most: float) -> str:
    if most < math.inf:
        return f" from {least} to {most}"
    return f" of {least} or more" if least > -math.inf else ""


POSITIVE = Rule(lambda v: is_number(v) and v > 0, "a number above 0")
AMOUNTS = Rule(
    lambda v: isinstance(v, Mapping) and all(map(number(0).test, v.values())), "names mapped to amounts"
)
FLAG = Rule(lambda v: isinstance(v, bool), "True or False")
TEXT = Rule(lambda v: isinstance(v, str) and v.strip(), "text that is not empty")
TEXTS = Rule(
    lambda v: isinstance(v, Collection) and not isinstance(v, str) and all(map(TEXT.test, v)),
    "a list of strings that are not blank",
)
PATH = Rule(lambda v: isinstance(v, str | os.PathLike) and v != "", "a path")
FUNCTION = Rule(callable, "a function")
