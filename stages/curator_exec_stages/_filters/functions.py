"""A user's function of one text as a filter, a scorer or a modifier."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import numbers
import pkgutil
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from curator_exec import SpecError
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._filters import options
from curator_exec_stages._filters.base import RuleFilter, TextFilter, TextModifier, TextStage, each_text


@dataclasses.dataclass(eq=False)
class _FunctionStage(TextStage):
    """Holds a function of one text, given as itself or by name, as in "module:function"."""

    function: Callable[[str], Any] | str

    def __post_init__(self) -> None:
        if isinstance(self.function, str):
            try:
                self.function = pkgutil.resolve_name(self.function)
            except (ImportError, AttributeError, ValueError) as error:
                raise SpecError(
                    f'{type(self).__name__}: function={self.function!r}: {error}. Use "module:function"'
                ) from error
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
        return self.function(text)


@dataclasses.dataclass(eq=False)
class FunctionFilter(_FunctionStage, RuleFilter):
    """Keeps the rows for whose text `function` returns something true. `reason` labels the others."""

    reason: str = dataclasses.field(default="rejected", kw_only=True)

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        if not (isinstance(self.reason, str) and self.reason):
            yield f"reason={self.reason!r}: use text that is not empty"

    def _reason(self, text: str) -> str | None:
        verdict = self._call(text)
        if isinstance(verdict, tuple):  # (False, "why") is true, and would keep every row.
            raise TypeError(f"the function returned {reprlib.repr(verdict)}; it must return True or False")
        return None if verdict else self.reason


@dataclasses.dataclass(eq=False)
class FunctionScorer(_FunctionStage, TextFilter):
    """Stores `function` of each text in `score_field`, and drops the rows outside the bounds, if any.

    Without bounds the result may be any value, such as a label, and a row with no text gets null.
    """

    score_field: str = "score"
    _: dataclasses.KW_ONLY
    min_score: float | None = None
    max_score: float | None = None

    def outputs(self) -> Sequence[str]:
        return (self.score_field,)

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from options.new_fields(self, "score_field")
        yield from options.limits(self, "min_score", "max_score", least=-math.inf)
        yield from options.ordered(self, "min_score", "max_score")

    @property
    def _bounded(self) -> bool:
        return self.min_score is not None or self.max_score is not None

    def _judge(
        self, batch: DocumentBatch, texts: list[str | None], missing: str | None
    ) -> tuple[DocumentBatch, list[str | None]]:
        unjudged: tuple[Any, str | None] = (None, missing if self._bounded else None)
        scored = each_text(self._score, texts, batch, unjudged)
        return batch.with_column(self.score_field, [s for s, _ in scored]), [reason for _, reason in scored]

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
            raise TypeError(f"the function returned {reprlib.repr(score)}; bounds need a number")
        if self.min_score is not None and float(score) < self.min_score:
            return score, "low_score"
        return score, "high_score" if self.max_score is not None and float(score) > self.max_score else None


@dataclasses.dataclass(eq=False)
class FunctionModifier(_FunctionStage, TextModifier):
    """Replaces each text with `function` of it."""

    def _modify(self, text: str) -> str:
        changed = self._call(text)
        if not isinstance(changed, str):
            raise TypeError(f"the function returned {reprlib.repr(changed)}; it must return the new text")
        return changed
