"""Opens and writes a checkpoint: a folder or a URL with a lease, a log of records and the stages' work files."""

from __future__ import annotations

import contextlib
import itertools
import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

from curator_exec import storage
from curator_exec._driver import migration
from curator_exec._driver.index import Index
from curator_exec._driver.record_log import RecordLog
from curator_exec._driver.records import Bound, Finished, Record, Regrouped, Voided, Written
from curator_exec._model.errors import BackendError

# News is written as soon as it comes, for as long as writing has taken no more than this share of the time, or
# this many seconds beyond it. So a slow store gets fewer and larger files, and does not hold the run up.
_SHARE_OF_TIME = 0.05
_SPARE_S = 1.0


class Checkpoint:
    """Reads the checkpoint into `index`, and keeps other runs out until `close`. Call `bind` before any work.

    Attributes:
        identity: What the last run stored about its pipeline, if there was one.
        last_active: When the last run last wrote, in seconds since the epoch.
        holds_work: Whether an earlier run has finished any source.
    """

    def __init__(self, folder: object, index: Index) -> None:
        self.folder = storage.locate(folder, private=True, owner="checkpoint_dir")
        self._index = index
        self._unsaved: list[Record] = []
        self._spare_s, self._saved_at = _SPARE_S, time.monotonic()
        self._pipelines = 0
        self.identity: Mapping[str, Any] | None = None
        self.last_active = 0.0
        with contextlib.ExitStack() as stack, self._explained("read"):
            self.folder.check_trusted()
            lease = storage.lease(self.folder / "lease", what=f"the checkpoint {self.folder}")
            self.lease = stack.enter_context(lease)
            self._log = RecordLog(self.folder / "records", self.lease)
            self._earlier = stack.enter_context(migration.earlier_format(self.folder))
            for record in self._earlier.opening() if self._earlier else self._log.read():
                self._read(record)
            self.holds_work = self._earlier.holds_work() if self._earlier else index.count_finished() > 0
            self._stack = stack.pop_all()

    def _read(self, record: Record) -> None:
        if isinstance(record, Written):
            self.last_active = record.time
        elif isinstance(record, Bound):
            self.identity = json.loads(record.identity)
            self._pipelines += 1
        else:
            self._index.apply(record)

    def close(self) -> None:
        """Let go of the folder."""
        self._stack.close()

    def work_dir(self) -> str:
        """The folder for the stages' intermediate files."""
        with self._explained("written"):
            (work := self.folder / "work").make_folder()
        work.check_trusted()
        return work.path

    def bind(self, identity: Mapping[str, Any], first_void: int | None = None) -> None:
        """Tie the checkpoint to a pipeline, and forget the work of the phase `first_void` and all later ones."""
        index, bound = self._index, Bound(json.dumps(identity))
        if first_void is not None:
            self._add(Voided(first_void, whole_phase=True))
        with self._explained("written"):
            for record in self._earlier.work(before=first_void) if self._earlier else ():
                index.apply(record)
            is_mostly_garbage = index.removed + self._pipelines > 2 + index.count_finished()
            if self._earlier or self._log.has_gap or is_mostly_garbage:
                self._log.replace(itertools.chain([bound], index.records()))
                self._unsaved.clear()
            else:
                self._unsaved.append(bound)
            if self._earlier:
                self._earlier.remove()
        self._earlier = None
        self.save(now=True)

    def note_end(self, identity: Mapping[str, Any]) -> None:
        """Store all that is unsaved, and the pipeline's identity as it is when the run has ended."""
        self._add(Bound(json.dumps(identity)))
        self.save(now=True)

    def add_finished(self, record: Finished) -> None:
        """Have `save` store sources that this run has finished."""
        self._unsaved += [*self._index.take_forgotten(), record]

    def void_after(self, phase: float) -> None:
        """Forget the phase's barrier and all later work. It is stored at once, before that work is done again."""
        removed = self._index.removed
        self._add(Voided(phase, whole_phase=False))
        self.save(now=self._index.removed > removed)

    def add_regrouped(self, phase: float, digest: str, outputs: bytes, counts: bytes) -> None:
        """Store a barrier's outputs and its counts."""
        self._unsaved.append(Regrouped(phase, digest, outputs, counts))
        self.save(now=True)

    def save(self, *, now: bool = False) -> None:
        """Write what is unsaved. Unless `now` is set, that may be left to a later call."""
        self._unsaved += self._index.take_forgotten()
        started = time.monotonic()
        spare_s = min(self._spare_s + _SHARE_OF_TIME * (started - self._saved_at), _SPARE_S)
        if self._unsaved and (now or spare_s > 0):
            with self._explained("written"):
                self._log.append(self._unsaved)
            self._unsaved = []
            self._saved_at = time.monotonic()
            self._spare_s = spare_s - (self._saved_at - started)

    def _add(self, record: Record) -> None:
        self._index.apply(record)
        self._unsaved += [*self._index.take_forgotten(), record]

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BackendError(
                f"the checkpoint {self.folder} cannot be {verb} ({error}). What it has recorded is intact: "
                "free some space or correct the folder, and run again"
            ) from error
