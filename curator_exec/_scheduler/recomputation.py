"""Computes tasks again whose stored data was lost. Their sources run anew, and only the lost tasks are kept."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from curator_exec._authoring.context import TaskId
from curator_exec._model.errors import BackendError
from curator_exec._scheduler.steps import PhaseState
from curator_exec._worker.crashes import MOST_DEATHS
from curator_exec._worker.ids import describe_ids
from curator_exec._worker.queues import Recomputation, Slice


class Recomputer:
    """The recomputations of one phase. The driver hears nothing of them."""

    def __init__(self, state: PhaseState) -> None:
        self._state = state
        self._losses: Counter[tuple[int, TaskId]] = Counter()

    def keep_only(self, node_ids: set[str]) -> None:
        """Compute again the queued tasks that were stored on machines other than these."""
        for position, step in enumerate(self._state.steps):
            self.start(
                position, step.queue.remove(lambda s: s.node_id is not None and s.node_id not in node_ids)
            )

    def start(self, position: int, lost: Sequence[Slice]) -> None:
        """Queue the sources of tasks that were lost from the queue at `position`."""
        wanted: dict[int, set[TaskId]] = {}
        for piece in lost:
            if (earlier := piece.recomputation) is None:
                wanted.setdefault(position, set()).update(piece.ids)
                continue
            ids = set(piece.ids)
            under = {i for i in earlier.wanted if any(i[:n] in ids for n in range(len(i) + 1))}
            earlier.wanted -= under
            earlier.under_way -= len(piece)
            wanted.setdefault(earlier.position, set()).update(under)
        for at, ids in wanted.items():
            if not ids:
                continue
            self._losses[at, min(ids)] += 1
            if self._losses[at, min(ids)] > MOST_DEATHS:
                raise BackendError(f"the engine keeps losing the stored data of {describe_ids(ids)}")
            job = Recomputation(at, ids, {i[:n] for i in ids for n in range(len(i) + 1)})
            for source in dict.fromkeys(source for piece in lost for source in piece.sources):
                if positions := _among(source.ids, job.lineage):
                    job.under_way += len(positions)
                    self._state.steps[source.step].queue.add(Slice(source, positions, (source,), job))

    def follow(self, job: Recomputation, position: int, outputs: Sequence[Slice], consumed: int) -> None:
        """Queue at `position` those of a step's outputs that are wanted, or lead to what is."""
        arrived = position == job.position
        for output in outputs:
            piece = output.part(_among(output.ids, job.wanted if arrived else job.lineage))
            if arrived:
                job.wanted.difference_update(piece.ids)
            else:
                piece.recomputation = job
                job.under_way += len(piece)
            if piece.positions:
                self._state.queue_at(position).add(piece)
        job.under_way -= consumed
        if job.wanted and not job.under_way:
            raise BackendError(
                f"a node was lost with {describe_ids(job.wanted)}, and running the stages up to "
                f"{self._state.steps[job.position - 1].pool.step.name!r} again gave other tasks"
            )


def _among(ids: Sequence[TaskId], wanted: set[TaskId]) -> list[int]:
    return [n for n, task_id in enumerate(ids) if task_id in wanted]
