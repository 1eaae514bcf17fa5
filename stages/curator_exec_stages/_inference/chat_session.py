"""Tells a row's fault from the server's, and decides when a request is sent again.

A row is blamed for a server's error only when the server answers another request right before and right after it. If no
other row shows that, a short prompt of our own does: the probe. When the probe fails too, the server is down. Rows
then wait for it, and in the end the run stops.

Requests that fail together may fail because of each other. They lower the concurrency, and a row that has never failed
by itself gets a trial: one request with no other in flight.
"""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Mapping
from typing import Any

import attrs
from loguru import logger

from curator_exec.toolkit import FatalError, RetryLaterError
from curator_exec_stages._inference.chat_client import ChatClient, Fault, RequestError
from curator_exec_stages._inference.chat_reply import Answer, ChatError
from curator_exec_stages._inference.concurrency import AdaptiveLimit, Flight
from curator_exec_stages._inference.model_server import ModelServer
from curator_exec_stages._inference.row_stage import RowCall

_FIRST_WAIT_S, _LONGEST_WAIT_S, _LONGEST_PROBE_WAIT_S = 0.25, 30, 5
# By default, for each of `server_retries`. A server that was never reached is more likely a mistyped one.
_SERVER_WAIT_S, _FIRST_CONTACT_WAIT_S = 60, 15
_REFUSALS_BEFORE_PROBE = 4
_LEAST_BLAMED_TO_STOP = 32
# Some servers refuse a request for JSON unless the prompt has that word.
_PROBE = [{"role": "user", "content": "Reply with an empty JSON object."}]
_REFUSALS = (Fault.REFUSED, Fault.FORBIDDEN)


@attrs.define
class ChatCall(RowCall):
    """One row's requests.

    Attributes:
        body: The request, as the user's arguments spell it.
        samples: The replies that the row has so far, as the cache keeps them.
        answers: What those of the samples that the stage can use give the row.
        flight: The turn of its latest request.
        error, failed_at: Its last failure, until that has been judged, and when it came.
        failures: How many of `server_retries` it has spent. A 429 spends none.
        waits: How often it has waited, which sets the length of the next wait.
        outages: How often the server went down while the row was asking.
        trials: Above 0, the row's requests go alone, and this is the number of the current one.
        without: The optional features that the row no longer asks for, as the server may not know them.
    """

    body: dict[str, Any] | None = None
    samples: list[Any] = attrs.field(factory=list)
    answers: list[Answer] = attrs.field(factory=list)
    flight: Flight | None = None
    error: RequestError | None = None
    failed_at: float = 0
    failures: int = 0
    waits: int = 0
    outages: int = 0
    trials: int = 0
    without: frozenset[str] = frozenset()


