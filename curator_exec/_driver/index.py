"""What a run knows about its sources and claims. It is kept in a temporary database, and not in memory.

A claim is text: a name, and perhaps a NUL and a note. Only one task of a stage may claim a name. A claim whose
name is empty may be made by any number of tasks.
"""

from __future__ import annotations

import array
import contextlib
import functools
import itertools
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from curator_exec._authoring.context import TaskId
from curator_exec._driver.records import Finished, Forgotten, Record, Regrouped, Voided
from curator_exec._model.errors import BackendError, StageError
from curator_exec._worker.ids import format_id
from curator_exec._worker.messages import numbered_key

_SCHEMA = """
PRAGMA journal_mode = OFF; PRAGMA cache_size = -32768; PRAGMA foreign_keys = ON;
-- `finished` is set for the sources of earlier runs.
CREATE TABLE sources (
    id INTEGER PRIMARY KEY, phase REAL, key TEXT, finished, outputs, counts, UNIQUE (phase, key)
);
-- `task` is NULL for the claims of earlier runs.
CREATE TABLE claims (
    stage TEXT, name BLOB, claim BLOB, source INTEGER REFERENCES sources ON DELETE CASCADE, task TEXT,
    PRIMARY KEY (stage, name)
) WITHOUT ROWID;
CREATE INDEX claims_by_source ON claims (source);
CREATE TABLE barriers (phase REAL PRIMARY KEY, digest TEXT, outputs BLOB, counts BLOB);
"""
_AT_ONCE = 900  # Older builds of SQLite take 999 parameters at most.
_ADD_CLAIM = "REPLACE INTO claims VALUES (?, ?, ?, ?, ?)"


class Met(NamedTuple):
    """A source of this run: its row in the index, and its key, which tells equal inputs apart."""

    row: int
    key: str
    is_finished: bool
    outputs: bytes | None
    counts: bytes | None


