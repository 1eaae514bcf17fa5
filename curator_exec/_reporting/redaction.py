"""Removes secrets and views of rows from a run's record, so that it can be shared."""

from __future__ import annotations

import copy
import re

import attrs

from curator_exec._reporting.records import Failure, RunRecord
from curator_exec._util.secrets import hidden

# A number, the path or URL of a file, or a place as a batch gives it for one of its rows.
_NAMES_NO_CONTENT = re.compile(
    r"-?\d{1,8}|(\w*Path\()?'([^\s'@]*/[^\s'@]*|[\w.-]+\.\w{1,8})'\)?|[^'\"{\[].*, (line|row|record|item) \d+|row \d+.*"
)


def redacted(result: RunRecord) -> RunRecord:
    """A copy for a report. A failed task is named by its id and its files, and shown only if it holds no data."""
    public = copy.copy(result)
    public.notes = list(map(hidden, result.notes))
    public.failures = list(map(_redacted_failure, result.failures))
    if error := result.error and hidden(result.error):
        for failure in result.failures:
            if not _NAMES_NO_CONTENT.fullmatch(failure.input):
                error = error.replace(f" (input: {hidden(failure.input)})", "")
        public.error = error
    return public


def _redacted_failure(failure: Failure) -> Failure:
    return attrs.evolve(
        failure,
        error=hidden(failure.error),
        traceback=hidden(failure.traceback),
        input=hidden(failure.input) if _NAMES_NO_CONTENT.fullmatch(failure.input) else "",
    )
