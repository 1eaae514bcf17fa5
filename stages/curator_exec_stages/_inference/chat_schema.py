"""The shape that a reply must have."""

from __future__ import annotations

import contextlib
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import jsonschema
import msgspec

from curator_exec import SpecError
from curator_exec_stages._inference.chat_reply import ChatError

_FENCE = re.compile(r"```(?:json)?\s*(.*)```", re.DOTALL | re.IGNORECASE)
_STRICT_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties", "items", "anyOf", "$defs", "$ref"),
    *("enum", "const", "title", "description", "pattern", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


class ReplySchema:
    """A JSON Schema, and the pydantic model that it came from, if any.

    Attributes:
        is_strict: Whether OpenAI can enforce it: every object in it is closed, and requires all of its properties.
    """

    def __init__(self, schema: Mapping[str, Any], model: Any) -> None:
        kind = jsonschema.validators.validator_for(schema)
        try:
            kind.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise SpecError(f"ChatStage: schema is no JSON Schema: {error.message}") from None
        self._validator, self._model = kind(schema), model
        self.is_strict = schema.get("type") == "object" and all(map(_is_strict_part, _parts(schema)))

    def parse(self, answer: str) -> Any:
        """The value of the JSON that `answer` is, or that it holds in its only code fence."""
        value, text = _json_in(answer)
        if error := next(self._validator.iter_errors(value), None):
            raise ChatError(f"the reply does not match the schema at {error.json_path}: {error.message:.300}")
        try:
            return self._model.model_validate_json(text).model_dump(mode="json") if self._model else value
        except ValueError as error:
            raise ChatError(f"the reply does not match the schema: {error!s:.300}") from None


def _json_in(answer: str) -> tuple[Any, str]:
    for text in (answer, *_FENCE.findall(answer)):
        with contextlib.suppress(msgspec.DecodeError, UnicodeEncodeError):
            return msgspec.json.decode(text), text
    raise ChatError(f"the reply is not the JSON that schema asks for: {reprlib.repr(answer)}")


def _is_strict_part(part: Any) -> bool:
    if not (isinstance(part, Mapping) and part.keys() <= _STRICT_KEYWORDS):
        return False
    if "$ref" in part or "anyOf" in part:
        return "$ref" not in part or len(part) == 1
    if "object" in part.get("type", ()):
        required = set(part.get("required", ()))
        return part.get("additionalProperties") is False and required == set(part.get("properties", ()))
    return "type" in part and ("array" not in part["type"] or "items" in part)


def _parts(schema: Any) -> Iterator[Any]:
    yield schema
    if isinstance(schema, Mapping):
        members = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
        for part in [*members, *schema.get("anyOf", ()), *([schema["items"]] if "items" in schema else ())]:
            yield from _parts(part)
