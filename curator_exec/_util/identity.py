"""Text and digests for plain values, which are the same in every process and every release."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import hashlib
import inspect
import os
import re
import types
import uuid
from collections.abc import Mapping, Set
from typing import Any

import attrs

BY_TEXT = (
    *(int, float, complex, range, decimal.Decimal, fractions.Fraction, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta),
)
_DEEPEST = 60


class UnstableError(ValueError):
    """A value has no identity that would be the same in another process."""


def digest(text: str | bytes | memoryview) -> str:
    """A short hash."""
    data = text.encode("utf-8", "surrogatepass") if isinstance(text, str) else text
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def _is_stage(value: object) -> bool:
    """Whether `value` is a stage, which is known by its `params()`."""
    return getattr(type(value), "_is_base", False) is True


def describe(value: Any, depth: int = 0, *, lambdas: bool = True) -> str:
    """Text that is equal for equal values, in any process. Without `lambdas`, all lambdas are alike.

    Checkpoints hold this text, and digests of it, so it must stay the same from release to release.
    """
    if type(value) in (int, str):  # Most sources, of which there may be millions.
        return ascii(value)
    if depth > _DEEPEST:
        raise UnstableError("a value that contains itself has no stable identity")
    each = functools.partial(describe, depth=depth + 1, lambdas=lambdas)
    kind = type(value).__qualname__
    match value:
        case enum.Enum():
            return f"{kind}.{value.name}"
        case None | str():
            return ascii(value)
        case _ if isinstance(value, BY_TEXT):
            return str(value) if type(value) in (int, float, bool) else f"{kind}({value})"
        case bytes() | bytearray():
            return f"bytes({digest(memoryview(value))})"
        case os.PathLike():
            return ascii(os.fspath(value))
        case re.Pattern():
            return f"re({value.pattern!a}, {value.flags})"
        case Mapping():
            return "{" + ", ".join(sorted(f"{each(k)}: {each(v)}" for k, v in value.items())) + "}"
        case Set():
            return "{" + ", ".join(sorted(map(each, value))) + "}"
        case list() | tuple():
            return "[" + ", ".join(map(each, value)) + "]"
        case functools.partial():
            return f"partial{each([value.func, value.args, value.keywords])}"
        case types.MethodType():
            return f"{each(value.__self__)}.{value.__name__}"
        case types.FunctionType(__name__="<lambda>", __code__=code) if (
            lambdas
        ):  # It has no name to be known by.
            constants = [item for item in code.co_consts if not isinstance(item, types.CodeType)]
            return f"lambda{each([code.co_names, constants])}"
        case _ if isinstance(value, type) or inspect.isroutine(value):
            return str(getattr(value, "__qualname__", kind))
        case _ if _is_stage(value):
            return f"{kind}{each(value.params())}"
    return f"{kind}{each(_state(value))}"


def _state(value: Any) -> object:
    if callable(getattr(value, "resume_key", None)):
        return value.resume_key()
    if attrs.has(type(value)):
        return {f.name: getattr(value, f.name) for f in attrs.fields(type(value)) if f.eq}
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.compare}
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
        return [str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    if callable(getattr(value, "to_pylist", None)):
        return [getattr(value, "name", None), value.to_pylist()]
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_dict"):
        return value.to_dict()
    state = getattr(value, "__dict__", None)
    reduce: object = type(value).__reduce__
    if state is None or reduce is not object.__reduce__ or hasattr(value, "fileno"):
        raise UnstableError(f"an object of type {type(value).__qualname__} has no stable identity")
    return state