class Index:
    """The state that a checkpoint's records give, and what this run adds. A run without a checkpoint has one too.

    Attributes:
        removed: How many finished sources and barriers have been taken out again.
    """

    def __init__(self) -> None:
        self._met = array.array("I", [0])  # For each source's row: how often this run has come to its key.
        self._forgotten: list[tuple[float, str]] = []
        self.removed = 0

    @functools.cached_property
    def _db(self) -> sqlite3.Connection:
        # SQLite gives a database without a name a private file, once it has outgrown its cache.
        database = sqlite3.connect("", check_same_thread=False)
        database.executescript(_SCHEMA)
        return database

    def close(self) -> None:
        """Remove the database."""
        if database := vars(self).get("_db"):
            database.close()

    def apply(self, record: Record) -> None:
        """Take in a record."""
        match record:
            case Finished(phase, keys, outputs, claims, counts):
                rows = self._new_rows(len(keys))
                sources = zip(
                    rows,
                    itertools.repeat(phase),
                    keys,
                    outputs,
                    counts or itertools.repeat(None),
                    strict=False,
                )
                self._change("REPLACE INTO sources VALUES (?, ?, ?, 1, ?, ?)", sources)
                self._change(_ADD_CLAIM, (_claim_row(stage, claim, rows[at]) for at, stage, claim in claims))
            case Forgotten(gone):
                self.removed += self._change("DELETE FROM sources WHERE phase = ? AND key = ?", gone)
            case Regrouped(phase, digest, outputs, counts):
                self._change("REPLACE INTO barriers VALUES (?, ?, ?, ?)", [(phase, digest, outputs, counts)])
            case Voided(phase, whole_phase):
                self.removed += self._change("DELETE FROM barriers WHERE phase >= ?", [(phase,)])
                sources_from = f"DELETE FROM sources WHERE phase {'>=' if whole_phase else '>'} ?"
                self.removed += self._change(sources_from, [(phase,)])

    def records(self) -> Iterator[Finished | Regrouped]:
        """The fewest records that give the work of earlier runs."""
        rows = self._query("SELECT phase, id, key, outputs, counts FROM sources WHERE finished ORDER BY id")
        for phase, own in itertools.groupby(rows, lambda row: row[0]):
            while some := [row[1:] for row in itertools.islice(own, _AT_ONCE)]:
                yield self.record_of(phase, some)
        yield from itertools.starmap(Regrouped, self._query("SELECT * FROM barriers"))

    def record_of(
        self, phase: float, sources: Sequence[tuple[int, str, bytes | None, bytes | None]]
    ) -> Finished:
        """The record for these sources, each given as its row, its key, its outputs and its counts."""
        places = {row: at for at, (row, *_) in enumerate(sources)}
        claims = self._among("SELECT source, stage, claim FROM claims WHERE source IN", list(places))
        return Finished(
            phase,
            [key for _, key, _, _ in sources],
            [outputs for _, _, outputs, _ in sources],
            [(places[row], stage, claim) for row, stage, claim in claims],
            [counts for *_, counts in sources],
        )

    def count_finished(self) -> int:
        """How many sources of earlier runs it holds."""
        return int(next(self._query("SELECT count(*) FROM sources WHERE finished"))[0])

    def keys(self, phase: float) -> frozenset[str]:
        """The keys of the phase's finished sources."""
        rows = self._query("SELECT key FROM sources WHERE phase = ? AND finished", phase)
        return frozenset(key for (key,) in rows)

    def regrouped(self, phase: float, digest: str) -> Regrouped | None:
        """The work of the phase's barrier, if it was done on the sources that have this digest."""
        rows = self._query("SELECT * FROM barriers WHERE phase = ? AND digest = ?", phase, digest)
        return next(itertools.starmap(Regrouped, rows), None)

    def meet(self, phase: float, identities: Sequence[str]) -> list[Met]:
        """Note sources of this run, in order."""
        select = "SELECT id, key, finished, outputs, counts FROM sources WHERE phase = ? AND key IN"
        known = {row[1]: Met._make(row) for row in self._among(select, list(set(identities)), phase)}
        new = [identity for identity in dict.fromkeys(identities) if identity not in known]
        rows = list(zip(self._new_rows(len(new)), itertools.repeat(phase), new))
        self._change("INSERT INTO sources VALUES (?, ?, ?, 0, NULL, NULL)", rows)
        known |= {key: Met(row, key, False, None, None) for row, _, key in rows}
        found, repeats = [known[identity] for identity in identities], {}
        for at, each in enumerate(found):
            if times := self._met[each.row]:
                repeats[at] = numbered_key(each.key, times)
            self._met[each.row] = times + 1
        for at, each in zip(
            repeats, self.meet(phase, list(repeats.values())) if repeats else (), strict=True
        ):
            found[at] = each
        return found

    def claim(self, stage: str, claim: str, task_id: TaskId, source: int | None) -> None:
        """Note a claim, for the source in the row `source`. Raises if another task of this run has its name.

        A source of an earlier run that has the name is forgotten, since its file has been replaced.
        """
        row, task = _claim_row(stage, _encoded(claim), source)[:-1], ",".join(map(str, task_id))
        name = claim.partition("\0")[0]
        for owner, phase, key, source_row in self._owners(stage, name) if name else ():
            if owner is None and not self._met[source_row]:
                self._forget([(phase, key)])
            elif owner != task:
                other = "a source that is finished already"
                if owner is not None:
                    other = f"task {format_id(tuple(int(n) for n in owner.split(',') if n))}"
                raise StageError(
                    stage,
                    format_id(task_id),
                    f"{other} also wrote {name}, so one has replaced the other: give each its own name",
                )
        self._change(_ADD_CLAIM, [(*row, task)])

    def claims_of(self, stage: str) -> Iterator[str]:
        """All that `stage` has claimed, in this run or for a finished source."""
        if "_db" in vars(self):
            rows = self._query("SELECT DISTINCT claim FROM claims WHERE stage = ?", stage)
            yield from (claim.decode(errors="surrogatepass") for (claim,) in rows)

    def has_files(self, stage: str) -> bool:
        """Whether `stage` has claimed any name."""
        return any(not claim.startswith("\0") for claim in self.claims_of(stage))

    def revoke(self, stage: str, names: Iterable[str]) -> None:
        """Forget the sources for which `stage` claimed these names."""
        for name in names:
            self._forget([(phase, key) for _, phase, key, _ in self._owners(stage, name.partition("\0")[0])])

    def forget_unmet(self) -> None:
        """Forget the sources that this run has not come to."""
        unmet = [row for row, times in enumerate(self._met) if not times]
        self._forget(list(self._among("SELECT phase, key FROM sources WHERE id IN", unmet)))

    def take_forgotten(self) -> list[Forgotten]:
        """The record of the sources that were forgotten since the last call, if any were."""
        sources, self._forgotten = self._forgotten, []
        return [Forgotten(sources)] if sources else []

    def _new_rows(self, count: int) -> range:
        self._met.extend(itertools.repeat(0, count))
        return range(len(self._met) - count, len(self._met))

    def _forget(self, sources: list[tuple[float, str]]) -> None:
        self.apply(Forgotten(sources))
        self._forgotten += sources

    def _owners(self, stage: str, name: str) -> list[Any]:
        select = "SELECT task, phase, key, id FROM claims LEFT JOIN sources ON source = id"
        return list(self._query(f"{select} WHERE stage = ? AND name = ?", stage, _encoded(name)))

    def _among(self, select: str, values: Sequence[object], *first: object) -> Iterator[Any]:
        for at in range(0, len(values), _AT_ONCE):
            some = values[at : at + _AT_ONCE]
            yield from self._query(f"{select} ({', '.join('?' * len(some))})", *first, *some)

    def _query(self, select: str, *values: object) -> Iterator[Any]:
        with _explained():
            yield from self._db.execute(select, values)

    def _change(self, statement: str, rows: Iterable[Sequence[object]]) -> int:
        with _explained():
            return self._db.executemany(statement, rows).rowcount


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _claim_row(stage: str, claim: bytes, source: int | None) -> tuple[object, ...]:
    """A claim without a name is filed under its note and its source, so that each source has it once."""
    return stage, claim.partition(b"\0")[0] or b"%b\0%d" % (claim, source or 0), claim, source, None


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise BackendError(
            f"the run's list of sources and files cannot be kept in the temporary folder ({error}): free some "
            "space there, or set TMPDIR to a larger folder"
        ) from error
