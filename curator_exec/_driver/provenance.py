"""Tells writers what a run is made from, so that they replace only what was made of the same sources."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from curator_exec._driver.hooks import blamed_on
from curator_exec._driver.inputs import Inputs
from curator_exec._driver.options import RunOptions
from curator_exec._identity.sources import SourceKeys
from curator_exec._planning.paths import OwnedPaths
from curator_exec._spec.spec import BarrierSpec, PipelineSpec, StageSpec
from curator_exec._util.identity import UnstableError, describe, digest

_MOST_INPUTS = 100_000


def sources_of(
    spec: PipelineSpec,
    paths: OwnedPaths,
    given: Iterable[Any] | None,
    inputs: Inputs | None,
    options: RunOptions,
) -> dict[str, str]:
    """The value of `RunInfo.sources`. It holds paths and digests, and nothing of the data.

    Only the first input of an iterator is known before the work, so that one stands for all of them.
    """
    if not paths.has_folder:
        return {}
    if inputs is None:
        return paths.input_files() if paths.inputs() else {_name_of(spec.stages[0]): ""}
    tasks = given if isinstance(given, Sequence) and len(given) <= _MOST_INPUTS else [inputs.first()]
    key = options.key or _name_or_itself
    version = SourceKeys(options.key) if options.checkpoint_dir is not None else lambda _: ""
    return {f"input #{_digest(key(task))}": _tried(version, task) for task in tasks}


def _name_of(source: StageSpec | BarrierSpec) -> str:
    """A source stage stays the same source when its code is edited, but not when it is given other values."""
    with blamed_on(source.name, "process"):
        values = getattr(source.stage, "_data_sample", source.stage.params)()
    return f"{source.name} #{_digest(values)}"


def _name_or_itself(task: object) -> object:
    """A task that has a name is still the same source after an edit, as a file is."""
    name = None if isinstance(task, os.PathLike) else getattr(task, "name", None)
    return name if name and isinstance(name, str) else task


def _digest(value: object) -> str:
    return digest(_tried(describe, value))[:16]


def _tried(identify: Callable[[Any], str], value: object) -> str:
    try:
        return identify(value)
    except UnstableError:
        return type(value).__name__