class ChatSession:
    """All of one worker's requests. Each attempt at a row is `judge`, `admit` and `send`, in that order."""

    def __init__(
        self,
        client: ChatClient,
        server: ModelServer | None,
        *,
        retries: int,
        wait_s: float | None,
        repeat_silent: bool,
        strict: bool,
    ) -> None:
        self._client, self._server, self._limit = client, server, AdaptiveLimit()
        self._retries, self._wait_s = retries, wait_s
        self._repeat_silent, self._strict = repeat_silent, strict
        self._probing = asyncio.Lock()
        self._up_at = 0.0  # When the latest request that got through was sent.
        self._failed_at = self._down_at = 0.0  # When a row's request, and a probe, last failed.
        self._failing_since: float | None = None
        self._refused = self._blamed = 0  # Rows, since the last one that was answered.
        self._accepted: set[str] = set()
        self._unknown: frozenset[str] = frozenset()

    def row_answered(self) -> None:
        """Record that a row has its answer, from the server or from the cache."""
        self._refused = self._blamed = 0

    async def judge(self, call: ChatCall) -> None:
        """Raise if the row's last failure was its own fault and is final. Wait if the server is down."""
        error, call.error = call.error, None
        if error is None or call.flight is None:
            return
        if error.fault in _REFUSALS:
            await self._wait_until_up(call, call.failed_at, refusal=error)
            raise ChatError(str(error))
        silent = error.fault is Fault.SILENT
        if call.failures < self._retries and not (silent or call.trials):
            return
        was_down = await self._wait_until_up(call, call.failed_at)
        by_itself = not call.flight.together and error.fault is not Fault.UNREACHABLE
        if call.trials:
            if by_itself and (not was_down or call.trials > 1):
                raise self._blame(call, error)
            call.trials += by_itself
        elif was_down:
            call.failures, call.waits, call.outages = 0, 0, call.outages + 1
            call.trials = int(call.outages > 1)  # The row may be what takes the server down.
        elif call.failures > self._retries or (silent and not self._repeat_silent):
            if by_itself:
                raise self._blame(call, error)
            call.trials = 1

    async def admit(self, call: ChatCall) -> None:
        """Wait until the row's request may go. `send` must follow."""
        call.flight = await self._limit.acquire(alone=call.trials > 0)
        await self._revive(call)
        if call.trials:
            await self._wait_until_up(call, self._failed_at)

    async def send(self, call: ChatCall, body: dict[str, Any]) -> dict[str, Any]:
        """The server's reply. Raises `RetryLaterError` if the row is to make another attempt."""
        assert call.flight is not None
        call.count("requests")
        call.without |= self._unknown
        body, features = self._as_sent(body, call.without)
        try:
            reply = await self._post(call, body)
        except RequestError as error:
            if error.fault in _REFUSALS:
                raise self._after_refusal(call, error, features) from None
            if error.fault is not Fault.UNREACHABLE:
                self._limit.failed(call.flight)
            raise self._after_failure(call, error) from None
        else:
            self._limit.succeeded(call.flight)
        finally:
            self._limit.release()
        self._accepted |= features
        self._unknown |= call.without - self._accepted
        self._failing_since, call.failures, call.waits, call.trials = None, 0, 0, 0
        self.row_answered()
        return reply

    async def _post(self, call: ChatCall, body: Mapping[str, Any]) -> dict[str, Any]:
        sent_at = time.monotonic()
        reply = await self._client.post(body)
        self._up_at = max(self._up_at, sent_at)
        if isinstance(usage := reply.get("usage"), dict):
            for name in ("prompt_tokens", "completion_tokens"):
                call.count(name, amount if isinstance(amount := usage.get(name), int) else 0)
        return reply

    def _as_sent(self, body: dict[str, Any], without: frozenset[str]) -> tuple[dict[str, Any], set[str]]:
        """`body` as it goes to this server, and the features in it that not every server knows."""
        body, features = dict(body), {"max_tokens", "n"} & body.keys()
        if "max_tokens" in features & without:
            body["max_completion_tokens"] = body.pop("max_tokens")
        if "n" in features & without:
            del body["n"]
        if self._strict and "strict" not in without:
            shape = body["response_format"]
            body["response_format"] = {**shape, "json_schema": {**shape["json_schema"], "strict": True}}
            features.add("strict")
        return body, features - without

    def _after_refusal(self, call: ChatCall, error: RequestError, features: set[str]) -> Exception:
        self._failing_since = None
        if error.fault is Fault.REFUSED:
            suspects = ["max_tokens"] if "max_completion_tokens" in str(error) else ["n", "strict"]
            for feature in suspects:
                if feature in features - self._accepted:
                    call.without |= {feature}
                    return RetryLaterError(0)
            self._refused += 1
            if self._refused < _REFUSALS_BEFORE_PROBE:
                return ChatError(str(error))
        call.error, call.failed_at = error, time.monotonic()
        return RetryLaterError(0)

    def _after_failure(self, call: ChatCall, error: RequestError) -> Exception:
        self._failed_at = call.failed_at = time.monotonic()
        self._failing_since = self._failing_since or self._failed_at
        if error.fault is Fault.BUSY:
            self._stop_if_overdue(error)
        else:
            call.error, call.failures = error, call.failures + 1
        call.waits += 1
        # After the last repeat comes a verdict, for which the row need not wait long.
        waits = 1 if call.error and call.failures > self._retries else call.waits
        return RetryLaterError(_backoff_s(waits, _LONGEST_WAIT_S, error))

    def _blame(self, call: ChatCall, error: RequestError) -> Exception:
        self._failing_since, self._blamed = None, self._blamed + 1
        if self._blamed > max(_LEAST_BLAMED_TO_STOP, 2 * self._limit.peak):
            return FatalError(f"{error} (it answers a short prompt, but failed {self._blamed} rows in turn)")
        call.failures = call.waits = call.outages = call.trials = 0
        return ChatError(
            f"{error} (it answers other requests, but not this one in {call.metrics['requests']} tries)"
        )

    async def _wait_until_up(self, call: ChatCall, since: float, refusal: RequestError | None = None) -> bool:
        """Wait until a request that was sent after `since` has got through. Says whether the server was down.

        With `refusal`, the run stops if the server refuses the probe too.
        """
        assert call.body is not None
        probe, _ = self._as_sent({**call.body, "messages": _PROBE}, call.without | self._unknown)
        async with self._probing:
            waits = 0
            while self._up_at < since:
                await self._revive(call)
                call.count("probes")
                try:
                    await self._post(call, probe)
                except RequestError as error:
                    if error.fault in _REFUSALS:
                        if refusal or error.fault is Fault.FORBIDDEN:
                            raise FatalError(f"{error} (it refuses a short, harmless prompt too)") from None
                        break
                    self._down_at, waits = time.monotonic(), waits + 1
                    self._failing_since = self._failing_since or self._down_at
                    self._stop_if_overdue(error)
                    if waits == 1:
                        logger.warning("{}. Waiting up to {:g} s for it.", error, self._patience_s())
                    await asyncio.sleep(_backoff_s(waits, _LONGEST_PROBE_WAIT_S, error))
        return self._down_at > since

    async def _revive(self, call: ChatCall) -> None:
        if self._server and await self._server.restart_if_dead():
            call.count("server_restarts")
            self._client.move_to(self._server.url)

    def _patience_s(self) -> float:
        if self._wait_s is not None:
            return self._wait_s
        return self._retries * (_SERVER_WAIT_S if self._client.reached else _FIRST_CONTACT_WAIT_S)

    def _stop_if_overdue(self, error: RequestError) -> None:
        if self._failing_since and (waited_s := time.monotonic() - self._failing_since) >= self._patience_s():
            raise FatalError(
                f"{error} (no row has got through for {waited_s:.0f} s: check the server and run again, "
                "or raise server_wait_s)"
            ) from None


def _backoff_s(waits: int, longest_s: float, error: RequestError) -> float:
    wait_s: float = min(_FIRST_WAIT_S * 2 ** min(waits - 1, 30), longest_s)
    # The random part keeps requests that failed together from coming back together.
    return (wait_s if error.retry_after_s is None else error.retry_after_s) + random.uniform(0, wait_s / 2)
