"""A user's function of one text as a filter, a scorer or a modifier."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import numbers
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from curator_exec import observe
from curator_exec.toolkit import checks
from curator_exec_stages._base.filtering import DocumentFilter, Reason
from curator_exec_stages._base.options import function_named
from curator_exec_stages._base.text_stage import TextStage, each_text
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._documents.values import finished
from curator_exec_stages._filters.measures import order_problems
from curator_exec_stages._filters.modifying import TextModifier

_BOUND = checks.optional(checks.number(infinite=True))


@dataclasses.dataclass(eq=False)
class _FunctionStage(TextStage):
    """Holds a function of one text, given as itself or by name, as in "module:function"."""

    function: Callable[[str], Any] | str

    def __post_init__(self) -> None:
        self.function = function_named(type(self).__name__, "function", self.function)
        super().__post_init__()

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        lazy = (inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction)
        if not callable(self.function) or any(test(self.function) for test in lazy):
            yield f"function={self.function!r}: use a plain function of one text, not async and no generator"

    def _default_name(self) -> str:
        function = self.function.func if isinstance(self.function, functools.partial) else self.function
        name = str(getattr(function, "__name__", ""))
        return name if name.isidentifier() else type(self).__name__

    def _call(self, text: str) -> Any:
        assert callable(self.function)
        return finished(self.function(text))


@dataclasses.dataclass(eq=False)
class FunctionFilter(_FunctionStage, DocumentFilter):
    """Keeps the rows for whose text `function` returns something true. `reason` labels the others.

    The function may be given by name, as in "module:function", and the stage is named after it. It also takes the
    arguments of `DocumentFilter`.
    """

    reason: str = dataclasses.field(default="rejected", kw_only=True)

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from checks.attribute_problems(self, reason=checks.TEXT)

    def drop_reason(self, text: str) -> str | None:
        verdict = self._call(text)
        if isinstance(verdict, tuple):  # (False, "why") is true, and would keep every row.
            raise TypeError("the function returned a tuple; it must return True or False")
        if verdict:
            return None
        return (
            Reason(self.reason, None, f"returned {reprlib.repr(verdict)}")
            if self._keeps_dropped
            else self.reason
        )


@dataclasses.dataclass(eq=False)
class FunctionScorer(_FunctionStage, DocumentFilter):
    """Stores `function` of each text in `score_field`, and drops the rows outside the bounds, if any.

    Without bounds the result may be any value, such as a label, and a row with no text gets null.

    The reasons are `low_score`, `high_score` and `no_score`, and NaN is stored as null. The function may be given by
    name, as in "module:function", and the stage is named after it. It also takes the arguments of `DocumentFilter`.
    """

    score_field: str = "score"
    _: dataclasses.KW_ONLY
    min_score: float | None = None
    max_score: float | None = None

    def outputs(self) -> Sequence[str]:
        return (self.score_field,)

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from self._output_problems("score_field")
        yield from checks.attribute_problems(self, min_score=_BOUND, max_score=_BOUND)
        yield from order_problems(self, "min_score", "max_score")

    @property
    def _bounded(self) -> bool:
        return self.min_score is not None or self.max_score is not None

    def _judge(
        self, batch: DocumentBatch, texts: list[str | None], missing: str | None
    ) -> tuple[DocumentBatch, list[str | None]]:
        unjudged: tuple[Any, str | None] = (None, missing if self._bounded else None)
        scored = each_text(self._score, texts, batch, unjudged)
        scores = [score for score, _ in scored]
        if self._bounded or set(map(type, scores)) <= {int, float, type(None)}:
            observe(self.score_field, scores, minimum=self.min_score, maximum=self.max_score)
        return batch.with_column(self.score_field, scores), [reason for _, reason in scored]

    def _score(self, text: str) -> tuple[Any, str | None]:
        score = self._call(text)
        if hasattr(score, "tolist"):  # A NumPy scalar or array, or a tensor.
            score = score.tolist()
        if isinstance(score, float) and math.isnan(score):  # JSON has no NaN.
            score = None
        if not self._bounded:
            return score, None
        if score is None:
            return None, "no_score"
        if not isinstance(score, numbers.Real):
            raise TypeError(f"the function returned a {type(score).__name__}; bounds need a number")
        if self.min_score is not None and float(score) < self.min_score:
            return score, Reason("low_score", score, f"{float(score):g} < min_score={self.min_score}")
        if self.max_score is not None and float(score) > self.max_score:
            return score, Reason("high_score", score, f"{float(score):g} > max_score={self.max_score}")
        return score, None


@dataclasses.dataclass(eq=False)
class FunctionModifier(_FunctionStage, TextModifier):
    """Replaces each text with what `function` returns for it. A row without text passes unchanged.

    The function may be given by name, as in "module:function", and the stage is named after it. `text_field`,
    `on_non_text`, `optional_field` and `overwrite` are as for `DocumentFilter`.
    """

    def _modify(self, text: str) -> str:
        changed = self._call(text)
        if not isinstance(changed, str):
            raise TypeError(f"the function returned a {type(changed).__name__}; it must return the new text")
        return changed
