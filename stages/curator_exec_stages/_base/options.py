"""Refuses a stage's bad options, by the rules of `curator_exec.toolkit.checks`."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from typing import Any

from curator_exec import SpecError
from curator_exec.toolkit import checks


def refuse(owner: str, values: Mapping[str, object], **rules: checks.Rule) -> None:
    """Raise if any of `values` breaks its rule. `owner` is the stage's class."""
    if problems := checks.problems(values, rules):
        raise SpecError(*(f"{owner}: {problem}" for problem in problems))


def function_named(owner: str, argument: str, function: object) -> Any:
    """The function that text such as "module:function" stands for. Anything else is returned as it is."""
    try:
        return pkgutil.resolve_name(function) if isinstance(function, str) else function
    except (ImportError, AttributeError, ValueError) as error:
        raise SpecError(f'{owner}: {argument}={function!r}: {error}. Use "module:function"') from error
