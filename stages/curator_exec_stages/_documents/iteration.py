"""Finds the edits that a loop over a batch made to its copies of the rows, so that none is lost silently."""

from __future__ import annotations

import contextlib
from typing import Any

import attrs

from curator_exec import CuratorError, task_ids
from curator_exec_stages._documents.stores import Store
from curator_exec_stages._documents.values import same

_ABSENT = object()


@attrs.frozen
class Loop:
    """The rows that iterating over a batch gave out. The batches that are made from that batch remember them.

    Attributes:
        settled: The top-level fields that have since been set or removed in the batch itself.
    """

    store: Store
    rows: list[dict[str, Any]]
    settled: frozenset[str] = frozenset()

    def settling(self, fields: set[str]) -> Loop:
        """This loop, in a batch in which the top-level `fields` have been set or removed."""
        return Loop(self.store, self.rows, self.settled | fields)

    def lost_field(self) -> str | None:
        """A field that was edited in the copies alone."""
        originals = self.store.dicts()
        with contextlib.suppress(ValueError):  # NumPy's arrays do not compare like this.
            if originals == self.rows:
                return None
        for original, row in zip(originals, self.rows, strict=True):
            for field in original | row:
                if field not in self.settled and not same(
                    original.get(field, _ABSENT), row.get(field, _ABSENT)
                ):
                    return field
        return None


def remember(loops: list[Loop], loop: Loop) -> None:
    """Add `loop` to a batch's `loops`, if a stage is being called.

    However often a batch is looped over, it holds three at most: the first, which may still be under way, one that
    made an edit, and the latest.
    """
    try:
        task_ids()
    except CuratorError:
        return
    if len(loops) > 2 or (len(loops) == 2 and loops[-1].lost_field() is None):
        loops.pop()
    loops.append(loop)
