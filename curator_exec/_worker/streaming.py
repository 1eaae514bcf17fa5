"""Turns a worker's results into bundles for the next step, for an engine that moves them there itself."""

from __future__ import annotations

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import attrs

from curator_exec._authoring.context import TaskId
from curator_exec._worker.bundle import MOST_BYTES, Account, Bundle, Result, Stamp
from curator_exec._worker.codec import LARGE
from curator_exec._worker.ids import others
from curator_exec._worker.outbox import PART_BYTES
from curator_exec._worker.queues import Slice, StepQueue, bundle_of

_BUDGET_S = 2.0  # After this long the rest of a bundle goes back, so that a wrong guess at its size is cheap.
_WIDE = 2  # With more outputs for each input than this, the driver spreads small ones over the next workers.


def stream_pieces(
    bundle: Bundle, run: Callable[[Bundle], Iterator[Result]], batch_sizes: Sequence[int], *, keeps: bool
) -> Iterator[Bundle]:
    """All that comes of `bundle`, stamped so that the driver can tell when it has the whole of one attempt.

    Args:
        run: Gives the worker a bundle, and yields its results.
        keeps: Whether the outputs are wanted.
    """
    step, attempt, numbers = bundle.step + 1, os.urandom(8).hex(), itertools.count()
    batch = batch_sizes[step] if step < len(batch_sizes) else 1
    account, outputs, delivered = Account(), list[Bundle](), dict[TaskId, int]()
    account.add(bundle.account)
    rest, deadline = (
        Slice.whole(attrs.evolve(bundle, payload=bundle.payload.load())),
        time.monotonic() + _BUDGET_S,
    )

    def stamped(piece: Bundle, number: int, of: int) -> Bundle:
        stamps = bundle.stamps if of == 1 else (*bundle.stamps, Stamp(attempt, number, of))
        return attrs.evolve(
            piece, origin=bundle.origin, stamps=stamps, account=account if number + 1 == of else Account()
        )

    goes_on = True
    while rest and goes_on:
        limits = {"budget_s": deadline - time.monotonic(), "may_pause": step < len(batch_sizes)}
        sent = bundle_of([rest], bundle.step, crashes=bundle.crashes, delivered=delivered, **limits)
        ended, result = list[int](), Result(origin=0, must_stop=True)
        for result in run(sent):
            account.add(result.account)
            outputs += result.outputs * keeps
            ended += result.ended
            if result.must_stop:
                break
        rest = rest.part(others(len(rest), result.ended if len(ended) == len(result.ended) else ended))
        delivered = {task_id: count for task_id, count in delivered.items() if task_id in rest.ids}
        if result.paused:
            delivered[sent.ids[result.paused[0]]] = result.paused[1]
            yield from (
                stamped(piece, next(numbers), 0) for piece in _regrouped(outputs, 1, step, batch, account)
            )
            outputs = []
        has_room = time.monotonic() < deadline and sum(output.nbytes for output in outputs) <= MOST_BYTES
        # A paused task cannot go back, since its first outputs have left.
        goes_on = not result.must_stop and bool(delivered or (ended and has_room))
    last = list(_regrouped(outputs, len(bundle.ids) - len(rest), step, batch, account))
    if rest or not last:
        last.append(bundle_of([rest] if rest else [], bundle.step, returning=True))
    first = next(numbers)
    yield from (stamped(piece, number, first + len(last)) for number, piece in enumerate(last, first))


def _regrouped(
    outputs: list[Bundle], inputs: int, step: int, batch: int, account: Account
) -> Iterator[Bundle]:
    """Outputs go on in whole batches. What fills no batch goes back to the driver, as do many small outputs."""
    slices = list(map(Slice.whole, outputs))
    count, nbytes = sum(map(len, slices)), sum(output.nbytes for output in outputs)
    is_wide = count > _WIDE * inputs and (nbytes < LARGE * count or bool(account.sources))
    if batch == 1 and 1 < count <= inputs and nbytes <= MOST_BYTES:  # The driver chose this size.
        yield bundle_of(slices, step)
    elif is_wide or batch == 1:
        yield from (bundle_of([piece], step, returning=is_wide) for piece in slices)
    else:
        ready = StepQueue()
        ready.put_back(slices)
        while ready.tasks:
            is_short = ready.tasks < batch
            yield bundle_of(ready.take(sys.maxsize, PART_BYTES, batch), step, returning=is_short)
