"""Which of a run's workers exist now."""

from __future__ import annotations

from curator_exec._reporting.result import RunResult, WorkerRecord


class Census:
    """Looks only at workers that are new or were alive last time: with `max_calls`, a run has had very many."""

    def __init__(self, result: RunResult) -> None:
        self._records = result._workers
        self._seen = 0
        self._alive: list[WorkerRecord] = []

    def alive(self) -> list[WorkerRecord]:
        """The workers that are starting or ready."""
        new = self._records[self._seen :]
        self._seen += len(new)
        self._alive = [record for record in self._alive + new if record.ended_s is None]
        return self._alive
