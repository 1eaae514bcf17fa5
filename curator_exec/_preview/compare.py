"""Works out which rows a stage dropped or changed, from what went in and what came out."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from curator_exec._authoring.context import TaskId
from curator_exec._authoring.preview import Drop
from curator_exec._util.matching import Contents, contents, differences


class Row(NamedTuple):
    """A row, with its fields and values in a form that can be hashed."""

    value: Any
    key: Contents

    @classmethod
    def of(cls, value: Any) -> Row:
        return cls(value, contents(value))


Tasks = Sequence[tuple[TaskId, list[Row]]]


@attrs.define
class Effect:
    """What one stage did. A drop that it did not report has no reason. `fields` are those that it reads."""

    dropped: list[Drop] = attrs.field(factory=list)
    changed: list[tuple[Any, Any]] = attrs.field(factory=list)
    fields: Sequence[str] = ()


def compare(before: Tasks, after: Tasks, reported: Sequence[Drop], *, regrouped: bool) -> Effect:
    """Compare each task with its own outputs or, if a barrier has `regrouped` them, all inputs with all outputs."""
    effect, explained = Effect(list(reported)), Counter(contents(drop.row) for drop in reported)
    for rows, outputs in _pairs(before, after, regrouped):
        found = differences([row.key for row in rows], [row.key for row in outputs], explained)
        effect.changed += ((rows[at].value, outputs[to].value) for at, to in found.changed)
        effect.dropped += (Drop(rows[at].value, "") for at in found.dropped)
    return effect


def _pairs(before: Tasks, after: Tasks, regrouped: bool) -> Iterator[tuple[list[Row], list[Row]]]:
    inputs, outputs = defaultdict[TaskId, list[Row]](list), defaultdict[TaskId, list[Row]](list)
    for task_id, rows in sorted(before, key=lambda task: task[0]):
        inputs[() if regrouped else task_id] += rows
    for task_id, rows in sorted(after, key=lambda task: task[0]):
        outputs[next((task_id[:n] for n in range(len(task_id), 0, -1) if task_id[:n] in inputs), ())] += rows
    return ((rows, outputs[task_id]) for task_id, rows in inputs.items())
