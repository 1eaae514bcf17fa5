"""Tells writers what a run is made from, so that they replace only what was made of the same sources."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from curator_exec._driver.inputs import Inputs
from curator_exec._planning.paths import OwnedPaths
from curator_exec._spec.spec import PipelineSpec
from curator_exec._util.identity import UnstableError, describe, digest, source_key

_MOST_INPUTS = 100_000


def sources_of(
    spec: PipelineSpec,
    paths: OwnedPaths,
    given: Iterable[Any] | None,
    inputs: Inputs | None,
    key: Callable[[Any], object] | None,
) -> dict[str, str]:
    """The value of `RunInfo.sources`. It holds paths and digests, and nothing of the data.

    Only the first input of an iterator is known before the work, so that one stands for all of them.
    """
    if not paths.has_folder:
        return {}
    if inputs is None:
        first = spec.stages[0]
        return paths.input_files() if paths.inputs() else {f"{first.name} #{_digest(first.stage.params())}": ""}
    tasks = given if isinstance(given, Sequence) and len(given) <= _MOST_INPUTS else [inputs.first()]
    return dict(_source(key(task) if key else task) for task in tasks)


def _source(task: object) -> tuple[str, str]:
    """A file, or a task that has a name, is still the same source after an edit."""
    if isinstance(task, str | os.PathLike):
        return f"input #{_digest(os.fspath(task))}", source_key(task, None)
    name = getattr(task, "name", None)
    if name and isinstance(name, str):
        return f"input #{_digest(name)}", _digest(task)
    return f"input #{_digest(task)}", ""


def _digest(value: object) -> str:
    try:
        return digest(describe(value))[:16]
    except UnstableError:
        return type(value).__name__
