"""Reads YAML or JSON into values."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable
from typing import Any

import yaml

from curator_exec._config.values import Value, scalar
from curator_exec._config.variables import filled
from curator_exec._model.errors import SpecError

_MOST_BYTES = 16 * 2**20
_MOST_VALUES = 1_000_000  # With aliases written out.
_DEEPEST = 50
_ODD_SPACE = r"[\xa0\u2000-\u200b\u202f\u3000\ufeff]"
_Place = Callable[[int], str]
_PARSERS: Any = (yaml.composer.Composer, yaml.CBaseLoader) if yaml.__with_libyaml__ else (yaml.BaseLoader,)


class _Composer(*_PARSERS):  # type: ignore[misc]
    """PyYAML's composer in Python, even over its C parser, whose own would overflow the stack on deep nesting."""

    def __init__(self, text: str) -> None:
        _PARSERS[-1].__init__(self, text)
        self.anchors: dict[str, yaml.Node] = {}

    def resolve(self, kind: object, value: object, implicit: object) -> None:
        """Leave values untagged: `scalar` says what they mean."""

    def compose_node(self, parent: object, index: object) -> Any:
        if not self.check_event(yaml.AliasEvent):  # YAML lets an anchor's name be used again.
            self.anchors.pop(self.peek_event().anchor, None)
        return super().compose_node(parent, index)


def read_document(path: str | os.PathLike[str]) -> Value:
    """The file's content. Anything that stops it from being read is a `SpecError` that names the place."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise SpecError(f"{path}: a config file may have {_MOST_BYTES // 2**20} MiB at most. Is this data?")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{path}:{line}: this is not UTF-8 text: save the file as UTF-8") from None
    return parse_document(text, str(path))


def parse_document(text: str, origin: str, *, numbered: bool = True) -> Value:
    """The one YAML document in `text`. Its places are `origin`, with the line if `numbered`."""

    def place(line: int) -> str:
        return f"{origin}:{line + 1}" if numbered else origin

    @functools.cache
    def size(node: yaml.Node) -> int:
        return 1 + sum(map(size, _children(node)))

    text = re.sub(r"\r\n?", "\n", text)
    if re.match(r'\s*{\s*"', text):
        text = re.sub(
            r"\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}", _join_surrogates, text
        )
    if odd := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, odd.start())
        raise SpecError(f"{place(line)}: the control character {odd[0]!r} is not allowed: remove it")
    try:
        nodes = list(yaml.compose_all(text, _Composer))
        too_large = sum(map(size, nodes)) > _MOST_VALUES
        values = [] if too_large else [_value(node, place, 0) for node in nodes]
    except RecursionError:
        too_large = True
    except yaml.MarkedYAMLError as error:
        lines = text.split("\n")
        end = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
        start = error.context_mark.line if error.context_mark else end
        since = f" ({error.context}, from line {start + 1})" if start != end and numbered else ""
        advice = _advice(lines[end], [*lines[start : start + 1], *lines[max(0, end - 2) : end]])
        raise SpecError(f"{place(end)}: {error.problem}{since}{advice}") from None
    if too_large:
        raise SpecError(
            f"{place(0)}: a file may hold {_MOST_VALUES:,} values, nested {_DEEPEST} deep at most"
        )
    first, *others = [value for value in values if value.data is not None] or [Value(None, place(0))]
    if others:
        raise others[0].refusal("a second document starts here: keep one in a file")
    return first


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _value(node: yaml.Node, place: _Place, depth: int) -> Value:
    if depth > _DEEPEST:
        raise RecursionError
    at = place(node.start_mark.line)
    if node.tag not in (None, yaml.resolver.BaseResolver.DEFAULT_SCALAR_TAG):
        raise SpecError(f"{at}: tags such as {node.tag} are not read: put text that starts with ! in quotes")
    if not isinstance(node, yaml.ScalarNode):
        children = [_value(child, place, depth + 1) for child in _children(node)]
        return Value(_mapping(children) if isinstance(node, yaml.MappingNode) else children, at)
    text = filled(node.value, at)
    if node.style or node.tag:
        return Value(text, at, text)
    if re.search(f"^{_ODD_SPACE}|{_ODD_SPACE}$", node.value):
        raise SpecError(f"{at}: {node.value!r:.60} has a space that is not a plain one: type it again")
    return scalar(text, at)


def _mapping(children: list[Value]) -> dict[str, Value]:
    own: dict[str, Value] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if isinstance(key.data, list | dict):
            raise key.refusal("a key must be text: put a value that starts with { in quotes")
        if key.text in own:
            raise key.refusal(f"{key.text!r} is given twice, first at {own[key.text].place}: keep one")
        own[key.text] = Value(
            value.data, key.place, value.text, type(key.data) is int and "e" not in key.text.lower()
        )
    if (merged := own.pop("<<", None)) is None:
        return own
    for base in merged.data if isinstance(merged.data, list) else [merged]:
        if not isinstance(base.data, dict):
            raise merged.refusal("<< takes a mapping, or a list of mappings")
        own = base.data | own
    return own


def _advice(line: str, earlier: list[str]) -> str:
    """The usual cause of a syntax error on `line`. The parser notices some causes a line or two late."""
    nearby = "\n".join(text[:1000] for text in [line, *earlier])
    for pattern, advice in (
        (r"\A[ -]*\t", "Indent with spaces, not tabs"),
        (r"\A```", "Remove the Markdown fence"),
        (_ODD_SPACE, "This line or one just before has a space that is not a plain one: type it again"),
        (r"\A.*[\[{].*\$\{", "Inside brackets or braces, put a value with ${...} in quotes"),
        (r"^\s*//", "A comment starts with #"),
        (r'\A.*"[^"\n]*\\', "Put text with backslashes in single quotes"),
        (r"\A.*([:,\[-] *[*@%`]|: +[^\s{\[\"'].*: )", "Put the value in quotes"),
    ):
        if re.search(pattern, nearby, re.MULTILINE):
            return f". {advice}"
    return ""


def _join_surrogates(escape: re.Match[str]) -> str:
    """JSON escapes an emoji as two halves, and YAML as one."""
    return escape[0] if len(escape[0]) == 2 else ascii(json.loads(f'"{escape[0]}"'))[1:-1]
