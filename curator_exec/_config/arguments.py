"""Turns values from a file or a flag into the arguments that a class or function declares."""

from __future__ import annotations

import collections.abc
import contextlib
import dataclasses
import enum
import inspect
import math
import os
import pathlib
import re
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal

import attrs

from curator_exec._authoring.stage import Stage
from curator_exec._config.lookup import find_attribute, find_type, library_class, names_importable
from curator_exec._config.problems import Problems, build, errors_at
from curator_exec._config.values import Value
from curator_exec._model.errors import nearest, suggest
from curator_exec._util.secrets import hidden

_FILE_NAME = re.compile(
    r".*\w\.(txt|lst|list|csv|tsv|jsonl?|ya?ml|parquet|xlsx?)(\.(gz|zst|bz2|xz))?", re.IGNORECASE
)
_SWITCHES = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_COLLECTIONS = (
    *(list, tuple, set, frozenset),
    *(collections.abc.Sequence, collections.abc.Set, collections.abc.Collection, collections.abc.Iterable),
)


@attrs.frozen
class Signature:
    """The keywords that something takes, with their types. `open` says that it takes any other too."""

    hints: Mapping[str, Any]
    required: tuple[str, ...] = ()
    open: bool = False

    @classmethod
    def of(cls, target: Callable[..., Any]) -> Signature:
        """A constructor's `**keywords` are taken to go to its base class, if that names any."""
        hints: dict[str, Any] = {}
        required: list[str] = []
        is_open = False
        for depth, function in enumerate(_constructors(target)):
            parameters = list(inspect.signature(function).parameters.values())[isinstance(target, type) :]
            for parameter in parameters:
                if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                    hints.setdefault(parameter.name, _hint(parameter, function, target))
                    required += [parameter.name] * (not depth and parameter.default is parameter.empty)
            if not (is_open := any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)):
                break
        return cls(hints, tuple(required), is_open)

    def bind(self, values: Mapping[str, Value], owner: str, place: str) -> dict[str, Any]:
        """The keyword arguments. Raises one `SpecError` with all that are unknown, missing or unfit."""
        arguments, meant = {}, set()
        with Problems() as problems:
            for key, value in values.items():
                with problems.noted():
                    if key not in self.hints and not self.open:
                        meant.add(nearest(key, self.hints))
                        raise value.refusal(f"{owner} has no {key!r}. {suggest(key, self.hints)}")
                    arguments[key] = convert(value, self.hints.get(key, Any), key)
            for key in self.required:
                if key not in values and key not in meant:
                    problems.add(Value(None, place).refusal(f"{owner} needs {key!r}"))
        return arguments


def call(target: Callable[..., Any], values: Mapping[str, Value], owner: str, place: str) -> Any:
    """What `target` returns for `values`."""
    with errors_at(place):
        signature = Signature.of(target)
    arguments = signature.bind(values, owner, place)
    return build(
        lambda keys: target(**{key: arguments[key] for key in keys}),
        values,
        place,
        required=signature.required,
    )


def mapping_in(value: Value, what: str) -> dict[str, Value]:
    """The entries of `value`, which may also be left empty."""
    if value.data is not None and not isinstance(value.data, dict):
        raise value.refusal(f"{what} takes `key: value` entries, not {value.plain()!r:.60}")
    return dict(value.data or {})


def convert(value: Value, hint: Any, key: str) -> Any:
    """`value` read as the type `hint`: `no` is False for a switch, and 1.10 stays "1.10" for text."""
    kinds = {typing.get_origin(option) or option: typing.get_args(option) for option in _options(hint)}
    if isinstance(value.data, dict) and "type" in value.data and _takes_object(kinds, value.data["type"]):
        arguments = dict(value.data)
        made_by = find_type(arguments.pop("type"))
        return call(made_by, arguments, key, value.place) if callable(made_by) else made_by
    if Any in kinds or object in kinds or (value.data is None and types.NoneType in kinds):
        return (
            [convert(item, Any, key) for item in value.data]
            if isinstance(value.data, list)
            else value.plain()
        )
    collection = next((kind for kind in _COLLECTIONS if kind in kinds), None)
    if isinstance(value.data, dict):
        for kind, inner in kinds.items():
            if kind in (dict, collections.abc.Mapping):
                return _mapping(value.data, inner[0], inner[1], key) if inner else value.plain()
            if isinstance(kind, type) and (attrs.has(kind) or dataclasses.is_dataclass(kind)):
                return call(kind, value.data, key, value.place)
    elif isinstance(value.data, list):
        if collection:
            return _collect(value.data, collection, kinds[collection], key)
    elif value.data is not None or value.text == "~":
        if (found := _single(value, kinds)) is not None:
            return found
        if collection:
            if _names_a_file(value.text) and not _holds_paths(kinds[collection]):
                raise value.refusal(
                    f"{key} takes a list, and {value.text!r} looks like a file's name. The file is not read: list "
                    f"its entries here or, to mean this one entry, write [{value.text}]"
                )
            return _collect([value], collection, kinds[collection], key)
    if wanted := _in_words(kinds):
        shown = value.text if value.text and not isinstance(value.data, str) else repr(value.plain())
        quotes = f". To mean the text, write '{shown}'" if str in kinds and shown == value.text else ""
        raise value.refusal(f"{key}={hidden(shown):.60}: use {wanted}{quotes}")
    return value.plain()


