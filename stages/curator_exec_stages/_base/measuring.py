"""Gathers what a filter's rules measure in each text, so that a whole batch is observed at once."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar

from curator_exec import observe

Rule = tuple[str, float | None]
"""A limit's option, such as "min_words", and its value. What follows "min_" or "max_" names the measure."""

measured: ContextVar[defaultdict[Rule, list[float]] | None] = ContextVar("measured", default=None)


@contextlib.contextmanager
def observed() -> Iterator[None]:
    """Observe the values that the block adds to `measured`."""
    by_rule = defaultdict[Rule, list[float]](list)
    token = measured.set(by_rule)
    try:
        yield
    finally:
        measured.reset(token)
    names = set()
    for (option, limit), values in by_rule.items():
        bound, _, name = option.partition("_")
        limits = {f"{bound}imum": limit}
        # Of two rules on one measure, the first has seen every value that the second has.
        observe(name, [] if name in names else values, **limits)
        names.add(name)
