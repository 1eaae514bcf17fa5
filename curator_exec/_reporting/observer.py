"""Tells the user what a run is doing."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence

from curator_exec._reporting.result import RunResult
from curator_exec._runtime.messages import Line

Gauges = Sequence[tuple[str, Mapping[str, str], float]]


class Observer:
    """Follows one run. The driver calls it from its own thread."""

    def __init__(
        self, result: RunResult, *, progress: bool | None, report: str | os.PathLike[str] | None
    ) -> None:
        self._result = result
        self._out, self._err = sys.stdout, sys.stderr

    def update(self, publish: Callable[[Gauges], None]) -> None:
        """The result has new figures. Called a few times a second, and once more when the workers are gone."""

    def relay(self, line: Line) -> None:
        """Pass on what a stage printed or logged."""
        print(f"[{line.stage}] {line.text}", file=self._out if line.channel == "stdout" else self._err)

    def tell(self, text: str) -> None:
        """Say something that the user should see, whatever the progress setting."""
        print(f"curator-exec: {text}", file=self._err, flush=True)

    def close(self) -> None:
        """The run has ended, in whatever way."""
        if self._result.failures and self._result.status == "finished":
            self.tell(f"{len(self._result.failures)} tasks failed and were skipped")
