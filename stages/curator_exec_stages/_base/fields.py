"""Fails a run in which no row has a field that a stage names.

One batch without the field proves nothing, so workers record what they saw as claims, which a checkpoint keeps
for the sources that it skips, and the driver decides once all tasks have ended.
"""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from curator_exec import RunInfo, claim_output
from curator_exec.toolkit import checks
from curator_exec_stages._documents.batch import DocumentBatch, find
from curator_exec_stages._documents.paths import is_list

FIELD = checks.Rule(lambda v: isinstance(v, str) and v, "the name of a field")
_PREFIX = "field:"
_MOST_NAMES = 20


def note_fields(batch: DocumentBatch, *fields: str) -> bool:
    """In `process`: record whether any row of `batch` has each of `fields`. A null counts as having it.

    Returns False if the batch has rows and lacks one.
    """
    found = {field: has_field(batch, field) for field in fields if batch}
    for field, present in found.items():
        _claim(field, None if present else field_names(batch))
    return all(found.values())


def require_fields(run: RunInfo) -> None:
    """In `after_run`: raise if the stage saw rows, and none had a field that it passed to `note_fields`."""
    found: set[str] = set()
    others: dict[str, set[str]] = {}
    for claim in run.claimed:
        if claim.startswith(_PREFIX):
            field, names, _ = json.loads(claim.removeprefix(_PREFIX))
            if names is None:
                found.add(field)
            else:
                others.setdefault(field, set()).update(names)
    if absent := others.keys() - found:
        raise missing_field(min(absent), others[min(absent)])


def missing_field(field: str, names: Iterable[str], of: str = "") -> ValueError:
    """The error for a field that no row has. `names` are those of `field_names`, and `of` says which rows."""
    import difflib

    known = sorted(set(names))
    guess = "".join(f". Did you mean {name!r}?" for name in difflib.get_close_matches(field, known, n=1))
    listed = ", ".join(known[:_MOST_NAMES]) or "no fields"
    return ValueError(f"no row{of} has the field {field!r}. Rows have {listed}{guess}")


def has_field(batch: DocumentBatch, field: str) -> bool:
    """Whether any row has `field`. The first row usually settles it."""
    return any(find(batch.take(range(min(len(batch), 1))), field)) or any(find(batch, field))


def field_names(batch: DocumentBatch) -> list[str]:
    """Some of the paths that the first rows have, outermost first, to show in a message."""
    rows = batch.take(range(min(len(batch), 10))).to_pylist()
    names = dict.fromkeys(itertools.chain(*(_paths(row, "", depth) for depth in range(3) for row in rows)))
    return list(names)[:_MOST_NAMES]


def _paths(value: Any, prefix: str, depth: int) -> Iterator[str]:
    if is_list(value) and len(value):
        value, prefix = value[0], f"{prefix}[*]"
    if isinstance(value, Mapping):
        for key, member in itertools.islice(value.items(), _MOST_NAMES):
            path = f"{prefix}.{key}" if prefix else str(key)
            yield from _paths(member, path, depth - 1) if depth else (path,)


def _claim(field: str, names: list[str] | None) -> None:
    claim_output(_PREFIX + json.dumps([field, names, os.urandom(8).hex()]))
