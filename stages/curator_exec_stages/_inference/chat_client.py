"""Sends one request to an OpenAI-compatible server, and sorts out the ways in which it can fail."""

from __future__ import annotations

import asyncio
import enum
import os
import re
import time
import urllib.request
from collections.abc import Mapping
from typing import Any

import aiohttp
from yarl import URL

from curator_exec.toolkit import FatalError, masked
from curator_exec_stages._base.retry_after import retry_after_s
from curator_exec_stages._documents import jsontext

_OPENAI = "https://api.openai.com/v1"
_OPENAI_KEY = "OPENAI_API_KEY"
_OPENAI_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
_CONNECT_WAIT_S = 30
_LONGEST_RETRY_AFTER_S = 600
_MESSAGE_LENGTH = 1000
_FATAL_STATUSES = (401, 402, 404, 405)
_FATAL_CODES = ("model_not_found", "invalid_model", "invalid_api_key", "insufficient_quota")
_BROKEN_OFF = ("abort", "error", "insufficient_system_resource")  # The server's reasons, not the model's.


class Fault(enum.Enum):
    """How a request failed."""

    UNREACHABLE = enum.auto()  # It never came to the server.
    SILENT = enum.auto()  # No reply came in time.
    FAILED = enum.auto()  # A 5xx, a lost connection, or a reply that is no chat completion.
    BUSY = enum.auto()  # A 429.
    REFUSED = enum.auto()  # A 4xx. The same request would be refused again.
    FORBIDDEN = enum.auto()  # A 403, which gateways give both for a bad key and for a flagged prompt.


