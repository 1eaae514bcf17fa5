"""Decides which failures end a run."""

from __future__ import annotations

from collections import Counter

from curator_exec._authoring.context import FailedPart
from curator_exec._driver.stats import StatsCollector
from curator_exec._model.errors import StageError
from curator_exec._planning.engine import Notice
from curator_exec._spec.spec import PipelineSpec
from curator_exec._worker.events import WorkerEvent
from curator_exec._worker.ids import format_id
from curator_exec._worker.messages import ErrorInfo

# A step is given up when this many more set-ups fail in a row on a node than it has workers there.
_SPARE_SETUPS = 2


def error_of(fault: ErrorInfo, preface: str = "") -> StageError:
    """The error that ends a run because of `fault`. Its cause is the stage's exception, if that is at hand."""
    task_id = None if fault.task_id is None else format_id(fault.task_id)
    error = StageError(fault.stage, task_id, preface + fault.error, fault.traceback, fault.input)
    error.__cause__ = fault.cause.error
    return error


class FailurePolicy:
    """Applies `on_error` and `max_failures` to tasks, and the rule about failed set-ups to workers."""

    def __init__(self, spec: PipelineSpec, stats: StatsCollector) -> None:
        self._steps, self._stats = spec.steps, stats
        self._settings = {stage.name: stage.settings for step in spec.steps for stage in step.stages}
        self._failed_setups: Counter[tuple[int, str]] = Counter()

    def task_failed(self, fault: ErrorInfo) -> StageError | None:
        """Record the failure. Returns the error, if the run must end."""
        too_many = self._recorded(fault)
        return error_of(fault) if self._settings[fault.stage].on_error == "raise" else too_many

    def part_failed(self, stage: str, part: FailedPart) -> StageError | None:
        """Record the failure of a part of a task. Only `max_failures` makes it end the run."""
        return self._recorded(ErrorInfo(stage=stage, rows=1 if part.input else None, **part._asdict()))

    def _recorded(self, fault: ErrorInfo) -> StageError | None:
        settings = self._settings[fault.stage]
        self._stats.fail(fault)
        if settings.max_failures is not None and self._stats.of(fault.stage).failed > settings.max_failures:
            return error_of(fault, f"more than max_failures={settings.max_failures} tasks failed; the last: ")
        return None

    def worker_changed(self, event: WorkerEvent) -> None:
        """Record the event. Raises for a failed hook, unless it was a set-up that another worker may yet get through."""
        self._stats.worker(event)
        where, fault, is_fatal = (event.step, event.node_id), event.fault, event.fatal
        if event.kind == "ready":
            del self._failed_setups[where]
        elif event.crash and not fault and (event.crash.hook or not self._stats.was_ready(event.worker_id)):
            hook, name = event.crash.hook or "setup", self._steps[event.step].name
            fault = ErrorInfo(
                stage=name, task_id=None, error=f"the worker died in {hook}: {event.crash.cause}"
            )
            is_fatal = hook == "teardown"  # What the stage had yet to save is lost.
        if fault:
            self._failed_setups[where] += 1
            if is_fatal or self._failed_setups[where] > max(self._stats.alive(*where), 1) + _SPARE_SETUPS:
                raise error_of(fault)
            self._stats.notice(Notice(f"{error_of(fault).summary}; trying again on a new worker"))
