"""The batches that a global step has set aside, and the groups of them that one job takes."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from curator_exec_stages._base import fields
from curator_exec_stages._base.exchange import rounds

_MOST_PARTS_IN_A_GROUP = 64


@attrs.frozen(kw_only=True, slots=False)
class Part:
    """One stored batch. It holds no position and no run id, so a checkpoint can keep it.

    Attributes:
        rows: The file with the batch; "" for rows of a reference set, which are not passed on.
        size: How many rows it has.
        weight: How many bytes it adds to the job that takes its group.
        keys: The runs with its rows' keys, if the step has any.
        findings: What `fields.survey_fields` says about the step's fields.
        absent: In place of `findings`, from release 0.2.0: the fields that no row has, with some that rows have.
    """

    rows: str
    size: int
    weight: int
    keys: tuple[str, ...] = ()
    findings: Sequence[str] | None = None
    absent: Mapping[str, Sequence[str]] | None = None

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """A field that was added after this part was stored has its default."""
        vars(self).update({f.name: state.get(f.name, f.default) for f in attrs.fields(type(self))})

    @property
    def num_rows(self) -> int:
        return self.size if self.rows else 0


P = TypeVar("P", bound=Part)


def grouped(parts: Iterable[P], share: float = 1) -> Iterator[tuple[P, ...]]:
    """Consecutive parts, as many at a time as fill this `share` of what a job can hold."""
    group: list[P] = []
    weight = 0
    for part in parts:
        if group and (
            weight + part.weight > share * rounds.JOB_BYTES or len(group) == _MOST_PARTS_IN_A_GROUP
        ):
            yield tuple(group)
            group, weight = [], 0
        group.append(part)
        weight += part.weight
    if group:
        yield tuple(group)


def first_rows(parts: Sequence[P]) -> Iterator[tuple[P, int]]:
    """Each part, with the position of its first row among all rows."""
    return zip(parts, itertools.accumulate((part.size for part in parts), initial=0), strict=False)


def groups_with_first_rows(parts: Iterable[P], share: float = 1) -> Iterator[tuple[tuple[P, ...], int]]:
    """The same for the groups that `grouped` makes."""
    first_row = 0
    for group in grouped(parts, share):
        yield group, first_row
        first_row += sum(part.size for part in group)


def require_fields(parts: Iterable[Part], names: Sequence[str]) -> None:
    """Raise if one of the files that `parts` came from lacks one of these fields."""
    findings: list[str] = []
    for part in parts:
        if part.findings is not None:
            findings += part.findings
        elif part.size:
            findings += (json.dumps([name, "", (part.absent or {}).get(name)]) for name in names)
    fields.require_surveyed(findings)
