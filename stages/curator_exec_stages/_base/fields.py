"""Checks that every file has the fields that a stage reads, and that a stage overwrites none.

A stage never writes over a value that a row has, unless it was given `overwrite=True`.

Every file must have the fields that a stage works on. Rows of one file may differ, so a batch that lacks a field does
not always prove that its file does. Where it does, the worker raises at once. Otherwise the worker reports what it
saw, and the driver decides when all tasks have ended.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from curator_exec import RunInfo, claim_output
from curator_exec.toolkit import FatalError, checks
from curator_exec_stages._documents.batch import DocumentBatch, find, rows_by_origin
from curator_exec_stages._documents.origin import InMemory, WholeFile
from curator_exec_stages._documents.paths import is_list

FIELD = checks.Rule(lambda v: isinstance(v, str) and v, "the name of a field")
_PREFIX = "\0fields:"  # A claim without a name, which any number of tasks may make.
_MOST_NAMES = 20
_MOST_FILES = 5
_ANY_FILE = ""


class FieldError(FatalError, ValueError):
    """A stage's fields do not fit the data. Neither a retry nor skipping the batch would mend that."""


def refuse_overwrite(batch: DocumentBatch, fields: Iterable[str], *, overwrite: bool) -> None:
    """Raise if a row has a value in one of the `fields` that a stage is about to write. A null is no value.

    Call it before the stage does its work, so that nothing is paid for in vain.
    """
    for field in () if overwrite else fields:
        for row, value in enumerate(batch.column(field)):
            if value is not None:
                raise FieldError(
                    f"{batch.locate(row)}: the row already has the field {field!r}, which this stage would "
                    "overwrite. Give the stage's output another name, or pass overwrite=True"
                )


def require_values(batch: DocumentBatch, field: str, values: Sequence[object], advice: str = "") -> None:
    """Raise for the first row whose entry in `values`, which were made of its `field`, is None."""
    for row in (row for row, value in enumerate(values) if value is None):
        if not any(find(own := batch.take([row]), field)):
            raise FieldError(f"{_absent_from(own, field)}. {advice}".rstrip(". "))
        raise FieldError(f"{own.locate(0)}: the field {field!r} is null or NaN. {advice}".rstrip(". "))


def require_present(batch: DocumentBatch, fields: Iterable[str]) -> None:
    """Raise for the first row that lacks one of `fields`. A null counts as having it."""
    for field in fields:
        if nulls := [row for row, value in enumerate(batch.column(field)) if value is None]:
            for row in (
                row for row, found in zip(nulls, find(batch.take(nulls), field), strict=True) if not found
            ):
                raise FieldError(_absent_from(batch.take([row]), field))


def _absent_from(row: DocumentBatch, field: str) -> str:
    return f"{row.locate(0)}: the row lacks the field {field!r}. It has {', '.join(field_names(row)) or 'no fields'}"


def note_fields(batch: DocumentBatch, *fields: str, optional: bool = False) -> None:
    """In `process`: check that the files of `batch` have `fields`. Call `require_fields` in `after_run` too."""
    for finding in survey_fields(batch, fields, optional=optional):
        claim_output(_PREFIX + finding)


def require_fields(run: RunInfo) -> None:
    """In `after_run`: raise if a file lacked a field that the stage passed to `note_fields`."""
    require_surveyed(claim.removeprefix(_PREFIX) for claim in run.claimed if claim.startswith(_PREFIX))


def survey_fields(batch: DocumentBatch, fields: Iterable[str], *, optional: bool = False) -> list[str]:
    """Findings for `require_surveyed`: which files of `batch` have each field, and which seem to lack it.

    A null counts as having the field. Raises at once for a file that is sure to lack it. With `optional`, and for
    rows that came from no file, it is enough that some row of the run has the field.
    """
    groups = rows_by_origin(batch)
    firsts = batch.take(rows[0] for _, rows in groups)
    findings: dict[tuple[str, str, tuple[str, ...] | None], None] = {}
    for field in fields:
        for (origin, rows), first in zip(groups, firsts.column(field), strict=True):
            is_whole = isinstance(origin, WholeFile) and origin.rows == len(rows)
            file = _ANY_FILE if optional or isinstance(origin, InMemory) else origin.path
            if first is not None or any(find(part := batch.take(rows), field)):
                findings[field, _ANY_FILE if is_whole else file, None] = None
                continue
            names = field_names(part)
            if not optional and (is_whole or _plain(field) in map(_plain, names)):
                raise missing_field(field, names, where=origin.path)
            findings[field, file, tuple(names)] = None
    return list(map(json.dumps, findings))


def require_surveyed(findings: Iterable[str]) -> None:
    """Raise if the results of `survey_fields` show a file in which no row has a field."""
    present: set[tuple[str, str]] = set()
    absent: dict[tuple[str, str], set[str]] = {}
    for field, file, names in map(json.loads, findings):
        if names is None:
            present |= {(field, file), (field, _ANY_FILE)}
        else:
            absent.setdefault((field, file), set()).update(names)
    if lacking := sorted(absent.keys() - present):
        field = lacking[0][0]
        files = [file for other, file in lacking if other == field and file != _ANY_FILE]
        more = f" and {len(files) - _MOST_FILES:,} more files" if len(files) > _MOST_FILES else ""
        raise missing_field(field, absent[lacking[0]], where=", ".join(files[:_MOST_FILES]) + more)


def missing_field(field: str, names: Iterable[str], of: str = "", where: str = "") -> FieldError:
    """The error for a field that some rows all lack. `names` are those of `field_names`, and `of` says which rows."""
    import difflib

    known = sorted(set(names))
    close = [name for name in known if _plain(name) == _plain(field)] or difflib.get_close_matches(
        field, known
    )
    guess = f". Did you mean {close[0]!r}?" if close else ""
    listed = ", ".join(known[:_MOST_NAMES]) or "no fields"
    return FieldError(f"{where}{where and ': '}no row{of} has the field {field!r}. Rows have {listed}{guess}")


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


def _plain(name: str) -> str:
    """`name` without the differences of case and spacing that make `Text ` another field than `text`."""
    return re.sub(r"[\s\ufeff]", "", name).casefold()
