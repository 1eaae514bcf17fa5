"""The numbers that a stage has observed, summarized in bounded memory."""

from __future__ import annotations

import bisect
import math
from array import array
from collections.abc import Sequence
from typing import Any

import attrs

# Up to this many values are kept as they are. So small runs get exact answers, and few workers load the sketch's library.
_MOST_EXACT = 32_768
_MOST_STORED = 1024  # A checkpoint holds a distribution for each source, so it takes a sketch sooner.
_SKETCH_SIZE = 400  # KLL's k. Its ranks are then within 0.7%, with a confidence of 99%.


@attrs.define(eq=False)
class Distribution:
    """What a stage passed to `observe` under one name, on all of its workers.

    Everything is exact but `quantile` and `share_below`, which are within 1% in rank.

    Attributes:
        count: How many values there were.
        min: The lowest of them.
        max: The highest of them.
        minimum: The stage's lower threshold, if it has one.
        maximum: The stage's upper threshold.
        below_minimum: How many values were under `minimum`.
        above_maximum: How many values were over `maximum`.
    """

    count: int = 0
    min: float = math.inf
    max: float = -math.inf
    minimum: float | None = None
    maximum: float | None = None
    below_minimum: int = 0
    above_maximum: int = 0
    _sum: float = attrs.field(default=0.0, repr=False)
    _values: array[float] = attrs.field(factory=lambda: array("d"), repr=False)
    _sketch: Any = attrs.field(default=None, repr=False)

    @classmethod
    def of(
        cls, values: Sequence[Any], minimum: float | None = None, maximum: float | None = None
    ) -> Distribution:
        """The distribution of `values`, less those that are None, NaN or infinite."""
        try:
            numbers = array("d", values).tolist()
        except TypeError:
            numbers = array("d", [value for value in values if value is not None]).tolist()
        if not math.isfinite(total := sum(numbers)):
            total = sum(numbers := list(filter(math.isfinite, numbers)))
        low, high = (None if at is None or not math.isfinite(at) else float(at) for at in (minimum, maximum))
        made = cls(len(numbers), minimum=low, maximum=high, sum=total, values=array("d", numbers))
        if numbers:
            made.min, made.max = min(numbers), max(numbers)
            made.below_minimum = 0 if low is None or made.min >= low else len([n for n in numbers if n < low])
            made.above_maximum = (
                0 if high is None or made.max <= high else len([n for n in numbers if n > high])
            )
        return made

    @property
    def mean(self) -> float:
        """The mean of the values."""
        return self._sum / self.count

    def quantile(self, q: float) -> float:
        """The value that the share `q` of all values does not exceed. 0.5 gives the median."""
        if not 0 <= q <= 1:
            raise ValueError(f"quantile({q!r}): use a share from 0 to 1")
        if q in (0, 1):
            return self.max if q else self.min
        if self._sketch is None:
            return sorted(self._values)[math.ceil(q * self.count) - 1]
        return float(self._sketched().get_quantile(q, inclusive=True))

    def share_below(self, value: float) -> float:
        """The share of the values that are under `value`, which is what `value` would drop as a minimum."""
        if self._sketch is None:
            return bisect.bisect_left(sorted(self._values), value) / self.count
        return float(self._sketched().get_rank(value, inclusive=False))

    def add(self, other: Distribution) -> None:
        """Take in the values of `other`, and its thresholds."""
        self.count, self._sum = self.count + other.count, self._sum + other._sum
        self.min, self.max = min(self.min, other.min), max(self.max, other.max)
        self.minimum = self.minimum if other.minimum is None else other.minimum
        self.maximum = self.maximum if other.maximum is None else other.maximum
        self.below_minimum += other.below_minimum
        self.above_maximum += other.above_maximum
        self._values += other._values
        if other._sketch is not None:
            self._sketched().merge(other._sketch)
        elif len(self._values) > _MOST_EXACT:
            self._sketched()

    def _sketched(self) -> Any:
        """The sketch, once it holds all values."""
        import datasketches
        import numpy as np

        if self._sketch is None:
            self._sketch = datasketches.kll_doubles_sketch(_SKETCH_SIZE)
        if self._values:
            self._sketch.update(np.array(self._values))
            self._values = array("d")
        return self._sketch

    def state(self) -> list[Any]:
        """All of it as plain values. Checkpoints hold this list."""
        if len(self._values) > _MOST_STORED:
            self._sketched()
        return self._state()

    def _state(self) -> list[Any]:
        sketch = b"" if self._sketch is None else self._sketched().serialize()
        return [*attrs.astuple(self, recurse=False)[:-2], self._values.tobytes(), sketch]

    @classmethod
    def restored(cls, state: Sequence[Any]) -> Distribution:
        """The distribution that gave this state."""
        *figures, values, sketch = state
        made = cls(*figures)
        made._values.frombytes(values)
        if sketch:
            import datasketches

            made._sketch = datasketches.kll_doubles_sketch.deserialize(sketch)
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return Distribution.restored, (self._state(),)


def add_distribution(total: dict[str, Distribution], name: str, other: Distribution) -> None:
    """Add `other` to the distribution of this name in `total`, which never holds an empty one."""
    if name in total:
        total[name].add(other)
    elif other.count:
        (own := Distribution()).add(other)
        total[name] = own
