"""Reads a chat completion: whether it is whole, what in it is reasoning, and the JSON that it holds."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_WHOLE = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls")
_AT_LIMIT = ("length", "model_length", "max_tokens")
_OPENS, _CLOSES = "<think>", "</think>"
_WIDE_CHARACTER = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]")  # Scripts that put no space between words.
_SMALLEST_CONTEXT = 256


class ChatError(Exception):
    """The server gave no usable reply for one row."""


class Answer(NamedTuple):
    """What one sample gives its row."""

    value: Any
    reasoning: str | None
    truncated: bool


def sample_of(choice: Mapping[str, Any], *, keep_truncated: bool) -> dict[str, Any]:
    """One choice of a completion as the cache keeps it: `content`, `reasoning`, and whether it is `truncated`."""
    message, reason = choice["message"], choice.get("finish_reason")
    content, reasoning = message.get("content"), message.get("reasoning_content") or message.get("reasoning")
    if isinstance(content, list):
        content, reasoning = _text_of(content), reasoning or _text_of(content, "thinking")
    truncated = reason is None or reason in _AT_LIMIT
    if truncated and not keep_truncated:
        raise ChatError(
            "the reply was cut off at the token limit: raise max_tokens, shorten the prompt, "
            'or pass on_truncated="keep"'
            if reason
            else 'the server gave no finish_reason, so the reply may be cut off: on_truncated="keep" accepts it'
        )
    if not truncated:
        if message.get("refusal") or reason not in _WHOLE or not isinstance(content, str | None):
            raise ChatError(f"the server gave no whole reply: {message.get('refusal') or reason}")
        if not has_answer(content or "") and (
            content is None or content.strip() or reasoning or reason == "tool_calls"
        ):
            raise ChatError(f"the reply has {'reasoning, but ' if reasoning or content else ''}no answer")
    return {"content": content or "", "reasoning": _text_of(reasoning) or None, "truncated": truncated}


def has_answer(content: str) -> bool:
    """Whether a reply's text holds more than a thinking block."""
    return bool(split_thinking(content)[0].strip())


def split_thinking(content: str) -> tuple[str, str | None]:
    """The answer in a reply's text, and the thinking before it, which a server without a parser leaves there."""
    thinking, closed, answer = content.partition(_CLOSES)
    # Some chat templates put the opening tag in the prompt, so that the reply has only the closing one.
    if thinking.lstrip().startswith(_OPENS) or (
        closed and _OPENS not in thinking and thinking.endswith("\n")
    ):
        return answer.lstrip(), thinking.strip().removeprefix(_OPENS).strip() or None
    return content, None


def check_prompt_was_read(messages: Sequence[Mapping[str, Any]], usage: Any) -> None:
    """Raise if the server counted fewer tokens than the prompt has words. Ollama cuts a long prompt silently."""
    tokens = usage.get("prompt_tokens") if isinstance(usage, dict) else None
    if not isinstance(tokens, int) or tokens < _SMALLEST_CONTEXT:
        return
    # Chat templates leave out parts of the assistant's earlier turns, and some gateways do not count cached tokens.
    text = " ".join(_text_of(one.get("content")) for one in messages if one.get("role") != "assistant")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    words = len(text.split())
    if not text.isascii():
        words = max(words, len(_WIDE_CHARACTER.findall(text)) // 3)
    if words > tokens + (cached if cached > tokens else 0):
        raise ChatError(
            f"the server cut the prompt: it read {tokens:,} tokens of about {words:,} words. Shorten the prompt, "
            "or raise the server's context length (OLLAMA_CONTEXT_LENGTH for Ollama)"
        )


def _text_of(content: Any, kind: str = "text") -> str:
    """`content` if it is text, or else the text of its parts of this kind."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    return "".join(_text_of(p.get(kind)) for p in content if isinstance(p, dict) and p.get("type") == kind)
