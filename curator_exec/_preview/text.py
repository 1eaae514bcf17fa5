"""A preview, laid out for reading."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from curator_exec._authoring.preview import Drop
from curator_exec._preview.compare import Effect
from curator_exec._reporting.formatting import clip, counted, grid, largest, printable
from curator_exec._reporting.funnel import totals
from curator_exec._reporting.records import RunRecord, StageStats

_DROPS_SHOWN, _CHANGES_SHOWN, _FIELDS_SHOWN = 3, 2, 3
_WIDTH, _CONTEXT = 100, 30
_ABSENT: Any = object()


def as_text(
    result: RunRecord,
    rows: int,
    effects: Mapping[str, Effect],
    writers: Collection[str],
    unrun: Sequence[str],
) -> str:
    """The funnel, and then examples for each stage. `unrun` are the stages that come after a writer."""
    stages = totals(result)
    table = [["stage", "rows in", "out", "dropped", "changed", ""]]
    examples: list[str] = []
    for name, stats in stages.items():
        effect = effects.get(name, Effect())
        dropped = round(sum(stats.drops.values())) or len(effect.dropped)
        remark = (
            "would be written"
            if name in writers
            else f"{counted(stats.failed, 'task')} failed" * bool(stats.failed)
        )
        counts = (stats.rows_in, stats.rows_out, dropped, len(effect.changed))
        table.append([printable(name), *(f"{count:,}" for count in counts), remark])
        if dropped:
            reasons = largest(stats.drops, 8) if stats.drops else counted(dropped, "row")
            examples += [
                "",
                f"{printable(name)} dropped {reasons}",
                *_drops(effect.dropped, effect.fields, stats),
            ]
        if effect.changed:
            examples += ["", f"{printable(name)} changed {counted(len(effect.changed), 'row')}"]
            examples += (line for pair in effect.changed[:_CHANGES_SHOWN] for line in _change(*pair))
    title = printable(f"Preview of {result.name}, on at most {counted(rows, 'row')}")
    rest = [printable(f"Not run, as they follow a writer: {', '.join(unrun)}")] * bool(unrun)
    return "\n".join([title, *grid(table, left=(0, 5)), *rest, *examples])


def _drops(drops: Sequence[Drop], fields: Sequence[str], stats: StageStats) -> Iterator[str]:
    """The first row of each of the commonest reasons, and then further rows."""
    first = {drop.reason: at for at, drop in reversed(list(enumerate(drops)))}
    leading = [first[reason] for reason in sorted(first, key=lambda reason: -stats.drops.get(reason, 0))]
    guess = next(iter(stats.drops)) if len(stats.drops) == 1 else "no reason given"
    for at in list(dict.fromkeys([*leading, *range(len(drops))]))[:_DROPS_SHOWN]:
        row, reason, detail = drops[at]
        reason = reason or ("dropped or failed" if stats.failed else guess)
        yield clip(printable(f"  {reason}: {detail}" if detail else f"  {reason}"), 2 * _WIDTH)
        yield f"    {_row(row, fields)}"


def _row(row: Any, fields: Sequence[str]) -> str:
    """The value that was most likely judged: the longest, among `fields` if the row has any of them."""
    if not isinstance(row, dict) or not row:
        return _shown(row)
    field = max([field for field in fields if field in row] or row, key=lambda field: len(str(row[field])))
    return f"{printable(str(field))}: {_shown(row[field])}"


def _change(before: Any, after: Any) -> Iterator[str]:
    if not (isinstance(before, dict) and isinstance(after, dict)):
        yield from _difference("", before, after)
        return
    values = [(field, before.get(field, _ABSENT), after.get(field, _ABSENT)) for field in before | after]
    for field, old, new in [value for value in values if repr(value[1]) != repr(value[2])][:_FIELDS_SHOWN]:
        yield from _difference(printable(f"{field}: "), old, new)


def _difference(label: str, old: Any, new: Any) -> Iterator[str]:
    """Both values, from shortly before they first differ."""
    both = [value if isinstance(old, str) and isinstance(new, str) else repr(value) for value in (old, new)]
    start = max(0, len(os.path.commonprefix(both)) - _CONTEXT)  # noqa: RUF071
    for sign, value, text in zip("-+", (old, new), both, strict=True):
        if value is not _ABSENT:
            rest = text[start : start + 2 * _WIDTH]
            shown = repr(rest) if text is value else rest
            yield f"  {sign} {label}{'...' * bool(start)}{clip(printable(shown), _WIDTH)}"


def _shown(value: Any) -> str:
    return clip(
        printable(repr(value[: 2 * _WIDTH] if isinstance(value, str) else value)[: 2 * _WIDTH]), _WIDTH
    )
