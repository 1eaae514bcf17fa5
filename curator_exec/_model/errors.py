"""The exception tree."""

from __future__ import annotations

from collections.abc import Iterable

from curator_exec._util.secrets import hidden


class CuratorError(Exception):
    """Base of every error that curator-exec raises."""


class SpecError(CuratorError, ValueError):
    """A stage, pipeline or config is wrong. `problems` lists every fault found."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return hidden(self.problems[0])
        return hidden("\n  - ".join([f"{len(self.problems)} problems:", *self.problems]))


class UnsupportedError(CuratorError):
    """The chosen backend is not installed, or cannot honour a setting."""


class CapacityError(CuratorError):
    """The workers that a pipeline needs do not fit on the cluster."""


class StageError(CuratorError):
    """A stage failed. On the `local` backend, `__cause__` is the stage's own exception.

    Attributes:
        stage: The stage's name.
        task_id: The task that it failed on, or None if it failed in a hook.
        error: The exception's type and message.
        traceback: The worker's traceback.
        input: A short view of the task.
    """

    def __init__(
        self, stage: str, task_id: str | None, error: str, traceback: str = "", input: str = ""
    ) -> None:
        super().__init__(stage, task_id, error, traceback, input)
        self.stage = stage
        self.task_id = task_id
        self.error = error
        self.traceback = traceback
        self.input = input

    @property
    def summary(self) -> str:
        """The message without the worker's traceback."""
        where = "" if self.task_id is None else f" on task {self.task_id}"
        shown = f" (input: {self.input})" if self.input else ""
        return hidden(f"stage {self.stage!r} failed{where}{shown}: {self.error}")

    def __str__(self) -> str:
        return f"{self.summary}\n\n{hidden(self.traceback)}".rstrip()


class BackendError(CuratorError):
    """The engine, the cluster or the checkpoint's storage failed; no stage is to blame."""


def nearest(word: object, known: Iterable[str]) -> str | None:
    """The known name that `word` is most likely a misspelling of."""
    import difflib

    by_lower = {choice.lower(): choice for choice in sorted(known)}
    close = difflib.get_close_matches(str(word).lower(), by_lower, n=1)
    return by_lower[close[0]] if close else None


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that helps with a misspelt name: the nearest match, or else all the choices."""
    choices = sorted(known)
    if (close := nearest(word, choices)) is not None:
        return f"Did you mean {close!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "None is accepted here."