class RequestError(Exception):
    """A request failed, and another one may succeed. `retry_after_s` is the wait that the server asks for."""

    def __init__(self, message: str, fault: Fault = Fault.FAILED, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.fault, self.retry_after_s = fault, retry_after_s


def server_url(base_url: str | None) -> URL:
    """The server that a stage's `base_url` means in this process."""
    return URL(base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI)


def is_openai(url: URL) -> bool:
    """Whether OpenAI's variables are meant for this server: it is OpenAI, or the one in `OPENAI_BASE_URL`."""
    host = url.host or ""
    named = server_url(None)
    return (url.scheme == "https" and f".{host}".endswith(".api.openai.com")) or (
        (url.scheme, host, url.port) == (named.scheme, named.host, named.port)
    )


class ChatClient:
    """One worker's connections to a server. Make it on the event loop that will use it.

    Attributes:
        reached: Whether the server has ever answered as an API does, if only with an error.
    """

    def __init__(self, url: URL, api_key_env: str | None, reply_wait_s: float) -> None:
        self._variable = api_key_env or (_OPENAI_KEY if is_openai(url) else None)
        self._key = os.environ.get(self._variable or "", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValueError(f"the variable {self._variable} holds characters that no API key has")
        self._headers = {"Content-Type": "application/json"}
        if self._key and not url.user:  # A name and password in the URL take the key's place.
            self._headers["Authorization"] = f"Bearer {self._key}"
        if is_openai(url):
            self._headers |= {h: os.environ[name] for h, name in _OPENAI_HEADERS.items() if os.getenv(name)}
        # aiohttp's own `trust_env` would look the proxy up again, on a thread, for every request.
        proxies = {} if _is_direct(url) else urllib.request.getproxies()
        self._proxy = proxies.get(url.scheme) or proxies.get("all")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(reply_wait_s, sock_connect=_CONNECT_WAIT_S, ceil_threshold=1e9),
        )
        self.reached, self._reply_wait_s = False, reply_wait_s
        self.move_to(url)

    def move_to(self, url: URL) -> None:
        """Send later requests to `url`."""
        self._endpoint = url.with_path(url.raw_path.rstrip("/") + "/chat/completions", encoded=True)
        self._endpoint = self._endpoint.with_query(url.query)
        self._shown_url = masked(url).rstrip("/")

    async def post(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """The server's chat completion for `body`. Raises `FatalError` if no request can succeed."""
        deadline = time.monotonic() + self._reply_wait_s
        try:
            async with self._session.post(
                self._endpoint, data=jsontext.encode(body), headers=self._headers, proxy=self._proxy
            ) as response:
                data = await response.read()
        except aiohttp.ClientConnectorCertificateError as error:
            raise FatalError(self._shown(f"is not trusted: {error.certificate_error}")) from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = getattr(error, "os_error", "the connection timed out")
            raise RequestError(self._shown(f"cannot be reached: {cause}"), Fault.UNREACHABLE) from None
        except (TimeoutError, asyncio.CancelledError) as error:
            # On a busy loop, the worker's `timeout_s` may cancel the call in the moment that it times out here.
            if isinstance(error, asyncio.CancelledError) and time.monotonic() < deadline:
                raise
            message = f"gave no reply in {self._reply_wait_s:.3g} s (timeout_s sets this limit)"
            raise RequestError(self._shown(message), Fault.SILENT) from None
        except aiohttp.ClientError as error:  # Its own text may hold the whole URL.
            raise RequestError(self._shown(f"broke off its reply ({type(error).__name__})")) from None
        return self._completion(response, data)

    async def close(self) -> None:
        """Close the connections."""
        await self._session.close()

    def _completion(self, response: aiohttp.ClientResponse, data: bytes) -> dict[str, Any]:
        try:
            reply = jsontext.decode(data)
        except ValueError:
            reply = None
        text = data[:_MESSAGE_LENGTH].decode(errors="replace").strip()
        reply = reply if isinstance(reply, dict) else {}
        self.reached |= bool(reply) or not text or response.status != 200
        choices = reply.get("choices")
        choices = [one for one in choices if isinstance(one, dict)] if isinstance(choices, list) else []
        error = reply.get("error") or next((one["error"] for one in choices if one.get("error")), None)
        if error or response.status != 200:
            raise self._error(response, error or reply or text)
        reply["choices"] = [one for one in choices if one.get("finish_reason") not in _BROKEN_OFF]
        if choices and not reply["choices"]:
            raise RequestError(self._shown(f"broke off its reply ({choices[0]['finish_reason']})"))
        if not (choices and all(isinstance(one.get("message"), dict) for one in reply["choices"])):
            raise RequestError(self._shown(f"did not answer with a chat completion: {text!r}"))
        return reply

    def _error(self, response: aiohttp.ClientResponse, error: Any) -> Exception:
        error = error if isinstance(error, dict) else {"message": error}
        status, code = response.status, error.get("code")
        if status == 200:  # A gateway that has already sent its headers puts the true status in the body.
            status = int(str(code)) if re.fullmatch(r"[45]\d\d", str(code)) else 500
        said = error.get("message", error) or response.reason
        message = self._shown(f"answered {'with an error' if response.status == 200 else status}: {said}")
        if status in (401, 403):
            message += f" ({self._key_source()})"
        wait_s = retry_after_s(response.headers)
        if status in _FATAL_STATUSES or code in _FATAL_CODES or error.get("param") == "model":
            return FatalError(message)
        if wait_s is not None and wait_s > _LONGEST_RETRY_AFTER_S:
            return FatalError(f"{message} (it asks for a wait of {wait_s:.0f} s: resume the run then)")
        if status == 429:  # OpenAI also gives it to a prompt that is larger than a whole minute's allowance.
            fault = Fault.REFUSED if str(said).startswith("Request too large") else Fault.BUSY
        elif status >= 500 or status in (408, 409):
            fault = Fault.FAILED
        else:
            fault = Fault.FORBIDDEN if status == 403 else Fault.REFUSED
        return RequestError(message, fault, wait_s)

    def _key_source(self) -> str:
        if self._variable is None:
            return "no key was sent: name the variable that holds one in api_key_env"
        if self._key:
            return f"the key was read from {self._variable}"
        return f"the key is missing: set {self._variable} on the workers"

    def _shown(self, text: str) -> str:
        """A message about the server, without the key, which some servers repeat in their errors."""
        return f"{self._shown_url} {text.replace(self._key, '***') if self._key else text}"[:_MESSAGE_LENGTH]


def _is_direct(url: URL) -> bool:
    return url.host in ("127.0.0.1", "localhost", "::1") or bool(urllib.request.proxy_bypass(url.host or ""))
