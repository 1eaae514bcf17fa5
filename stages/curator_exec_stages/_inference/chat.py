"""The stage that asks an LLM about each row."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import hashlib
import json
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from curator_exec import PathUse, RunInfo, SpecError, WorkerInfo
from curator_exec.toolkit import RetryLaterError, checks, file_digest, is_async, masked
from curator_exec_stages._base.fields import note_fields, refuse_overwrite, require_fields
from curator_exec_stages._base.options import function_named
from curator_exec_stages._documents import jsontext
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._documents.paths import is_list
from curator_exec_stages._extras import require
from curator_exec_stages._inference import chat_reply
from curator_exec_stages._inference.cache import CacheCalls
from curator_exec_stages._inference.chat_reply import Answer, ChatError, split_thinking
from curator_exec_stages._inference.row_stage import RowCall, RowStage
from curator_exec_stages._inference.template import Template

if TYPE_CHECKING:
    from curator_exec_stages._inference.chat_schema import ReplySchema
    from curator_exec_stages._inference.chat_session import ChatCall

_FUNCTION_NAME = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")
_OWN_MEMBERS = {"model", "messages", "stream", "n"}
_REPLY_WAIT_S = 600
_NO_EFFECT_ON_RESULTS = ("api_key_env", "server_retries", "server_wait_s", "optional_field", "overwrite")
_RULES = {
    "prompt": checks.Rule(
        lambda v: checks.TEXT.test(v) or (callable(v) and not is_async(v)),
        'a template such as "Rate: {text}", or a plain function that returns messages',
    ),
    "model": checks.TEXT,
    "output_field": checks.TEXT,
    "reasoning_field": checks.optional(checks.TEXT),
    "schema": checks.optional(
        checks.Rule(
            lambda v: isinstance(v, Mapping) or hasattr(v, "model_json_schema"),
            "a JSON Schema as a mapping, a pydantic model",
        )
    ),
    "system": checks.optional(checks.TEXT),
    "n": checks.whole(1),
    "max_tokens": checks.optional(checks.whole(1)),
    "temperature": checks.optional(checks.number(0)),
    "on_truncated": checks.one_of("fail", "keep"),
    "extra_body": checks.optional(
        checks.Rule(
            lambda v: isinstance(v, Mapping) and _OWN_MEMBERS.isdisjoint(v),
            f"a mapping without the keys {', '.join(sorted(_OWN_MEMBERS))}",
        )
    ),
    "server_retries": checks.whole(0),
    "server_wait_s": checks.optional(checks.number(0, infinite=True)),
    "optional_field": checks.FLAG,
    "overwrite": checks.FLAG,
}


@dataclasses.dataclass(eq=False)
class ChatStage(RowStage):
    """Adds a chat completion to each row, from an OpenAI-compatible server.

    It needs the `chat` extra. `concurrency`, `rate_limit`, `retries`, `timeout_s` and `on_error` count per row.

    A row fails if the server refuses its request alone, or if the reply is not known to be whole: it was cut off,
    filtered, holds only reasoning, breaks the schema, or answers a prompt that the server shortened. Such a reply is
    not cached. When no request gets through, rows wait for `server_wait_s`, and then the run stops whatever
    `on_error` says. A refused key, model or quota stops it at once. When requests fail only together, fewer are sent
    at a time.

    The metrics are `requests`, `prompt_tokens`, `completion_tokens`, `cache_hits`, `no_prompt`, `truncated`,
    `server_restarts`, and `probes`: short requests of the stage's own, which tell whether the server is up.

    Args:
        prompt: A template over the row, as in "Rate: {text}", or a function of the row that returns a list of
            messages or one user message as text. In YAML, a function is "module:function". A template has the syntax
            of `str.format`, with field paths as names; lists and objects are put in as JSON. If a field is null,
            or the function returns None, no request is made, the output is null, and `no_prompt` counts the row.
        model: The server's name for the model.
        base_url: The server, as in "http://localhost:8000/v1". By default `OPENAI_BASE_URL`, or else OpenAI. A
            query, such as Azure's "?api-version=...", is sent with each request.
        server: In place of `base_url`, a command that each worker runs to get a server of its own, as in
            `["vllm", "serve", MODEL, "--port", "{port}"]`. It gets the worker's devices and a free port on loopback,
            has 30 minutes to become healthy, is started again if it dies, and ends with the worker.
        output_field: The field for the reply.
        reasoning_field: A field for the model's reasoning, or null where it gave none. A `<think>` block moves
            there from the reply.
        schema: A JSON Schema or a pydantic model. The reply must match it, and is stored parsed. The JSON may follow
            a thinking block, or be in a code fence. The schema is sent as `strict` if its objects are all closed and
            require all of their properties.
        cache_dir: A folder or URL that keeps each reply, by the server and the whole request, but not the key.
            With a cache, or at `temperature=0`, equal requests in flight are paid for once. Otherwise each row
            gets a sample of its own.
        system: A system message to put first. It is a template, like `prompt`.
        n: How many samples each row gets. Above 1, the output and the reasoning are lists. A server that gives
            fewer is asked for the rest, with a `seed` in `extra_body` raised so that they differ.
        max_tokens: The longest reply. It is sent as `max_completion_tokens` to a model that asks for that name.
        temperature: Sent if given.
        on_truncated: Whether a reply that ends at the token limit, or has no `finish_reason`, makes its row "fail",
            or is one to "keep". The metric `truncated` counts those that are kept.
        extra_body: More members of the request, such as `{"seed": 1}`.
        api_key_env: The environment variable that holds the key on the workers. By default `OPENAI_API_KEY` for
            OpenAI and for the server in `OPENAI_BASE_URL`, and no key for any other server.
        server_retries: How often a row's request is repeated after a 5xx or a lost connection, while the server
            answers other requests. These repeats are apart from `retries`.
        server_wait_s: How long to wait while no request gets through, before the run stops. By default a minute for
            each of `server_retries`, and a quarter of that for a server that has never answered.
        optional_field: Whether whole files may lack a field that a template names. Their rows then fail one by one.
        overwrite: Whether the outputs may replace values that rows already have.
    """

    prompt: str | Callable[[dict[str, Any]], Any]
    _: dataclasses.KW_ONLY
    model: str
    base_url: str | None = None
    server: Sequence[str | int | float | os.PathLike[str]] | None = None
    output_field: str = "response"
    reasoning_field: str | None = None
    schema: Any = None
    cache_dir: str | os.PathLike[str] | None = None
    system: str | None = None
    n: int = 1
    max_tokens: int | None = None
    temperature: float | None = None
    on_truncated: Literal["fail", "keep"] = "fail"
    extra_body: Mapping[str, Any] | None = None
    api_key_env: str | None = None
    server_retries: int = 6
    server_wait_s: float | None = None
    optional_field: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.prompt, str) and _FUNCTION_NAME.fullmatch(self.prompt):
            self.prompt = function_named(type(self).__name__, "prompt", self.prompt)
        super().__post_init__()
        self._prompt, self._system = _template("prompt", self.prompt), _template("system", self.system)
        self._command = list(map(str, self.server or ()))
        self._json_schema = (
            self.schema.model_json_schema() if hasattr(self.schema, "model_json_schema") else self.schema
        )
        options: dict[str, Any] = {"max_tokens": self.max_tokens, "temperature": self.temperature}
        if self.schema is not None:
            described = {"name": "response", "schema": self._json_schema}
            options["response_format"] = {"type": "json_schema", "json_schema": described}
        options = {name: value for name, value in options.items() if value is not None}
        try:
            self._options = json.loads(json.dumps({**options, **(self.extra_body or {})}, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise SpecError(f"ChatStage: schema and extra_body must be JSON: {error}") from None

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from checks.attribute_problems(self, **_RULES)
        if self.base_url is not None and not re.match(r"https?://[^/]", str(self.base_url)):
            yield f'base_url={masked(self.base_url)!r}: use a URL such as "http://localhost:8000/v1", or None'
        if not (self.api_key_env is None or str(self.api_key_env).isidentifier()):
            yield "api_key_env: use the name of an environment variable, not the key itself"
        if self.reasoning_field == self.output_field:
            yield f"reasoning_field={self.reasoning_field!r} would overwrite output_field: use another name"
        if self.server is not None and self.base_url is not None:
            yield "server and base_url both say where requests go: use one of them"
        if self.server is not None and not (
            isinstance(self.server, list | tuple)
            and all(isinstance(word, str | int | float | os.PathLike) for word in self.server)
            and any("{port}" in str(word) for word in self.server)
        ):  # The command may hold a key, so it is not shown.
            yield 'server: use a list of words with "{port}", such as ["vllm", "serve", MODEL, "--port", "{port}"]'

    def params(self) -> Mapping[str, Any]:
        params = {
            name: value for name, value in super().params().items() if name not in _NO_EFFECT_ON_RESULTS
        }
        base_url, server = self.base_url and _identity_of(self.base_url), self._command or None
        if not (base_url or server):
            params["OPENAI_BASE_URL"] = _identity_of(
                {**os.environ, **(self.env or {})}.get("OPENAI_BASE_URL", "")
            )
        return {**params, "schema": self._json_schema, "base_url": base_url, "server": server}

    def inputs(self) -> Sequence[str]:
        templates = filter(None, (self._system, self._prompt))
        return tuple(dict.fromkeys(field for template in templates for field in template.fields))

    def outputs(self) -> Sequence[str]:
        return (self.output_field, *filter(None, [self.reasoning_field]))

    def declared_paths(self) -> Iterable[PathUse]:
        from curator_exec_stages._inference.model_server import model_paths

        yield from super().declared_paths()
        yield from (PathUse(path, "input", argument="server") for path in model_paths(self._command))

    def preflight(self) -> None:
        require(self, "chat", "aiohttp", *(() if self.schema is None else ("jsonschema",)))
        self._reply_schema()

    def after_run(self, run: RunInfo) -> None:
        require_fields(run)

    async def setup(self, worker: WorkerInfo) -> None:
        from curator_exec_stages._inference.chat_client import ChatClient, server_url
        from curator_exec_stages._inference.chat_session import ChatSession
        from curator_exec_stages._inference.model_server import ModelServer, model_paths

        self._schema = self._reply_schema()
        self._asking: dict[str, asyncio.Future[list[Any]]] = {}
        self._cache_calls = CacheCalls.of(self._cache)
        server = ModelServer(self._command) if self._command else None
        if server:
            models = map(file_digest, model_paths(self._command) if self._cache else ())
            self._answerer: object = [*self._command, *models]
        else:
            self._answerer = _identity_of(str(server_url(self.base_url))).rstrip("/")
        # The client gives up just before the worker would, which cannot tell a slow row from a silent server.
        reply_wait_s = max(0.95 * self.timeout_s, self.timeout_s - 1) if self.timeout_s else _REPLY_WAIT_S
        async with contextlib.AsyncExitStack() as stack:
            if server:
                stack.push_async_callback(server.stop)
                await server.start()
            url = server.url if server else server_url(self.base_url)
            client = ChatClient(url, self.api_key_env, reply_wait_s)
            stack.push_async_callback(client.close)
            self._opened = stack.pop_all()
        is_strict = self._schema is not None and self._schema.is_strict
        self._session = ChatSession(
            client,
            server,
            retries=self.server_retries,
            wait_s=self.server_wait_s,
            repeat_silent=not self.timeout_s,
            strict=is_strict and "response_format" not in (self.extra_body or {}),
        )

    async def teardown(self) -> None:
        await self._opened.aclose()

    def _reply_schema(self) -> ReplySchema | None:
        if self.schema is None:
            return None
        from curator_exec_stages._inference.chat_schema import ReplySchema

        return ReplySchema(self._json_schema, None if isinstance(self.schema, Mapping) else self.schema)

    def _is_async(self) -> bool:
        return True

    def split_rows(self, task: Any) -> list[Any]:
        from curator_exec_stages._inference.chat_session import ChatCall

        calls = [ChatCall(call.row) for call in super().split_rows(task)]
        note_fields(task, *self.inputs(), optional=self.optional_field)
        refuse_overwrite(task, self.outputs(), overwrite=self.overwrite)
        return calls

    async def cached_outputs(self, row: ChatCall) -> list[Any] | None:
        """All the waiting happens here, where it counts against neither `timeout_s` nor `rate_limit`."""
        if row.body is None:
            if (messages := self._messages(row.row)) is None:
                row.count("no_prompt")
                return [(None, None)]
            row.body = {"model": self.model, "messages": messages, **self._options}
            if self._cache or self._options.get("temperature") == 0:  # Otherwise equal rows are samples.
                row.request = json.dumps([self._answerer, row.body], default=_plain)
        await self._session.judge(row)
        if row.request and await self._recall(row):
            row.count("cache_hits")
            self._session.row_answered()
            return self._outputs(row)
        await self._session.admit(row)
        return None

    async def call_row(self, row: ChatCall) -> list[Any]:
        try:
            problem = await self._ask(row)
        finally:
            self._end_asking(row)
        if len(row.answers) < self.n:
            raise problem or RetryLaterError(0)  # Without a problem, the server gave fewer than `n`.
        return self._outputs(row)

    async def _recall(self, call: ChatCall) -> bool:
        """Whether an equal request in flight, or the cache, has all the row's samples. If not, equal rows wait."""
        while call.request in self._asking:
            if self._adopt(call, await asyncio.shield(self._asking[call.request])):
                return True
        self._asking[call.request] = asyncio.get_running_loop().create_future()
        must_ask = False
        try:
            look_up = RowCall({}, call.request)  # An entry counts as the row's hit only if it is usable.
            stored = await self._cache_calls.run(self._cached, look_up) if self._cache else None
            must_ask = not self._adopt(call, stored or [])
        finally:
            if not must_ask:
                self._end_asking(call)
        return not must_ask

    def _end_asking(self, call: ChatCall) -> None:
        if call.request:
            self._asking.pop(call.request).set_result(call.samples)

    def _adopt(self, call: ChatCall, samples: list[Any]) -> bool:
        """Take `samples` as the row's own, unless it has more. Says whether it now has enough that are usable."""
        if samples and len(samples) >= len(call.samples):
            call.samples, call.answers = samples, []
            for sample in samples:
                with contextlib.suppress(ChatError):
                    call.answers.append(self._answer(sample))
        return len(call.answers) >= self.n

    async def _ask(self, call: ChatCall) -> ChatError | None:
        """Make one request for the samples that the row lacks, and store those that are good."""
        assert call.body is not None
        body, problem, earlier = dict(call.body), None, call.samples
        if (missing := self.n - len(call.answers)) > 1:
            body["n"] = missing
        if call.answers and isinstance(body.get("seed"), int) and body["seed"] >= 0:
            body["seed"] += len(earlier)
        reply = await self._session.send(call, body)
        chat_reply.check_prompt_was_read(body["messages"], reply.get("usage"))
        for choice in reply["choices"]:
            try:
                sample = chat_reply.sample_of(choice, keep_truncated=self.on_truncated == "keep")
                call.answers.append(self._answer(sample))
                call.samples = [*call.samples, sample]
            except ChatError as error:
                problem = error
        if self._cache and call.samples is not earlier:
            stored = await self._cache_calls.run(self._stored, call, call.samples, replace=bool(earlier))
            if stored != call.samples:  # Another worker's answer came first, and it stands.
                self._adopt(call, [*stored, *call.samples])
        return problem

    def _messages(self, row: dict[str, Any]) -> list[Any] | None:
        render: Any = self._prompt.render if self._prompt else self.prompt
        system = self._system and self._system.render(row)
        if (made := render(row)) is None or (self._system and system is None):
            return None
        messages = [{"role": "user", "content": made}] if isinstance(made, str) else made
        if not (is_list(messages) and len(messages) and all(isinstance(m, dict) for m in messages)):
            raise TypeError(
                f"the prompt function returned {reprlib.repr(made)}: return text, or a list of messages "
                'such as [{"role": "user", "content": "..."}]'
            )
        return [{"role": "system", "content": system}, *messages] if system else list(messages)

    def _answer(self, sample: dict[str, Any] | str) -> Answer:
        """What a sample gives its row. Raises `ChatError` if this stage cannot use it."""
        if isinstance(sample, str):  # Release 0.2.0 stored the text alone, even where it held no answer.
            if not chat_reply.has_answer(sample) or (self.reasoning_field and not split_thinking(sample)[1]):
                raise ChatError
            sample = {"content": sample, "reasoning": None, "truncated": False}
        if sample["truncated"] and self.on_truncated == "fail":
            raise ChatError
        value, reasoning = sample["content"], sample["reasoning"]
        if self.reasoning_field or self.schema is not None:
            value, thinking = split_thinking(value)
            reasoning = reasoning or thinking
        return Answer(self._schema.parse(value) if self._schema else value, reasoning, sample["truncated"])

    def _outputs(self, call: ChatCall) -> list[Any]:
        values, reasonings, truncated = map(list, zip(*call.answers[: self.n], strict=True))
        if any(truncated):
            call.count("truncated", sum(truncated))
        call.body, call.request, call.samples = None, "", []  # The batch may be long, and prompts large.
        return [(values, reasonings) if self.n > 1 else (values[0], reasonings[0])]

    def _with_outputs(self, sources: DocumentBatch, outputs: list[Any]) -> DocumentBatch:
        for at, field in enumerate(self.outputs()):
            sources = sources.with_column(field, [output[at] for output in outputs])
        return sources


def _template(argument: str, text: object) -> Template | None:
    try:
        return Template(text) if isinstance(text, str) else None
    except ValueError as error:
        raise SpecError(
            f"ChatStage: {argument}={reprlib.repr(text)}: {error}. Write a brace that is text twice: {{{{ }}}}"
        ) from None


def _identity_of(url: str) -> str:
    """`url` without its secrets. A query may choose the model, so its digest stays."""
    query = url.partition("?")[2]
    return masked(url) + (query and hashlib.sha256(query.encode()).hexdigest()[:16])


def _plain(value: Any) -> Any:
    return jsontext.decode(jsontext.encode(value))
