"""The rules that FineWeb (Penedo et al., 2024) adds to those of Gopher and C4."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from curator_exec_stages._filters import options
from curator_exec_stages._filters.base import RuleFilter
from curator_exec_stages._filters.measures import above, below, filled, repeats

_STOPS = tuple(".?!‼‽⁇⁈⁉。．？！｡؟۔।॥։።፧။។")


@dataclasses.dataclass(kw_only=True, eq=False)
class FineWebFilter(RuleFilter):
    """Drops texts that look like lists, menus or boilerplate. None turns a rule off."""

    min_punctuated_lines: float | None = 0.12
    max_short_lines: float | None = 0.67
    short_line_length: int = 30
    max_duplicate_line_chars: float | None = 0.01
    max_newlines_per_word: float | None = 0.3

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from options.limits(
            self, "min_punctuated_lines", "max_short_lines", "max_duplicate_line_chars", most=1
        )
        yield from options.limits(self, "max_newlines_per_word")
        yield from options.counts(self, "short_line_length")

    def _reason(self, text: str) -> str | None:
        every_line = text.splitlines()
        lines = filled(every_line)
        if not lines:
            return "empty"
        if below(sum(line.endswith(_STOPS) for line in lines), len(lines), self.min_punctuated_lines):
            return "few_punctuated_lines"
        short = self.short_line_length or 0
        if above(sum(len(line) <= short for line in lines), len(lines), self.max_short_lines):
            return "short_lines"
        if above(repeats(lines)[1], sum(map(len, lines)), self.max_duplicate_line_chars):
            return "duplicate_line_chars"
        if above(len(every_line) - 1, len(text.split()), self.max_newlines_per_word):
            return "newlines"
        return None
