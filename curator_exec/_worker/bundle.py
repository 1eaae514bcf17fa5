"""What a worker takes and gives: bundles of tasks, and the account of what happened to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import attrs

from curator_exec._authoring.context import TaskId
from curator_exec._model.errors import BackendError
from curator_exec._model.routes import Source
from curator_exec._worker.codec import LARGE, Payload
from curator_exec._worker.crashes import Crash
from curator_exec._worker.events import WorkerEvent
from curator_exec._worker.ids import describe_ids, format_id, joined, pick
from curator_exec._worker.messages import ErrorInfo, StageCounters

MOST_BYTES = 64 * 2**20  # A bundle holds no more, and with this much output a worker hands the rest back.


@attrs.define
class Account:
    """What happened to some tasks.

    Attributes:
        counters: By stage name.
        sources: The position and identity of each output of a source stage, if the run has a checkpoint.
        source_counts: In such a run, each source's share of `counters`, as `stored_counts.packed` gives it.
    """

    counters: dict[str, StageCounters] = attrs.field(factory=dict)
    failures: list[ErrorInfo] = attrs.field(factory=list)
    sources: list[tuple[Source, str]] = attrs.field(factory=list)
    source_counts: list[tuple[Source, bytes]] = attrs.field(factory=list)
    events: list[WorkerEvent] = attrs.field(factory=list)

    def count(self, stage: str) -> StageCounters:
        """The counters of `stage`."""
        return self.counters.get(stage) or self.counters.setdefault(stage, StageCounters())

    def add(self, other: Account) -> None:
        """Take in a copy of all that `other` holds."""
        for stage, counters in other.counters.items():
            self.count(stage).add(counters)
        self.failures += other.failures
        self.sources += other.sources
        self.source_counts += other.source_counts
        self.events += other.events


class Stamp(NamedTuple):
    """Says that a bundle is piece `piece` of the `pieces` that one attempt at one step gave.

    `pieces` is 0 on those that left before the count was known.
    """

    attempt: str
    piece: int
    pieces: int


@attrs.frozen(kw_only=True, eq=False)
class Bundle:
    """Tasks on their way through a phase. A backend moves it by pickle protocol 5.

    Attributes:
        origin: The number under which it, or the bundle that it descends from, was submitted.
        step: The position in the phase of the step that takes it next. Other steps pass it on as it is.
        returning: No step takes it. The driver regroups its tasks, and submits them again.
        stamps: One for each step at which the submission was split.
        following: How many more inputs the phase will get, if that is known.
        unlike_earlier: What was measured on earlier tasks says nothing about these.
        budget_s: After this long the worker hands the rest back, so that a wrong guess at its size is cheap.
        crashes: The earlier crashes on its tasks.
        may_pause: Whether the worker may answer in the middle of a reader's long call.
        delivered: For each task whose call was paused: how many outputs it has given.
    """

    ids: Sequence[TaskId]
    payload: Payload
    nbytes: int = 0
    origin: int = 0
    step: int = 0
    returning: bool = False
    stamps: tuple[Stamp, ...] = ()
    account: Account = attrs.field(factory=Account)
    following: int | None = None
    unlike_earlier: bool = False
    budget_s: float = 0
    crashes: tuple[Crash, ...] = ()
    may_pause: bool = False
    delivered: Mapping[TaskId, int] = attrs.field(factory=dict)


@attrs.define(kw_only=True)
class Result:
    """A worker's answer to the bundle with this `origin`. A concurrent step may give several for one bundle.

    Attributes:
        ended: The positions in the bundle of the tasks that have ended as `outputs`, in `dropped`, or as failures.
        is_last: The tasks that have not ended by now are handed back.
        paused: The position of a task whose call has paused, and how many outputs it has given in all.
        must_stop: A task has failed, and its stage does not skip failures.
        inputs_lost: The bundle's stored payload could not be loaded.
        credit: For a concurrent step: how many tasks the worker wants to hold, those that it has included.
    """

    origin: int
    ended: Sequence[int] = range(0)
    outputs: list[Bundle] = attrs.field(factory=list)
    dropped: list[TaskId] = attrs.field(factory=list)
    account: Account = attrs.field(factory=Account)
    seconds: float = 0
    is_last: bool = True
    paused: tuple[int, int] | None = None
    must_stop: bool = False
    inputs_lost: bool = False
    credit: int = 0

    def replace_large(self, replace: Callable[[Payload], Payload]) -> None:
        """Replace each large payload among the outputs, in order. A backend uses this to keep them off the driver."""
        self.outputs = [
            attrs.evolve(bundle, payload=replace(bundle.payload)) if bundle.nbytes >= LARGE else bundle
            for bundle in self.outputs
        ]

    def take_large(self) -> list[Payload]:
        """Take the large payloads out, to send them apart. The receiver puts them back with `replace_large`."""
        large = [bundle.payload for bundle in self.outputs if bundle.nbytes >= LARGE]
        self.replace_large(lambda _: Payload(()))
        return large

    def check(self, step: str, sent: Sequence[TaskId]) -> None:
        """Raise unless each task of `sent` that has ended, or paused, has exactly one fate."""
        ended = pick(sent, [*self.ended, self.paused[0]] if self.paused else self.ended)
        outputs, failures = joined([bundle.ids for bundle in self.outputs]), self.account.failures
        if not self.dropped and not failures and outputs == ended:
            return
        fates = [*outputs, *self.dropped, *(fault.task_id or () for fault in failures)]
        expected, distinct = set(ended), set(fates)
        answered, lengths = distinct & expected, {len(task_id) for task_id in expected}
        for fate in distinct - expected:
            parent = next((fate[:n] for n in lengths if fate[:n] in expected), None)
            if parent is None:
                raise BackendError(
                    f"stage {step!r}: the engine answered for task {format_id(fate)}, never sent"
                )
            answered.add(parent)
        if len(distinct) < len(fates):
            raise BackendError(f"stage {step!r}: the engine delivered an output twice")
        if missing := expected - answered:
            raise BackendError(f"stage {step!r}: the engine lost {describe_ids(missing)}")
