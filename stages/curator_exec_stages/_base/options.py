"""Refuses a stage's bad options, by the rules of `curator_exec.toolkit.checks`."""

from __future__ import annotations

from collections.abc import Mapping

from curator_exec import SpecError
from curator_exec.toolkit import checks


def refuse(owner: str, values: Mapping[str, object], **rules: checks.Rule) -> None:
    """Raise if any of `values` breaks its rule. `owner` is the stage's class."""
    if problems := checks.problems(values, rules):
        raise SpecError(*(f"{owner}: {problem}" for problem in problems))
