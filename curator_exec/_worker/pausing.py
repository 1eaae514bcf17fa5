"""Lets a long call of a reader hand its outputs on in portions, so that later steps need not wait for its end.

The worker keeps the paused generator and answers. It is sent the task again once there is room, with the number of
outputs that were delivered. A worker without the generator starts a new one and passes over that many.
"""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator
from typing import Any

from curator_exec._authoring.context import TaskId, active
from curator_exec._authoring.stage import ProcessingStage
from curator_exec._model.settings import Settings
from curator_exec._worker.bundle import Bundle
from curator_exec._worker.outbox import PART_BYTES, Outbox


def can_pause(stage: ProcessingStage[Any, Any], settings: Settings) -> bool:
    """Skipping, retrying and the limits all apply to a call as a whole, so they rule portions out."""
    is_limited = settings.retries or settings.timeout_s or settings.max_calls or settings.concurrent
    return stage._can_pause and settings.on_error == "raise" and not is_limited


class PausedCalls:
    """One worker's paused generators.

    Attributes:
        paused_at: Set when a call pauses: how many outputs it has given in all.
    """

    def __init__(self) -> None:
        self.paused_at = 0
        # By task and outputs delivered: the next output, which shows that the call is not over, and the generator.
        self._calls: dict[tuple[TaskId, int], tuple[Any, Iterator[Any]]] = {}

    def portion(
        self, bundle: Bundle, task_id: TaskId, fresh: Iterator[Any], outbox: Outbox
    ) -> Generator[Any, None, None]:
        """The call's next outputs, after a None for each earlier one, so that all keep their ids."""
        start, outputs = bundle.delivered.get(task_id, 0), fresh
        head: list[Any] = []
        if paused := self._calls.pop((task_id, start), None):
            head, outputs = [paused[0]], paused[1]
        elif start:
            if not (head := list(itertools.islice(fresh, start, start + 1))):
                raise RuntimeError(
                    "its worker was lost, and on a new one the task gave fewer outputs than before"
                )
            if call := active.call:
                call.reports.clear()  # They were counted with the earlier portions.
                call.dropped = None if call.dropped is None else []
        yield from itertools.repeat(None, start)
        for number, output in enumerate(itertools.chain(head, outputs), start):
            if number > start and bundle.may_pause and outbox.nbytes >= PART_BYTES:
                self._calls[task_id, number], self.paused_at = (output, outputs), number
                return
            yield output

    def clear(self) -> None:
        """Close the generators."""
        self._calls.clear()
