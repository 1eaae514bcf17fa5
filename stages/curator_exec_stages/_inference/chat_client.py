"""Talks to an OpenAI-compatible server, and decides what each of its errors means for the run."""

from __future__ import annotations

import os
import random
from collections.abc import Mapping
from typing import Any

import openai

from curator_exec.toolkit import FatalError, RetryLaterError, masked
from curator_exec_stages._base.retry_after import retry_after_s
from curator_exec_stages._documents import jsontext
from curator_exec_stages._inference.row_stage import RowCall

_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.25, 30
_LONGEST_RETRY_AFTER_S = 600
_CONNECT_WAIT_S, _REPLY_WAIT_S = 30, 600
_MOST_CONNECTIONS = 65_535
_MESSAGE_LENGTH = 1000
_KEY_STATUSES = (401, 403)
_FATAL_STATUSES = (*_KEY_STATUSES, 402, 404, 405)
_FATAL_CODES = ("model_not_found", "invalid_model", "invalid_api_key", "insufficient_quota")
_PASSING_STATUSES = (408, 409, 429)


class ChatError(Exception):
    """The server gave no usable reply for one row."""


class ChatClient:
    """One worker's connections. It makes one request per call; the worker does the waiting and repeating."""

    def __init__(
        self, base_url: str | None, api_key_env: str, server_retries: int, reply_wait_s: float | None
    ) -> None:
        self._variable, self._server_retries = api_key_env, server_retries
        self._key = os.environ.get(api_key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValueError(f"the variable {api_key_env} holds characters that no API key has")
        # The library's default transport takes more CPU for each request, and allows only 1,000 connections.
        limits = type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=_MOST_CONNECTIONS)
        self._client = openai.AsyncOpenAI(
            base_url=base_url,
            api_key=self._key or "none",  # The library insists on a key, which a local server does not need.
            max_retries=0,
            timeout=openai.Timeout(reply_wait_s or _REPLY_WAIT_S, connect=_CONNECT_WAIT_S),
            http_client=openai.DefaultAioHttpClient(limits=limits),
        )
        # Headers that only describe this machine are half of all, and each costs CPU in every request.
        unsent: dict[str, Any] = {
            name: openai.omit for name in self._client.default_headers if name.startswith("X-Stainless-")
        }
        self._client = self._client.with_options(default_headers=unsent)
        self.url = masked(self._client.base_url).rstrip("/")
        self._answers = 0
        self._reached = False

    async def complete(self, body: Mapping[str, Any], call: RowCall) -> Mapping[str, Any]:
        """The first choice of the server's reply to `body`."""
        call.count("requests")
        try:
            # `chat.completions.create` would cost several times the CPU, to convert both ways to its own types.
            data = await self._client.post("/chat/completions", body=body, cast_to=bytes)
        except openai.APIStatusError as error:
            self._reached = True
            raise self._refusal(error, call) from None
        except openai.APIConnectionError as error:
            message = self._shown(f"no answer from {self.url}: {error.__cause__ or error!r}")
            raise self._try_again(message, call, None) from None
        self._reached, self._answers = True, self._answers + 1
        try:
            reply = jsontext.decode(data)
            for name in ("prompt_tokens", "completion_tokens"):
                call.count(name, (reply.get("usage") or {}).get(name) or 0)
            choice = reply["choices"][0]
            return {"finish_reason": choice.get("finish_reason"), **choice["message"]}
        except (ValueError, LookupError, TypeError, AttributeError):
            text = data.decode(errors="replace")
            raise ChatError(
                self._shown(f"{self.url} did not answer with a chat completion: {text}")
            ) from None

    async def close(self) -> None:
        """Close the connections."""
        await self._client.close()

    def _refusal(self, error: openai.APIStatusError, call: RowCall) -> Exception:
        status, body = error.status_code, error.body
        said = body.get("message", body) if isinstance(body, Mapping) else body
        message = self._shown(f"{self.url} answered {status}: {said or error.response.reason_phrase}")
        if status in _KEY_STATUSES:
            state = "was read from" if self._key else "is missing: on the workers, set"
            return FatalError(f"{message} (the key {state} {self._variable})")
        if status in _FATAL_STATUSES or error.code in _FATAL_CODES or error.param == "model":
            return FatalError(message)
        if status < 500 and status not in _PASSING_STATUSES:
            return ChatError(message)
        if status == 429 and self._answers > call.answers_seen:  # Others get through: it is only busy.
            call.refusals, call.answers_seen = min(call.refusals, self._server_retries // 2), self._answers
        return self._try_again(message, call, retry_after_s(error.response.headers))

    def _try_again(self, message: str, call: RowCall, asked_s: float | None) -> Exception:
        if asked_s is not None and asked_s > _LONGEST_RETRY_AFTER_S:
            return FatalError(f"{message} (it asks for a wait of {asked_s:.0f} s: resume the run then)")
        if call.refusals >= self._server_retries:
            attempts, call.refusals = call.metrics["requests"], 0
            return (ChatError if self._reached else FatalError)(f"{message} (after {attempts} requests)")
        wait_s = min(_FIRST_WAIT_S * 2 ** min(call.refusals, 30), _LONGEST_WAIT_S)
        call.refusals += 1
        # The random part keeps calls that were refused together from coming back together.
        return RetryLaterError((wait_s if asked_s is None else asked_s) + random.uniform(0, wait_s / 2))

    def _shown(self, text: str) -> str:
        """Some servers repeat the key in their errors."""
        return (text.replace(self._key, "***") if self._key else text)[:_MESSAGE_LENGTH]
