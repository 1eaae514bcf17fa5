"""Copying, comparing and checking the Python values of rows."""

from __future__ import annotations

import concurrent.futures
import copy
import inspect
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any, TypeVar

from curator_exec_stages._documents.jsontext import ExactFloat

T = TypeVar("T")
IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None)})


def copied(value: Any) -> Any:
    """A copy of `value` that shares nothing mutable with it, and in which no two places share an object."""
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is dict:
        if IMMUTABLE.issuperset(map(type, value.values())):
            return value.copy()
        return {key: item if type(item) in IMMUTABLE else copied(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(value if IMMUTABLE.issuperset(map(type, value)) else map(copied, value))
    if kind is ExactFloat:
        return float(value)
    return copy.deepcopy(value) if kind.__hash__ is None else value


def same(one: Any, other: Any) -> bool:
    """Whether two values are equal in type too. Unlike `==`, this tells 1 from 1.0, and finds NaN equal to itself."""
    kind = type(one)
    if one is other or kind is not type(other):
        return one is other
    if kind is dict:
        return one.keys() == other.keys() and all(map(same, one.values(), map(other.__getitem__, one)))
    if kind is list or kind is tuple:
        if len(one) != len(other):
            return False
        return (
            one == other if {*map(type, one), *map(type, other)} <= {int, str} else all(map(same, one, other))
        )
    if kind in IMMUTABLE:
        return bool(one == other or (one != one and other != other))
    if hasattr(one, "tolist"):  # NumPy's arrays, whose repr leaves items out.
        return same(one.tolist(), other.tolist())
    return repr(one) == repr(other)


def holds_float(container: Any) -> bool:
    """Whether there is a float anywhere in a dictionary or a list."""
    items = container.values() if type(container) is dict else container
    kinds = set(map(type, items))
    if float in kinds or not (dict in kinds or list in kinds):
        return float in kinds
    return any(holds_float(item) for item in items if type(item) in (dict, list))


def with_exact_floats(new: Any, old: Any, known: dict[float, ExactFloat]) -> Any:
    """`new`, in which each float that came from `old` is the `ExactFloat` that it was there.

    A float is looked for at its own place first, and then in `known`, which finds one that was moved.
    """
    kind = type(new)
    if kind is float:
        return old if isinstance(old, float) and old == new else known.get(new, new)
    if kind is dict:
        members = old if type(old) is dict else {}
        return {key: with_exact_floats(item, members.get(key), known) for key, item in new.items()}
    if kind is list:
        items = old if type(old) is list and len(old) == len(new) else [None] * len(new)
        return [with_exact_floats(item, was, known) for item, was in zip(new, items, strict=True)]
    return new


def exact_floats(value: Any, found: dict[float, ExactFloat]) -> dict[float, ExactFloat]:
    """`found`, with every `ExactFloat` in `value` added."""
    kind = type(value)
    if kind is ExactFloat:
        found[value] = value
    elif kind is dict or kind is list:
        for item in value.values() if kind is dict else value:
            if type(item) not in IMMUTABLE:
                exact_floats(item, found)
    return found


def finished(result: T) -> T:
    """`result`, which a user's code gave. One that has yet to be computed would count as true whatever it is."""
    if type(result) in IMMUTABLE:
        return result
    if inspect.iscoroutine(result):
        result.close()
    if isinstance(result, Awaitable | AsyncIterator | Iterator | concurrent.futures.Future):
        raise TypeError(
            f"got a {type(result).__name__} in the place of its result. To await something for each row, "
            "use MapRows with an async function"
        )
    return result
