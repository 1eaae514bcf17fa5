"""Loads a step's stages in a worker, sets them up and tears them down."""

from __future__ import annotations

import fcntl
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from curator_exec._authoring.context import NodeInfo, WorkerInfo
from curator_exec._authoring.stage import ProcessingStage
from curator_exec._worker.attempts import check_main_thread
from curator_exec._worker.events import WorkerContext, WorkerEvent
from curator_exec._worker.faults import error_info
from curator_exec._worker.forks import exit_if_forked
from curator_exec._worker.log_capture import LogCapture
from curator_exec._worker.messages import Assignment, ErrorInfo


class Hooks:
    """The stages of one worker. `call` runs a hook with its arguments, where the stage's calls will run.

    Attributes:
        stages: Those that are set up.
        dropped_writer: The stage that takes their dropped rows, if the run keeps them.
    """

    def __init__(
        self, assignment: Assignment, context: WorkerContext, logs: LogCapture, call: Callable[..., None]
    ) -> None:
        self._assignment, self._context, self._logs, self._call = assignment, context, logs, call
        self.stages: list[ProcessingStage[Any, Any]] = []
        self.dropped_writer: ProcessingStage[Any, Any] | None = None

    def set_up(self, is_stopped: Callable[[], bool]) -> WorkerEvent:
        """Load each stage, prepare the node for it if no worker has, and set it up."""
        context, seconds = self._context, dict[str, float]()
        worker = WorkerInfo(node_id=context.node_id, worker_id=context.worker_id, devices=context.devices)
        if (check := self._assignment.node_check) and (problem := check.problem(context.folder)):
            fault = ErrorInfo(stage=self._assignment.settings[0].name, task_id=None, error=problem)
            return context.event("failed", fault=fault, fatal=True, setup_s=seconds)
        for k, settings in enumerate(self._assignment.settings):
            if is_stopped():
                break
            started, hook, self._logs.stage = time.monotonic(), "loading the stage on a worker", settings.name
            try:
                with self._logs.listening():
                    stage = pickle.loads(self._assignment.stages[k])
                    if not k and self._assignment.dropped_writer:
                        self.dropped_writer = pickle.loads(self._assignment.dropped_writer)
                with self._logs.listening():  # Again, as the stage's module may have imported loguru.
                    hook = "setup_on_node"
                    self._prepare_node(k, stage)
                    hook = "setup"
                    self._call(stage.setup, worker)
            except (Exception, SystemExit) as error:
                exit_if_forked(error)
                check_main_thread(error, settings)
                fault = error_info(settings.name, error, hook=hook)
                return context.event("failed", fault=fault, fatal=hook != "setup", setup_s=seconds)
            self.stages.append(stage)
            seconds[settings.name] = time.monotonic() - started
        return context.event("ready", setup_s=seconds)

    def tear_down(self) -> ErrorInfo | None:
        """Tear down each stage that was set up, last first. Returns the first failure."""
        fault = None
        while self.stages:
            stage = self.stages.pop()
            self._logs.stage = self._assignment.settings[len(self.stages)].name
            try:
                with self._logs.listening():
                    self._call(stage.teardown)
            except (Exception, SystemExit) as error:
                exit_if_forked(error)
                fault = fault or error_info(self._logs.stage, error, hook="teardown")
        return fault

    def _prepare_node(self, k: int, stage: ProcessingStage[Any, Any]) -> None:
        """The first worker to take the node's lock runs the hook. If it dies there, the next one does."""
        if type(stage).setup_on_node is ProcessingStage.setup_on_node:
            return
        with open(Path(self._context.folder, f"node-{self._assignment.step}-{k}"), "a+") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX)
            marker.seek(0)
            if (outcome := marker.read()) == "ready":
                return
            if outcome:
                raise RuntimeError(outcome)
            try:
                hook = pickle.loads(self._assignment.stages[k]).setup_on_node
                self._call(hook, NodeInfo(node_id=self._context.node_id))
            except Exception as error:
                check_main_thread(error, self._assignment.settings[k])
                marker.write(f"another worker on this node got {error!r}")
                raise
            marker.write("ready")
