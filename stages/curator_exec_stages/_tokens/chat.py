"""Turns conversations into token ids and a loss mask."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._base.tokenizer import Tokenizer
from curator_exec_stages._documents.paths import is_list
from curator_exec_stages._tokens import special
from curator_exec_stages._tokens.chat_template import ChatTemplate, Message

Ids = NDArray[np.int32]


class ChatEncoder:
    """Applies a template and a tokenizer. With `split_special_tokens`, only the template can give a special token."""

    def __init__(self, definition: str, template: ChatTemplate, *, split_special_tokens: bool) -> None:
        self._definition, self._template, self._tokenizer = definition, template, Tokenizer(definition)
        tokens = special.special_tokens(json.loads(definition)) if split_special_tokens else []
        self._spelling = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
        self._mark = os.urandom(8).hex()  # It breaks up a special token that a message spells.

    def encode(self, messages: object, tools: object) -> tuple[Ids, NDArray[np.int8]]:
        """The conversation's ids, and a mask that is 1 on each token which holds some of the assistant's text."""
        parsed = json.loads(tools) if isinstance(tools, str) and tools else tools
        text, spans = self._template.render(self._marked(_checked(messages)), self._marked(parsed) or None)
        tokenizer = self._hidden[0] if self._mark in text else self._tokenizer
        prepare: Callable[[str], str] = self._unmarked if self._mark in text else str

        def ids_before(end: int) -> Ids:
            return tokenizer.encode_flat([prepare(text[:end])], special_tokens=False)[0]

        ids = ids_before(len(text))
        mask = np.zeros(len(ids), np.int8)
        for start, end in spans:
            first, _ = _tokens_in(ids_before(start), ids, tokenizer)
            whole, is_cut = (
                (len(ids), False) if end == len(text) else _tokens_in(ids_before(end), ids, tokenizer)
            )
            mask[first : whole + is_cut] = 1
        return ids, mask

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._spelling.sub(lambda found: found[0][0] + self._mark + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        return list(map(self._marked, value)) if is_list(value) else value

    @functools.cached_property
    def _hidden(self) -> tuple[Tokenizer, dict[str, str]]:
        definition, names = special.without_spellings(self._definition)
        return Tokenizer(definition), names

    def _unmarked(self, text: str) -> str:
        """`text` for the tokenizer in `_hidden`: the template's special tokens under their hidden names."""
        return self._spelling.sub(lambda found: self._hidden[1][found[0]], text).replace(self._mark, "")


def _checked(messages: Any) -> list[Message]:
    """The messages, without the nulls that Parquet fills in. Templates ask whether a message has `tool_calls`."""
    if not is_list(messages):
        raise TypeError(
            f"a conversation is a list of messages, not a value of the type {type(messages).__name__}"
        )
    checked: list[Message] = []
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
            raise TypeError(
                f'message {number} has no "role": each must be an object with "role" and "content"'
            )
        given = {key: value for key, value in message.items() if value is not None}
        if given.keys().isdisjoint(("content", "tool_calls")):
            raise TypeError(f'message {number} has neither "content" nor "tool_calls"')
        checked.append({"role": given["role"], "content": ""} | given)
    return checked


def _tokens_in(prefix: Ids, ids: Ids, tokenizer: Tokenizer) -> tuple[int, bool]:
    """How many of a text's `ids` lie in its start, which alone gives `prefix`, and whether that ends inside the next.

    The library gives no offsets. The two agree but for the last word, where the lengths of the tokens decide.
    """
    shared = min(len(prefix), len(ids))
    differing = np.flatnonzero(prefix[:shared] != ids[:shared])
    count = int(differing[0]) if len(differing) else shared
    if count == len(prefix):
        return count, False
    context = max(count - 1, 0)  # A decoder may strip the space before its first token.

    def length(tokens: Ids) -> int:
        return len(tokenizer.library.decode(tokens[context:].tolist(), skip_special_tokens=False))

    limit = length(prefix)
    while count < len(ids) and length(ids[: count + 1]) <= limit:
        count += 1
    return count, length(ids[:count]) < limit
