"""The base of the stages that look at each row's text."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

from curator_exec import ProcessingStage, RunInfo, SpecError
from curator_exec.toolkit import checks
from curator_exec_stages._base.fields import (
    FIELD,
    field_names,
    has_field,
    note_fields,
    refuse_overwrite,
    require_fields,
)
from curator_exec_stages._documents.batch import DocumentBatch, find
from curator_exec_stages._documents.paths import parse_path

T = TypeVar("T")
NO_TEXT = "no_text"


@dataclasses.dataclass(kw_only=True, eq=False)
class TextStage(ProcessingStage[DocumentBatch, DocumentBatch]):
    """A stage that looks at each row's text. The run fails if a file has no row with `text_field`.

    Attributes:
        text_field: The field that holds the text, or a path such as "messages[*].content".
        on_non_text: What a number, a list or another value that is no string means there: an "error" that
            names file and line, or the same as a "missing" text.
        optional_field: Whether whole files may lack `text_field`. Some row of the run must still have it.
        overwrite: Whether the fields that the stage adds may replace values that rows already have.
    """

    text_field: str = "text"
    on_non_text: Literal["error", "missing"] = "error"
    optional_field: bool = False
    overwrite: bool = False
    _warned = False

    def __post_init__(self) -> None:
        if problems := list(self._problems()):
            raise SpecError(*(f"{type(self).__name__}: {problem}" for problem in problems))

    def inputs(self) -> Sequence[str]:
        return (self.text_field,)

    def outputs(self) -> Sequence[str]:
        return ()

    def params(self) -> Mapping[str, Any]:
        # These only lift a refusal, so a run that was refused can be resumed with them.
        return {k: v for k, v in super().params().items() if k not in ("optional_field", "overwrite")}

    def after_run(self, run: RunInfo) -> None:
        require_fields(run)

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(
            self,
            text_field=FIELD,
            on_non_text=checks.one_of("error", "missing"),
            optional_field=checks.FLAG,
            overwrite=checks.FLAG,
        )

    def _output_problems(self, *options: str, optional: bool = False) -> Iterator[str]:
        """Each of `options` must name one field, which holds neither the text nor another's value."""
        taken = {"text_field": self.text_field} if FIELD.test(self.text_field) else {}
        for option in options:
            field = getattr(self, option)
            if not FIELD.test(field):
                yield from checks.problems(
                    {option: field}, {option: checks.optional(FIELD) if optional else FIELD}
                )
                continue
            if parse_path(field).has_wildcard:
                yield f"{option}={field!r}: use a path without [*], as each row gets one value"
            for other in (name for name, path in taken.items() if field in parse_path(path).roots):
                yield f"{option}={field!r} would overwrite {other}: use another name"
            taken[option] = field

    def _check_fields(self, batch: DocumentBatch, *inputs: str) -> None:
        note_fields(batch, *inputs, optional=self.optional_field)
        added = [field for field in self.outputs() if field not in inputs]
        refuse_overwrite(batch, added, overwrite=self.overwrite)

    def _texts(self, batch: DocumentBatch) -> list[str | None]:
        """Each row's text, or None where it has none. This also applies the rules about the stage's fields."""
        texts = checked_batch(batch).column(self.text_field)
        kinds = set(map(type, texts))
        self._check_fields(batch, self.text_field)
        if kinds == {type(None)} and not (self._warned or self.optional_field):
            self._warn_if_absent(batch)
        if kinds <= {str, type(None)}:
            return texts
        checked = []
        for row, found in enumerate(find(batch, self.text_field)):
            values = [value for _, value in found if value is not None]
            parts = [value for value in values if isinstance(value, str)]
            if len(parts) < len(values) and self.on_non_text == "error":
                value = next(value for value in values if not isinstance(value, str))
                raise TypeError(
                    f"{batch.locate(row)}: the field {self.text_field!r} holds a value "
                    f"({type(value).__name__}), not text. To treat it as null, pass on_non_text='missing'; "
                    "to reach into it, use a path such as 'messages[*].content'"
                )
            checked.append("\n".join(parts) if parts else None)
        return checked

    def _warn_if_absent(self, batch: DocumentBatch) -> None:
        """For a file of many batches, the error comes only when the last one is done, which may be hours away."""
        if not has_field(batch, self.text_field):
            from loguru import logger

            self._warned = True
            logger.warning(
                "No row in the batch that starts at {} has the field {!r}. They have {}. "
                "The run will fail unless another row of that file has it",
                batch.locate(0),
                self.text_field,
                ", ".join(field_names(batch)) or "no fields",
            )


def checked_batch(task: object) -> DocumentBatch:
    """`task`, which must be a `DocumentBatch`."""
    if not isinstance(task, DocumentBatch):
        raise TypeError(
            f"expected a DocumentBatch, not {type(task).__name__}: put a reader first, "
            'or wrap rows as in DocumentBatch([{"text": "..."}])'
        )
    return task


def each_text(
    function: Callable[[Any], T], texts: Sequence[Any], batch: DocumentBatch, missing: T
) -> list[T]:
    """`function` of each text, and `missing` for each None. A failure names the row's file and line."""
    results: list[T] = []
    try:
        for text in texts:
            results.append(missing if text is None else function(text))
    except Exception as error:
        raise RuntimeError(f"{batch.locate(len(results))}: {type(error).__name__}: {error}") from error
    return results
