"""A tokenizer's special tokens: which one ends a document, and how a text is kept from spelling any."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from curator_exec_stages._base.tokenizer import Tokenizer
from curator_exec_stages._documents import jsontext

# Gives the contents of a JSON file beside `tokenizer.json`, or nothing if it is absent.
Settings = Callable[[str], Mapping[str, Any]]
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")  # Some files call these special, but ordinary text needs them.


def special_tokens(definition: Mapping[str, Any]) -> list[str]:
    """The special tokens of a parsed `tokenizer.json`."""
    added = definition.get("added_tokens") or ()
    return [
        token["content"] for token in added if token.get("special") and not _BYTE.fullmatch(token["content"])
    ]


def named_tokens(settings: Settings) -> dict[str, str]:
    """The tokens to which the model's files give a role, such as `bos_token`."""
    named = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for role, token in settings(file).items():
            text = token.get("content") if isinstance(token, Mapping) else token
            if role.endswith("_token") and isinstance(text, str):
                named[role] = text
    return named


def end_token_id(tokenizer: Tokenizer, settings: Settings) -> int | None:
    """The token that the model's files say ends a text, or else the one that its template puts there."""
    name = named_tokens(settings).get("eos_token")
    if name and (found := tokenizer.library.token_to_id(name)) is not None:
        return int(found)
    (wrapped,), (bare,) = (tokenizer.encode_batch(["a"], special_tokens=add) for add in (True, False))
    if len(wrapped) > len(bare) and wrapped[-1:] != bare[-1:]:
        return wrapped[-1]
    # A list has every token at which generation stops, and does not say which of them ends a document.
    stated = settings("config.json").get("eos_token_id")
    return stated if isinstance(stated, int) else None


def without_spellings(definition: str) -> tuple[str, dict[str, str]]:
    """A `tokenizer.json` whose special tokens keep their ids under names that no text has, and those names.

    The library's own switch is not enough: a Unigram or a word-level model still finds them in its vocabulary.
    """
    parsed, mark = jsontext.decode(definition.encode()), os.urandom(8).hex()
    names = {token: f"<{mark}:{number}>" for number, token in enumerate(special_tokens(parsed))}
    model = parsed["model"]
    for token in parsed.get("added_tokens") or ():
        token["content"] = names.get(token["content"], token["content"])
    if isinstance(model["vocab"], dict):
        for token in names.keys() & model["vocab"].keys():
            model["vocab"][names[token]] = model["vocab"].pop(token)
    else:
        model["vocab"] = [[names.get(token, token), score] for token, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        if not names.keys().isdisjoint(itertools.chain(*pairs, map("".join, pairs))):
            model["merges"] = [pair for pair in pairs if names.keys().isdisjoint([*pair, "".join(pair)])]
    return jsontext.encode(parsed).decode(), names
