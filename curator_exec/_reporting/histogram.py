"""Lays a distribution out as bars on an axis. Positions and heights are shares of the chart, from 0 to 1."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from curator_exec._model.distribution import Distribution

_BARS = 40
_TICK_GAP = 0.16  # A narrower gap would not hold a label on a phone.
_FARTHEST_THRESHOLD = 4  # In widths of the values' range. One that lies farther away would squeeze the bars.


class Bar(NamedTuple):
    """The values from `low` up to `high`. `below` is the share of all values that are under `low`."""

    left: float
    width: float
    height: float
    low: float
    high: float
    size: int
    below: float
    is_kept: bool


class Histogram:
    """The chart of one distribution.

    Attributes:
        is_logarithmic: Whether the axis is, as it must be for lengths, of which a few are very large.
        thresholds: The positions of the thresholds that fit on the axis.
        ticks: The position of each label, its value, and the share of the values that are under it.
    """

    def __init__(self, values: Distribution) -> None:
        self._values = values
        self._is_whole = values.max < 1e15 and all(values.quantile(n / 50).is_integer() for n in range(51))
        self.is_logarithmic = values.min >= 0 and values.max > 10 * max(values.quantile(0.5), 10)
        # A bar holds its lower edge only, so an upper threshold lies just past the value that it still keeps.
        limits = (
            []
            if values.minimum is None
            else [math.ceil(values.minimum) if self._is_whole else values.minimum]
        )
        limits += [] if values.maximum is None else [self._past(values.maximum)]
        counts = [values.below_minimum] * (values.minimum is not None)
        counts += [values.count - values.above_maximum] * (values.maximum is not None)
        self._known = list(zip(limits, counts, strict=True))  # How many values lie under each threshold.
        low, high = self._scaled(values.min), self._scaled(self._past(values.max))
        reach = _FARTHEST_THRESHOLD * (high - low) if values.min < values.max else math.inf
        limits = [limit for limit in limits if low - reach <= self._scaled(limit) <= high + reach]
        first, last = min([values.min, *limits]), max([self._past(values.max), *limits])
        if math.isclose(first, last):
            last = first + max(abs(first) * 1e-6, 1)
        self._start, self._span = self._scaled(first), self._scaled(last) - self._scaled(first)
        self.bars = self._bars(self._edges(first, last, limits))
        self.thresholds = list(map(self._position, limits))
        self.ticks = [(self._position(at), at, self._share_below(at)) for at in self._ticks(first, last)]

    def _share_below(self, value: float) -> float:
        """The sketch's answer, held to what is known exactly. A sketch may miss the few values in a tail."""
        values = self._values
        least, most = int(value > values.min), values.count - (value <= values.max)
        for limit, count in self._known:
            least, most = max(least, count * (value >= limit)), min(most, count if value <= limit else most)
        return min(max(values.share_below(value), least / values.count), most / values.count)

    def _past(self, value: float) -> float:
        return math.floor(value) + 1 if self._is_whole else math.nextafter(value, math.inf)

    def _scaled(self, value: float) -> float:
        return math.asinh(value) if self.is_logarithmic else value  # Like a logarithm, but defined at 0.

    def _position(self, value: float) -> float:
        return (self._scaled(value) - self._start) / self._span

    def _edges(self, first: float, last: float, limits: list[float]) -> list[float]:
        """Even steps, but with an edge at each threshold."""
        steps = (self._start + self._span * n / _BARS for n in range(1, _BARS))
        even = [math.sinh(step) if self.is_logarithmic else step for step in steps]
        apart = (
            round(edge) if self._is_whole else edge
            for edge in even
            if all(abs(self._position(edge) - self._position(limit)) > 0.5 / _BARS for limit in limits)
        )
        return sorted({first, last, *limits, *apart})

    def _bars(self, edges: list[float]) -> list[Bar]:
        values, bars = self._values, []
        below = dict(zip(edges, map(self._share_below, edges), strict=True))
        for low, high in itertools.pairwise(edges):
            if share := below[high] - below[low]:
                left, count = self._position(low), round(share * values.count)
                width = self._position(high) - left
                is_short = (
                    values.minimum is not None and high <= math.ceil(values.minimum) and low < values.minimum
                )
                is_kept = not is_short and (values.maximum is None or low <= values.maximum)
                # The root keeps the tail, where thresholds lie, in sight beside a tall bar.
                height = math.sqrt(share / max(width, 0.5 / _BARS))
                bars.append(Bar(left, width, height, low, high, count, below[low], is_kept))
        tallest = max(bar.height for bar in bars)
        return [bar._replace(height=bar.height / tallest) for bar in bars]

    def _ticks(self, first: float, last: float) -> list[float]:
        if self.is_logarithmic:
            round_values = [0.0, *(10.0**power for power in range(1, math.ceil(math.log10(last))))]
            if sum(first <= value for value in round_values) < 4:
                round_values = sorted({*round_values, *(3 * value for value in round_values), 30})
        else:
            power = 10.0 ** math.floor(math.log10((last - first) * _TICK_GAP))
            step = next(
                power * factor for factor in (1, 2, 5, 10) if power * factor >= (last - first) * _TICK_GAP
            )
            step = max(step, 1) if self._is_whole else step
            round_values = [
                round(n * step, 12) for n in range(math.ceil(first / step), math.ceil(last / step))
            ]
        ticks: list[float] = []
        for value in round_values:
            room = self._position(value) - self._position(ticks[-1]) if ticks else 1
            if first <= value and self._position(value) < 0.9 and room >= 0.9 * _TICK_GAP:
                ticks.append(value)
        return ticks
