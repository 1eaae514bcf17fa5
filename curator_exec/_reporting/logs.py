"""Gets stages' loguru messages to the caller's handlers, tagged with the stage, and adds no handler."""

from __future__ import annotations

import contextlib
import importlib.machinery
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from curator_exec._reporting.formatting import printable
from curator_exec._util.secrets import hidden
from curator_exec._worker.log_capture import running_stage
from curator_exec._worker.messages import LogLine


def tagged(stage: str, text: str) -> str:
    """A stage's line, as the user sees it."""
    return f"[{printable(stage)}] {hidden(text, queries=False)}"


def emit(line: LogLine) -> None:
    """Log again what a stage logged in another process."""
    from loguru import logger

    def as_in_the_worker(record: Any) -> None:
        record["level"].name = line.channel
        record.update(name="curator_exec", function="worker", line=0)  # This call's place would mislead.

    level: str | int = line.channel
    try:
        logger.level(line.channel)
    except ValueError:  # A number, or a level that only the worker has defined.
        level = line.level or "INFO"
    logger.patch(as_in_the_worker).bind(stage=line.stage).log(level, tagged(line.stage, line.text))


class _Patcher:
    """Sees each record before the handlers do. Runs that overlap share one.

    Importing loguru is slow, so until something else does, this waits for it as an import hook.
    """

    def __init__(self) -> None:
        self.runs: list[Callable[[], None]] = []
        self._core: Any = None
        self._theirs: Callable[[Any], None] | None = None

    def install(self) -> None:
        self._stderr = sys.stderr
        if loguru := sys.modules.get("loguru"):
            self._patch(loguru)
        else:
            sys.meta_path.insert(0, self)

    def uninstall(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        if self._core and self._core.patcher is self:
            self._core.patcher = self._theirs

    def _patch(self, loguru: Any) -> None:
        self._core = loguru.logger._core  # `configure` can set a patcher, but not read or unset it.
        if self._core.patcher is not self:
            self._theirs, self._core.patcher = self._core.patcher, self

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == "loguru" else None
        if spec:
            load = spec.loader.exec_module

            def load_and_patch(module: Any) -> None:
                # The default handler keeps sys.stderr, which is not the caller's while a stage runs.
                with contextlib.redirect_stderr(self._stderr):
                    load(module)
                self._patch(module)

            spec.loader.exec_module = load_and_patch
        return spec

    def __call__(self, record: Any) -> None:
        for erase_progress in list(self.runs):
            erase_progress()
        if self.runs and (stage := running_stage()):
            record["message"] = tagged(stage, record["message"])
            record["extra"].setdefault("stage", stage)
        if self._theirs:
            self._theirs(record)

    def __reduce__(self) -> tuple[Any, ...]:
        """A logger that is pickled during a run is the caller's own, without this."""
        return operator.getitem, ([self._theirs], 0)


_patcher, _installing = _Patcher(), threading.RLock()


@contextlib.contextmanager
def watching(erase_progress: Callable[[], None]) -> Iterator[None]:
    """Inside the block, tag what stages log in this process, and call `erase_progress` before any message."""
    with _installing:
        if not _patcher.runs:
            _patcher.install()
        _patcher.runs.append(erase_progress)
    try:
        yield
    finally:
        with _installing:
            _patcher.runs.remove(erase_progress)
            if not _patcher.runs:
                _patcher.uninstall()
