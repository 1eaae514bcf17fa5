"""A model's chat template: a conversation as text, and where in that text the assistant speaks.

Templates are rendered with the settings and helpers that transformers gives them. Few mark the assistant's text with
`{% generation %}`. For the others, it is what the template's loop puts out while it is at an assistant's message, less
the header that prompts the model to answer.
"""

from __future__ import annotations

import datetime
import itertools
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

Message = Mapping[str, Any]
Span = tuple[int, int]
_RECORDER = "curator_exec_recorder"


class _Recorder:
    """Collects a template's output. The template calls it, to note how long the output is at that point."""

    def __init__(self) -> None:
        self.length = 0
        self.generated: list[Span] = []
        self.steps: list[tuple[object, int]] = []  # Each item of a loop, and None at the loop's end.

    def generation(self, caller: Callable[[], str]) -> str:
        text = caller()
        self.generated.append((self.length, self.length + len(text)))
        return text

    def step(self, item: object) -> None:
        self.steps.append((item, self.length))

    def turns(self, role: str) -> list[Span]:
        """What a loop put out while it was at a message with this role."""
        return [
            (start, end)
            for (item, start), (_, end) in itertools.pairwise(self.steps)
            if start < end and isinstance(item, Mapping) and item.get("role") == role
        ]


def _call(method: str, *arguments: nodes.Expr) -> nodes.Call:
    function = nodes.Getattr(nodes.Name(_RECORDER, "load"), method, "load")
    return nodes.Call(function, list(arguments), [], None, None)


class _GenerationTag(Extension):
    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(_call("generation"), [], [], body)


class _RecordLoops(NodeTransformer):
    """Makes the outermost loops call `_Recorder.step`."""

    def visit_Macro(self, macro: nodes.Macro) -> nodes.Node:
        return macro

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        if isinstance(loop.target, nodes.Name):
            loop.body.insert(0, nodes.ExprStmt(_call("step", nodes.Name(loop.target.name, "load"))))
        return [loop, nodes.ExprStmt(_call("step", nodes.Const(None)))]


def _shared_length(one: str, other: str) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would sort the keys and escape for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    """A compiled template. `variables` are what it sees beside the conversation, such as `bos_token`."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        tree = environment.parse(source)
        self._has_tags = any(name.name == _RECORDER for name in tree.find_all(nodes.Name))
        helpers = {"raise_exception": _raise, "strftime_now": datetime.datetime.now().strftime}
        tree = _RecordLoops().visit(tree).set_lineno(1).set_environment(environment)
        self._template = environment.from_string(tree, {**helpers, "documents": None, **variables})
        self._header = "" if self._has_tags else self._find_header()

    def render(self, messages: Sequence[Message], tools: object = None) -> tuple[str, list[Span]]:
        """The conversation's text, and the start and the end of each part that the assistant says."""
        text, recorder = self._render(messages, tools, prompting=False)
        if self._has_tags:
            return text, recorder.generated
        spans = recorder.turns("assistant")
        if not spans and any(message["role"] == "assistant" for message in messages):
            raise ValueError(
                "the chat template does not show where the assistant speaks. Pass a chat_template that has "
                "{% generation %} and {% endgeneration %} around the assistant's text"
            )
        return text, [(a + _shared_length(self._header, text[a:b]), b) for a, b in spans]

    def _find_header(self) -> str:
        question = [{"role": "user", "content": "?"}]
        text, recorder = self._render(question, None, prompting=False)
        end = max((end for _, end in recorder.turns("user")), default=len(text))
        return self._render(question, None, prompting=True)[0][end:]

    def _render(
        self, messages: Sequence[Message], tools: object, *, prompting: bool
    ) -> tuple[str, _Recorder]:
        recorder, parts = _Recorder(), []
        given = {
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": prompting,
            _RECORDER: recorder,
        }
        for part in self._template.generate(given):
            parts.append(part)
            recorder.length += len(part)
        return "".join(parts), recorder
