"""The owner of a run's `RunResult`. Nothing else in the driver, and no engine, writes to it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from curator_exec._planning.engine import Notice, StepLoad
from curator_exec._reporting.observer import Observer
from curator_exec._reporting.result import Failure, RunResult, StageStats, StepStatus, WorkerRecord
from curator_exec._spec.spec import PipelineSpec
from curator_exec._worker.dropped import UNTRACED
from curator_exec._worker.events import WorkerEvent
from curator_exec._worker.ids import format_id
from curator_exec._worker.messages import ErrorInfo, StageCounters, add_counts


def new_result(spec: PipelineSpec, backend: str, run_id: str) -> RunResult:
    """The result of a run that has not begun."""
    return RunResult(
        name=spec.name,
        backend=backend,
        run_id=run_id,
        spec=spec,
        stages={stage.name: StageStats() for stage in spec.stages},
        steps=[StepStatus(spec=step) for step in spec.steps],
    )


class StatsCollector:
    """Turns events into counts, notes and the workers' timeline, and shows them through `observer`."""

    def __init__(self, result: RunResult, observer: Observer) -> None:
        self._result, self.observer = result, observer
        self._began = time.monotonic()
        self._records: dict[str, WorkerRecord] = {}
        self._alive: Counter[tuple[int, str]] = Counter()
        self._ready: Counter[tuple[int, str]] = Counter()

    @property
    def failures(self) -> int:
        """How many tasks have failed."""
        return sum(stats.failed for stats in self._result.stages.values())

    def of(self, stage: str) -> StageStats:
        """A stage's counts, to be read."""
        return self._result.stages[stage]

    def alive(self, step: int, node_id: str) -> int:
        """How many workers a step has on a node."""
        return self._alive[step, node_id]

    def unfinished_teardown(self) -> str | None:
        """The name of a step with a worker that was set up and has not ended."""
        return next((self._result._steps[step].spec.name for (step, _), n in self._ready.items() if n), None)

    def was_ready(self, worker_id: str) -> bool:
        """Whether a worker has got through its set-up."""
        return worker_id in self._records and self._records[worker_id].ready_s is not None

    def notice(self, notice: Notice, *, aloud: bool = True) -> None:
        """Tell the user something. What is kept is told once."""
        if notice.text in self._result.notes:
            return
        if notice.kept:
            self._result.notes.append(notice.text)
        if aloud:
            self.observer.tell(notice.text)

    def count(self, stage: str, counters: StageCounters) -> None:
        """Add to a stage's counts."""
        add_counts(self._result.stages[stage], counters)

    def count_earlier(self, counts: Mapping[str, StageCounters], uncounted: int = 0) -> None:
        """Add the counts of work that the checkpoint held as finished. `uncounted` sources came without any."""
        for stage, counters in counts.items():
            add_counts(self._result._earlier.setdefault(stage, StageStats()), counters)
        self._result._uncounted += uncounted

    def name_untraced_rows(self) -> None:
        """At the end of a run with `write_dropped`: name the stages whose dropped rows could not all be found."""
        for name, stats in self._result.stages.items():
            if rows := stats.metrics.get(UNTRACED):
                text = (
                    f"stage {name!r} gave {rows:,} fewer rows than it got, and built them anew, so write_dropped "
                    "cannot tell whether it dropped any. If it does, have it use batch.drop_rows(reasons)"
                )
                self.notice(Notice(text))

    def fail(self, fault: ErrorInfo) -> None:
        """List a task that a stage gave up on."""
        self._result.stages[fault.stage].failed += 1
        self._result.failures.append(
            Failure(
                stage=fault.stage,
                task_id=format_id(fault.task_id or ()),
                error=fault.error,
                traceback=fault.traceback,
                input=fault.input,
                rows=fault.rows,
                files=fault.files,
                kept=fault.task,
            )
        )

    def skipped(self, sources: int) -> None:
        """Note how many sources the checkpoint held as finished."""
        self._result.sources_skipped = sources

    def worker(self, event: WorkerEvent) -> None:
        """Follow a worker's life. Its events may come in any order."""
        now, where = self._clock(), (event.step, event.node_id)
        if (record := self._records.get(event.worker_id)) is None:
            record = WorkerRecord(id=event.worker_id, step=event.step, node_id=event.node_id, asked_s=now)
            self._records[record.id] = record
            self._result._workers.append(record)
            self._alive[where] += 1
        record.busy_s += event.seconds
        record.tasks += event.tasks
        is_alive = record.ended_s is None
        is_replaced = (is_alive and (event.kind == "died" or event.spent)) or (
            event.kind == "ready" and record.ready_s is not None
        )
        if event.kind == "ready" and record.ready_s is None:
            record.ready_s = now if record.ended_s is None else record.ended_s
            self._ready[where] += is_alive
        elif event.kind in ("ended", "died") and is_alive:
            record.ended_s, record.died = now, event.kind == "died"
            self._alive[where] -= 1
            self._ready[where] -= record.ready_s is not None
        for stage in self._result._steps[event.step].spec.stages:
            stats = self._result.stages[stage.name]
            stats.restarts += is_replaced
            if event.kind == "ready":
                most = stats.workers_per_node.get(event.node_id, 1)
                stats.workers_per_node[event.node_id] = max(most, self._ready[where])
            stats.setup_s += event.setup_s.get(stage.name, 0) if event.setup_s else 0
            stats.peak_memory = max(stats.peak_memory, event.peak_memory)
        for line in event.lines:
            self.observer.relay(line)

    def load(self, load: StepLoad) -> None:
        """Take in what the engine says about a step."""
        status = self._result._steps[load.step]
        status.queued, status.pending = load.queued, load.pending
        status.waiting, status.held_back = load.waiting, load.held_back

    def progress(self, step: int, *, left: int | None, finished: bool) -> None:
        """Note how many tasks a step has yet to do, if that is known."""
        status = self._result._steps[step]
        status.finished = finished
        status.total = None if left is None else self.of(status.spec.stages[0].name).tasks_in + left
        status.workers = sum(count for (index, _), count in self._ready.items() if index == step)
        if finished:
            self.load(StepLoad(step=step))

    def publish(self, observe: Callable[[Sequence[tuple[str, Mapping[str, str], float]]], None]) -> None:
        """Show the figures as they are now."""
        self._result.seconds = self._clock()
        self.observer.update(observe)

    def close(self, error: BaseException | None) -> None:
        """The run has ended, with `error` unless it finished."""
        result = self._result
        result.status = (
            "finished" if error is None else "failed" if isinstance(error, Exception) else "stopped"
        )
        result.error = (str(error) or repr(error)) if isinstance(error, Exception) else None
        result.seconds = self._clock()
        result.failures.sort(key=lambda f: [int(n) for n in f.task_id.split(".") if n.isdigit()])
        self.observer.close()

    def _clock(self) -> float:
        return time.monotonic() - self._began
