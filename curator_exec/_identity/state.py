"""The values that a stage holds: its `params()`, and whatever else the user's own classes keep on it."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from curator_exec._authoring.settings import CHANGES
from curator_exec._authoring.stage import Stage
from curator_exec._identity.bytecode import Bytecode
from curator_exec._model.rules import FIELDS
from curator_exec._util.installation import OUR_PACKAGES


class Held(NamedTuple):
    """One value. The stage library declares the files that it reads, so only a user's values are searched for paths."""

    value: Any
    is_users: bool


def is_ours(cls: type) -> bool:
    """Whether `cls` is part of curator-exec."""
    return cls.__module__.partition(".")[0] in OUR_PACKAGES


def is_library_stage(stage: Stage) -> bool:
    """Whether `stage` is one of the stage library's, or derives from one."""
    return any(cls.__module__.partition(".")[0] == "curator_exec_stages" for cls in type(stage).__mro__)


def is_written_by_hand(method: object, cls: type) -> bool:
    """Whether a special method comes from the class's own source. dataclasses and attrs generate theirs."""
    function = getattr(method, "__func__", method)
    return isinstance(function, types.FunctionType) and function.__code__.co_qualname.startswith(
        f"{cls.__qualname__}."
    )


def has_generated_init(cls: type) -> bool:
    """Whether dataclasses or attrs wrote the `__init__` of this very class."""
    has_fields = "__dataclass_fields__" in vars(cls) or "__attrs_attrs__" in vars(cls)
    return has_fields and not is_written_by_hand(vars(cls).get("__init__"), cls)


def state_of(stage: Stage) -> dict[str, Held]:
    """Every value that can decide the stage's results, by name.

    A user's own `params()` has the last word, unless it only adds to the inherited one or takes from it.
    """
    params = {str(name): value for name, value in stage.params().items()}
    own_classes = [cls for cls in type(stage).__mro__ if not is_ours(cls)]
    if is_ours(type(stage)):
        return {name: Held(value, not is_library_stage(stage)) for name, value in params.items()}
    inherited = _attributes_of(filter(is_ours, type(stage).__mro__)) - _attributes_of(own_classes)
    overrides = [vars(cls)["params"] for cls in own_classes if "params" in vars(cls)]
    if all("super" in inspect.unwrap(method).__code__.co_names for method in overrides):
        passed_over = {*inherited, *Stage.params(stage), *FIELDS, CHANGES}
        params = {name: value for name, value in _attributes(stage) if name not in passed_over} | params
    return {name: Held(value, name not in inherited) for name, value in params.items()}


def _attributes(stage: Stage) -> Iterator[tuple[str, Any]]:
    slots = (n for cls in type(stage).__mro__ for n, v in vars(cls).items() if inspect.ismemberdescriptor(v))
    for name in (*vars(stage), *slots):
        if not name.startswith("__") and hasattr(stage, name):
            yield name, getattr(stage, name)


def _attributes_of(classes: Iterable[type]) -> set[str]:
    return {name for cls in classes for name in _attributes_set_by(cls)}


@functools.lru_cache(256)
def _attributes_set_by(cls: type) -> frozenset[str]:
    """The attributes that a class declares or that its methods assign. A generated `__init__` also sets inherited ones."""
    names = {*inspect.get_annotations(cls), *vars(cls)}
    for name, member in vars(cls).items():
        if inspect.isfunction(member) and not (name == "__init__" and has_generated_init(cls)):
            names |= Bytecode(member.__code__).operands("STORE_ATTR")
    return frozenset(names)
