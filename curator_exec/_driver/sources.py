"""Follows each source of a phase to its end: whether it is finished already, and what to record for it."""

from __future__ import annotations

import hashlib
import itertools
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from curator_exec import persistence
from curator_exec._authoring.context import TaskId
from curator_exec._driver.index import Index
from curator_exec._driver.shares import Shares
from curator_exec._model.errors import BackendError, StageError
from curator_exec._model.routes import Source, source_of
from curator_exec._worker.codec import AS_THEY_ARE, Encoded, decode
from curator_exec._worker.stored_counts import CountsSum, packed

if TYPE_CHECKING:
    from curator_exec._driver.checkpoint import Checkpoint

_MET_AT_ONCE = 10_000
_MOST_COUNTS_HELD = 32


class _Open(NamedTuple):
    """A source that is being worked on, with its outputs so far. Each comes after the rest of its id."""

    row: int
    key: str
    outputs: list[tuple[TaskId, Encoded]]
    counts: list[bytes]


class SourceTracker:
    """The sources of one phase.

    Args:
        before: The digest of the phase before, if there is one. Sources are then known by their position.
        keeps_outputs: Whether a barrier or the caller needs the outputs of skipped sources too.
        shares: Given if the run is a shard.

    Attributes:
        skipped: How many sources the checkpoint held as finished.
        without_outputs: How many of those were finished by a run that did not keep their outputs.
        earlier: The counts that were stored with them.
        without_counts: How many of them were finished by a release that stored none.
    """

    def __init__(
        self,
        checkpoint: Checkpoint | None,
        index: Index,
        *,
        phase: float,
        before: str | None,
        keeps_outputs: bool,
        shares: Shares | None = None,
    ) -> None:
        self.shares = shares
        self._checkpoint, self._index, self._phase = checkpoint, index, phase
        self._before, self._keeps_outputs = before, keeps_outputs
        self._hashes: dict[TaskId, hashlib.blake2b] = {}  # Of the keys that each branch has found, in order.
        self._open: dict[Source | None, _Open] = {}
        self._unsaved: list[tuple[int, str, bytes | None, bytes | None]] = []
        self._stored: list[tuple[Source, bytes]] = []
        self._finished_keys: frozenset[str] = frozenset()
        self._is_repeatable = True
        self.skipped = self.without_outputs = self.without_counts = 0
        self.earlier = CountsSum()

    @property
    def recorded(self) -> bool:
        """Whether there is a checkpoint."""
        return self._checkpoint is not None

    def digest(self) -> str:
        """Equal between two runs if this phase and those before it had the same sources and no failure."""
        if not self._is_repeatable:
            return os.urandom(16).hex()
        return "+".join(self._hash(branch).hexdigest() for branch in sorted(self._hashes) or [()])

    def finished_keys(self) -> frozenset[str] | None:
        """The keys of the sources that a source stage is to leave out, or None if it need not identify them."""
        if self._checkpoint is None:
            return frozenset() if self.shares and self.shares.are_compared else None
        self._finished_keys = self._finished_keys or self._index.keys(self._phase)
        return self._finished_keys

    def meet_all(self, found: Sequence[tuple[Source, str | None]]) -> list[bool]:
        """Note sources with their identities, and say which need work. After a barrier they have only positions."""
        if self.shares is None:
            return self._unfinished(found)
        are_own = [self.shares.meet(*each) for each in found]
        if not self.recorded:
            return are_own
        needs_work = iter(self._unfinished(list(itertools.compress(found, are_own))))
        return [is_own and next(needs_work) for is_own in are_own]

    def _unfinished(self, found: Sequence[tuple[Source, str | None]]) -> list[bool]:
        needs_work = []
        for at in range(0, len(found), _MET_AT_ONCE):
            some = found[at : at + _MET_AT_ONCE]
            met = self._index.meet(self._phase, [known or f"{self._before}.{n}" for n, known in some])
            for (source, _), (row, key, is_finished, outputs, counts) in zip(some, met, strict=True):
                self._hash(() if isinstance(source, int) else source[:-1]).update(f"{key}\n".encode())
                needs_work.append(not is_finished)
                if is_finished:
                    self._skip(source, outputs, counts)
                elif key not in self._finished_keys:
                    self._open[source] = _Open(row, key, [], [])
                else:
                    raise BackendError(
                        "a task has replaced a file of a finished source in another branch: give each file "
                        "its own name"
                    )
        return needs_work

    def claim(self, stage: str, task_id: TaskId, claim: str) -> None:
        """Note a file that a task wrote."""
        source = self._open.get(source_of(task_id))
        try:
            self._index.claim(stage, claim, task_id, source.row if source else None)
        except StageError:
            self.fail(task_id)
            raise

    def count(self, counts: Iterable[tuple[Source, bytes]]) -> None:
        """Note counts that are to be stored with their sources."""
        for source, data in counts:
            if found := self._open.get(source):
                found.counts.append(data)
                if len(found.counts) > _MOST_COUNTS_HELD:
                    found.counts[:] = [_summed(found.counts)]

    def keep(self, ids: Sequence[TaskId], items: Iterable[Encoded]) -> None:
        """Note the phase's outputs, to be stored with their sources if `keeps_outputs` is set."""
        for task_id, item in zip(ids, items, strict=True) if self.recorded and self._keeps_outputs else ():
            if (source := source_of(task_id)) is not None and source in self._open:
                self._open[source].outputs.append((task_id[len(_id_of(source)) :], owned(item)))
            else:  # Nothing says that the next run would get the same.
                self._is_repeatable = False

    def stored_outputs(self) -> Iterator[tuple[TaskId, Any]]:
        """The outputs of the skipped sources, with the ids that they have in this run."""
        for source, data in self._stored:
            start = _id_of(source)
            for rest, task in pickle.loads(data):
                yield start + rest, task

    def fail(self, task_id: TaskId) -> None:
        """A task failed, so the next run tries its source again, and redoes the later phases."""
        self._is_repeatable = False
        self._open.pop(source_of(task_id), None)

    def finish(self, sources: Iterable[Source]) -> None:
        """These sources have ended."""
        for source in sources if self._open else ():
            if found := self._open.pop(source, None):
                try:
                    outputs = _stored(found.outputs) if self._keeps_outputs else None
                except Exception:  # It cannot be unpickled. Whoever opens it reports that.
                    continue
                self._unsaved.append((found.row, found.key, outputs, _summed(found.counts)))

    def save(self) -> None:
        """Pass finished sources on to the checkpoint."""
        if self._checkpoint:
            if self._unsaved:
                self._checkpoint.add_finished(self._index.record_of(self._phase, self._unsaved))
                self._unsaved = []
            self._checkpoint.save()

    def _skip(self, source: Source, outputs: bytes | None, counts: bytes | None) -> None:
        self.skipped += 1
        if counts is None:
            self.without_counts += 1
        else:
            self.earlier.add(counts)
        if outputs is None:
            self.without_outputs += 1
        elif self._keeps_outputs:
            self._stored.append((source, outputs))

    def _hash(self, branch: TaskId) -> hashlib.blake2b:
        if branch not in self._hashes:
            self._hashes[branch] = hashlib.blake2b((self._before or "").encode(), digest_size=16)
        return self._hashes[branch]


def owned(item: Encoded) -> Encoded:
    """`item` with copies of its large buffers, which the engine may use again."""
    return tuple(map(bytes, item)) if isinstance(item, tuple) else item


def _summed(counts: list[bytes]) -> bytes:
    return counts[0] if len(counts) == 1 else packed(CountsSum(counts).total())


def _id_of(source: Source) -> TaskId:
    return (source,) if isinstance(source, int) else source


def _stored(outputs: list[tuple[TaskId, Encoded]]) -> bytes:
    if all(type(item) in AS_THEY_ARE for _, item in outputs):
        return pickle.dumps(outputs, 5)  # The same bytes, several times sooner.
    return persistence.dumps([(rest, decode(item)) for rest, item in outputs])