def _names_a_file(text: str) -> bool:
    return bool(_FILE_NAME.fullmatch(text)) or os.path.isfile(os.path.expanduser(text))


def _holds_paths(inner: Iterable[Any]) -> bool:
    kinds = {typing.get_origin(option) or option for hint in inner for option in _options(hint)}
    return not kinds.isdisjoint((os.PathLike, pathlib.Path))


def _takes_object(kinds: Collection[Any], named: Value) -> bool:
    """Whether a mapping with this `type:` describes an object to build, rather than being data."""
    if dict in kinds or collections.abc.Mapping in kinds:
        return False
    if Any in kinds or object in kinds:
        return names_importable(named)
    return any(isinstance(kind, type) and issubclass(kind, Stage) for kind in kinds) or (
        names_importable(named) and not _in_words(kinds)
    )


def _single(value: Value, kinds: Mapping[Any, Any]) -> Any:
    """The scalar as one of `kinds`, or None."""
    data, text = value.data, value.text
    if type(data) in kinds or (type(data) is int and float in kinds):
        return data
    if bool in kinds and text.lower() in _SWITCHES:
        return _SWITCHES[text.lower()]
    if isinstance(data, bool) and types.NoneType in kinds:
        return None  # `checkpoint_dir: false` means to turn it off, not to name a folder.
    if str in kinds or os.PathLike in kinds:
        return text
    if pathlib.Path in kinds:
        return pathlib.Path(text)
    if int in kinds or float in kinds:
        with contextlib.suppress(ValueError):
            return int(text)
        with contextlib.suppress(ValueError):
            if not math.isnan(number := float(text)) and (float in kinds or number.is_integer()):
                return number if float in kinds else int(number)
    if collections.abc.Callable in kinds and isinstance(data, str):
        return find_attribute(value)
    for kind in kinds:
        if isinstance(kind, enum.EnumType):
            members: Mapping[str, enum.Enum] = kind.__members__
            named = {**members, **{str(member.value): member for member in members.values()}}
            if text not in named:
                raise value.refusal(f"{text!r} is no {kind.__name__}. {suggest(text, named)}")
            return named[text]
    return None


def _mapping(entries: Mapping[str, Value], keys: Any, values: Any, key: str) -> dict[Any, Any]:
    converted = {}
    for name, value in entries.items():
        spelt = Value(int(name) if value.number_key else name, value.place, name)
        converted[convert(spelt, keys, key)] = convert(value, values, name)
    return converted


def _collect(items: list[Value], kind: Any, inner: tuple[Any, ...], key: str) -> Any:
    hint = inner[0] if len(set(inner) - {...}) == 1 else Any
    converted = [convert(item, hint, key) for item in items]
    return kind(converted) if kind in (tuple, set, frozenset) else converted


def _in_words(kinds: Iterable[Any]) -> str:
    """The values that `kinds` admit. Empty if one is a type that only its owner can judge."""
    words: dict[Any, str] = {
        bool: "true or false",
        int: "a whole number",
        float: "a number",
        str: "text",
        **dict.fromkeys([os.PathLike, pathlib.Path], "a path"),
        **dict.fromkeys([dict, collections.abc.Mapping], "`key: value` entries"),
        **dict.fromkeys(_COLLECTIONS, "a list"),
        types.NoneType: "null",
    }
    found = dict.fromkeys(words.get(kind, "") for kind in kinds)
    return "" if "" in found else ", or ".join(found)


def _options(hint: Any) -> list[Any]:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return [option for member in inner for option in _options(member)]
    if origin is typing.Annotated:
        return _options(inner[0])
    return [type(choice) for choice in inner] if origin is Literal else [hint]


def _constructors(target: Callable[..., Any]) -> list[Any]:
    if not isinstance(target, type):
        return [target]
    own = (vars(cls).get("__init__") for cls in target.__mro__)
    return [function for function in own if inspect.isfunction(function)]


def _hint(parameter: inspect.Parameter, function: Any, target: Any) -> Any:
    """The declared type. Without one, a default of True or False marks a switch."""
    if parameter.annotation is not parameter.empty:
        holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
        # A dataclass's constructor also has its bases' fields, which were annotated in their own modules.
        owners = (function, *getattr(target, "__mro__", ()))
        modules = (sys.modules.get(getattr(owner, "__module__", "")) for owner in owners)
        names = collections.ChainMap(*(vars(module) for module in modules if module), _LibraryNames())
        with contextlib.suppress(Exception):  # It may name something that is imported for type checkers only.
            hint = typing.get_type_hints(holder, {}, names)["value"]
            return hint | None if parameter.default is None else hint
    return bool | None if isinstance(parameter.default, bool) else Any


class _LibraryNames(dict[str, Any]):
    """The stage library's classes, each imported when an annotation names it."""

    def __missing__(self, name: str) -> Any:
        if (found := library_class(name)) is None:
            raise KeyError(name)
        return found
