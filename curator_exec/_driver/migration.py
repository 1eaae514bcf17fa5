"""Opens the checkpoints of formats 1 and 2, which releases 0.1.0 and 0.2.0 wrote, as records of format 3.

Such a checkpoint is one SQLite database beside a file called `lock`. Both are removed once the new records are
stored, since the database holds the stages' arguments, secrets included, in plain text. Work files stay in place.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import math
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from curator_exec import persistence
from curator_exec._driver.records import Bound, Finished, Record, Regrouped, Written
from curator_exec._model.errors import BackendError, SpecError
from curator_exec.storage import Location

_DATABASE = "checkpoint.sqlite"
_FILES = (
    _DATABASE,
    f"{_DATABASE}-wal",
)  # The database is removed first: without its tail it would be out of date.

# The stage library registers its own names.
persistence.register(
    "curator_exec",
    {},
    moved={"curator_exec._runtime.codec:_code_from": "curator_exec._worker.codec:_code_from"},
)


@contextlib.contextmanager
def earlier_format(folder: Location) -> Iterator[EarlierCheckpoint | None]:
    """The checkpoint in `folder`, if it has an earlier format. A copy is read, so that a refused run changes nothing."""
    if not (folder / _DATABASE).info():
        yield None
        return
    _refuse_if_in_use(folder)
    with tempfile.TemporaryDirectory() as copy:
        found = {name: entry for name in _FILES if (entry := (folder / name).info())}
        for name in found:
            Path(copy, name).write_bytes((folder / name).read_trusted())
        last_active = max(os.path.getmtime(entry.path) for entry in found.values()) if folder.local else 0
        with contextlib.closing(sqlite3.connect(Path(copy, _DATABASE), check_same_thread=False)) as database:
            yield EarlierCheckpoint(folder, database, last_active)


def _refuse_if_in_use(folder: Location) -> None:
    if (path := (folder / "lock").local) is None:
        return
    with (
        contextlib.suppress(OSError),
        open(path, "rb") as lock,
    ):  # Where there are no locks, it could not run.
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SpecError(
                f"a run of an earlier release is using the checkpoint {folder}: wait for it"
            ) from None


class EarlierCheckpoint:
    """Its tables are `pipeline`, `sources`, `claims` and `barriers`. Format 1 has one column in `pipeline`."""

    def __init__(self, folder: Location, database: sqlite3.Connection, last_active: float) -> None:
        self._folder, self._db, self._last_active = folder, database, last_active
        self._format = next(self._query("PRAGMA user_version"))[0]

    def holds_work(self) -> bool:
        """Whether any source was finished."""
        return any(self._rows("SELECT 1 FROM sources LIMIT 1"))

    def opening(self) -> Iterator[Record]:
        """The records that say which pipeline it is of."""
        yield Written(self._format, self._last_active)
        for row in self._rows("SELECT * FROM pipeline"):
            columns = itertools.zip_longest(("params", "arguments", "code"), row)
            yield Bound(json.dumps({"format": self._format, **{k: v and json.loads(v) for k, v in columns}}))

    def work(self, *, before: float | None) -> Iterator[Record]:
        """The records of the phases before that one. Tasks that cannot be loaded any more will be made again."""
        limit = math.inf if before is None else before
        for phase, key, outputs in self._rows(
            "SELECT phase, key, outputs FROM sources WHERE phase < ?", limit
        ):
            if (tasks := outputs and _stored_again(outputs, _decoded)) or not outputs:
                rows = self._rows("SELECT stage, name FROM claims WHERE phase = ? AND key = ?", phase, key)
                claims = [
                    (0, stage, os.fsdecode(name).encode(errors="surrogatepass")) for stage, name in rows
                ]
                yield Finished(phase, [key], [tasks], claims)
        for phase, digest, outputs in self._rows("SELECT * FROM barriers WHERE phase < ?", limit):
            if tasks := _stored_again(outputs, list):
                yield Regrouped(phase, digest, tasks)

    def remove(self) -> None:
        """Remove the database, and close the work files to other users."""
        if path := (self._folder / "work").local:
            with contextlib.suppress(OSError):  # It may be absent, or on a mount without modes.
                os.chmod(path, 0o700)
        for name in (*_FILES, f"{_DATABASE}-shm", "lock"):
            (self._folder / name).remove()

    def _rows(self, select: str, *values: object) -> Iterator[Any]:
        """A run that was killed as it began has left a database without a format, and without tables."""
        return self._query(select, *values) if self._format else iter(())

    def _query(self, select: str, *values: object) -> Iterator[Any]:
        try:
            yield from self._db.execute(select, values)
        except sqlite3.Error as error:
            raise BackendError(
                f"the checkpoint {self._folder} is damaged ({error}): use an empty folder"
            ) from None


def _stored_again(data: bytes, convert: Callable[[Any], object]) -> bytes | None:
    try:
        return persistence.dumps(convert(persistence.loads(data)))
    except Exception:  # Loading runs the code of the tasks' classes, which may raise anything.
        return None


def _decoded(outputs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """A source's outputs were stored as they travel: each is a value, a pickle, or a pickle and its buffers."""
    return [(rest, _task(item)) for rest, item in outputs]


def _task(item: Any) -> Any:
    if isinstance(item, tuple):
        return persistence.loads(item[0], buffers=map(bytearray, item[1:]))
    return persistence.loads(item) if isinstance(item, bytes) else item
