"""The file in which the command keeps skipped tasks."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from curator_exec._model.errors import CuratorError

if TYPE_CHECKING:
    from curator_exec._reporting.result import Failure
    from curator_exec.storage import Location

_FORMAT = 1
# How the pickle of the dictionary in `keep_failed` begins. It is recognized without being loaded.
_OPENING = re.compile(rb"\x80.{1,20}\x06format.{1,8}\x08failures", re.DOTALL)


def check_writable(path: str) -> Location:
    """Refuse before the run what would fail after it, and a file that is not an earlier one of these."""
    from curator_exec._planning.paths import side_file

    return side_file(path, "keep_failed", lambda opening: bool(_OPENING.match(opening)), private=True)


def keep_failed(failures: Sequence[Failure], path: str) -> None:
    """Replace the file with this run's failures, also if there are none."""
    from curator_exec.persistence import dumps

    check_writable(path).write(dumps({"format": _FORMAT, "failures": list(map(_record, failures))}))


def _record(failure: Failure) -> dict[str, Any]:
    record: dict[str, Any] = {"stage": failure.stage, "task_id": failure.task_id, "error": failure.error}
    try:
        return record | {"task": failure.task}
    except CuratorError:  # It does not pickle.
        return record
