"""ChatStage."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from curator_exec import SpecError, WorkerInfo
from curator_exec.toolkit import checks, is_async, masked
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._extras import require
from curator_exec_stages._inference.row_stage import RowCall, RowStage
from curator_exec_stages._inference.template import Template

_FUNCTION_NAME = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")
_OWN_MEMBERS = {"model", "messages", "stream", "n"}
_RULES = {
    "prompt": checks.Rule(
        lambda v: checks.TEXT.test(v) or (callable(v) and not is_async(v)),
        'a template such as "Rate: {text}", or a plain function that returns messages',
    ),
    "model": checks.TEXT,
    "output_field": checks.TEXT,
    "schema": checks.optional(
        checks.Rule(
            lambda v: isinstance(v, Mapping) or hasattr(v, "model_json_schema"),
            "a JSON Schema as a mapping, a pydantic model",
        )
    ),
    "system": checks.optional(checks.TEXT),
    "max_tokens": checks.optional(checks.whole(1)),
    "temperature": checks.optional(checks.number(0)),
    "extra_body": checks.optional(
        checks.Rule(
            lambda v: isinstance(v, Mapping) and _OWN_MEMBERS.isdisjoint(v),
            f"a mapping without the keys {', '.join(sorted(_OWN_MEMBERS))}",
        )
    ),
    "server_retries": checks.whole(0),
}


@dataclasses.dataclass(eq=False)
class ChatStage(RowStage):
    """Adds one chat completion to each row, from an OpenAI-compatible server.

    `concurrency`, `rate_limit`, `retries`, `timeout_s` and `on_error` count per row.

    Attributes:
        prompt: A template over the row, as in "Rate: {text}", or a function of the row that returns a list of
            messages or one user message as text. If a field in the template is null, or the function returns
            None, no request is made and the output is null.
        base_url: The server, as in "http://localhost:8000/v1". By default `OPENAI_BASE_URL`, or else OpenAI.
        schema: A JSON Schema or a pydantic model. The reply must match it, and is stored parsed.
        cache_dir: A folder that keeps each reply, by its whole request.
        system: A system message to put first.
        extra_body: More members of the request, such as `{"seed": 1}`.
        api_key_env: The environment variable that holds the key on the workers.
        server_retries: How often a request is repeated after a 429, a 5xx or a lost connection.
    """

    prompt: str | Callable[[dict[str, Any]], Any]
    _: dataclasses.KW_ONLY
    model: str
    base_url: str | None = None
    output_field: str = "response"
    schema: Any = None
    cache_dir: str | os.PathLike[str] | None = None
    system: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    extra_body: Mapping[str, Any] | None = None
    api_key_env: str = "OPENAI_API_KEY"
    server_retries: int = 6

    def __post_init__(self) -> None:
        if isinstance(self.prompt, str) and _FUNCTION_NAME.fullmatch(self.prompt):
            self.prompt = self._resolved("prompt", self.prompt)
        super().__post_init__()
        try:
            self._template = Template(self.prompt) if isinstance(self.prompt, str) else None
        except ValueError as error:
            raise SpecError(
                f"ChatStage: prompt={reprlib.repr(self.prompt)}: {error}. Write a brace that is text twice: {{{{ }}}}"
            ) from None
        self._json_schema = self.schema.model_json_schema() if self._has_model else self.schema
        options: dict[str, Any] = {"max_tokens": self.max_tokens, "temperature": self.temperature}
        if self.schema is not None:
            described = {"name": "response", "schema": self._json_schema}
            options["response_format"] = {"type": "json_schema", "json_schema": described}
        options = {name: value for name, value in options.items() if value is not None}
        try:
            self._options = json.loads(json.dumps({**options, **(self.extra_body or {})}, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise SpecError(f"ChatStage: schema and extra_body must be JSON: {error}") from None

    @property
    def _has_model(self) -> bool:
        """Whether `schema` is a pydantic model."""
        return hasattr(self.schema, "model_json_schema")

    def params(self) -> Mapping[str, Any]:
        params = {**super().params(), "schema": self._json_schema}
        del params["api_key_env"], params["server_retries"]
        return {**params, "base_url": self.base_url and masked(self.base_url)}

    def inputs(self) -> Sequence[str]:
        return self._template.fields if self._template else ()

    def outputs(self) -> Sequence[str]:
        return (self.output_field,)

    def preflight(self) -> None:
        require(self, "chat", "openai", "aiohttp", *(() if self.schema is None else ("jsonschema",)))
        if self.schema is not None:
            import jsonschema

            try:
                jsonschema.validators.validator_for(self._json_schema).check_schema(self._json_schema)
            except jsonschema.SchemaError as error:
                raise SpecError(f"ChatStage: schema is no JSON Schema: {error.message}") from None

    def setup(self, worker: WorkerInfo) -> None:
        from curator_exec_stages._inference.chat_client import ChatClient

        self._client = ChatClient(
            self.base_url, self.api_key_env, self.server_retries, self.timeout_s and 2 * self.timeout_s
        )
        if self.schema is not None:
            import jsonschema

            self._validator = jsonschema.validators.validator_for(self._json_schema)(self._json_schema)

    async def teardown(self) -> None:
        await self._client.close()

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from checks.attribute_problems(self, **_RULES)
        if self.base_url is not None and not re.match(r"https?://[^/]", str(self.base_url)):
            yield f'base_url={masked(self.base_url)!r}: use a URL such as "http://localhost:8000/v1", or None'
        if not (isinstance(self.api_key_env, str) and self.api_key_env.isidentifier()):
            yield "api_key_env: use the name of an environment variable, not the key itself"

    def _is_async(self) -> bool:
        return True

    def cached_outputs(self, row: RowCall) -> list[Any] | None:
        if not row.request:
            if (messages := self._messages(row.row)) is None:
                row.count("no_prompt")
                return [None]
            body = {"model": self.model, "messages": messages, **self._options}
            row.request = json.dumps([self._client.url, body])
        cached = self._cached(row)
        return cached and [self._parsed(cached[0])]

    async def call_row(self, row: RowCall) -> list[Any]:
        choice = await self._client.complete(json.loads(row.request)[1], row)
        content, reason = choice.get("content"), choice["finish_reason"]
        if reason == "length":
            raise ValueError(
                f"the reply was cut off at the token limit, after {reprlib.repr(content)}: raise max_tokens, "
                "or shorten the prompt"
            )
        if reason in ("content_filter", "abort", "error") or not isinstance(content, str):
            raise ValueError(f"the server gave no whole reply: {choice.get('refusal') or reason}")
        self._parsed(content)  # A reply that fails is not stored, so that it is asked for again.
        return [self._parsed(self._stored(row, [content])[0])]

    def _messages(self, row: dict[str, Any]) -> list[Any] | None:
        render: Any = self._template.render if self._template else self.prompt
        if (made := render(row)) is None:
            return None
        messages = [{"role": "user", "content": made}] if isinstance(made, str) else made
        if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
            raise TypeError(
                f"the prompt function returned {reprlib.repr(made)}: return text, or a list of messages "
                'such as [{"role": "user", "content": "..."}]'
            )
        return [{"role": "system", "content": self.system}, *messages] if self.system else messages

    def _parsed(self, content: str) -> Any:
        if self.schema is None:
            return content
        try:
            value = msgspec.json.decode(content)
        except msgspec.DecodeError:
            raise ValueError(
                f"the reply is not the JSON that schema asks for: {reprlib.repr(content)}"
            ) from None
        if error := next(self._validator.iter_errors(value), None):
            raise ValueError(
                f"the reply does not match the schema at {error.json_path}: {error.message:.300}"
            )
        if self._has_model:
            return self.schema.model_validate_json(content).model_dump(mode="json")
        return value

    def _with_outputs(self, sources: DocumentBatch, outputs: list[Any]) -> DocumentBatch:
        return sources.with_column(self.output_field, outputs)
