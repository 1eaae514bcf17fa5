"""Tells writers what a run is made from, so that they replace only what was made of the same sources."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from curator_exec._driver.hooks import blamed_on
from curator_exec._driver.inputs import Inputs
from curator_exec._driver.options import RunOptions
from curator_exec._identity.sources import SourceKeys
from curator_exec._identity.state import state_of
from curator_exec._identity.walk import Walk
from curator_exec._planning.paths import OwnedPaths
from curator_exec._spec.spec import BarrierSpec, PipelineSpec, StageSpec
from curator_exec._util.identity import UnstableError, describe, digest
from curator_exec._util.secrets import is_secret_name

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
        return paths.input_files() if paths.inputs() else dict.fromkeys(_values_of(spec.stages[0]), "")
    tasks = given if isinstance(given, Sequence) and len(given) <= _MOST_INPUTS else [inputs.first()]
    key = options.key or _name_or_itself
    version = SourceKeys(options.key) if options.checkpoint_dir is not None else lambda _: ""
    return {f"input #{_digest(key(task))}": _tried(version, task) for task in tasks}


def _values_of(source: StageSpec | BarrierSpec) -> list[str]:
    """A source stage stays the same source when its code is edited, but not when a value that it uses changes."""
    if sample := getattr(source.stage, "_data_sample", None):
        with blamed_on(source.name, "process"):
            return [f"{source.name} #{_digest(sample())}"]
    walk = Walk()
    values = {name: walk.argument(name, held.value) for name, held in state_of(source.stage).items()}
    walk.argument("its class", type(source.stage))
    values |= {label: "".join(texts) for label, texts in walk.code.items() if " in " in label}  # Captured.
    named = (
        f"{name} #{_digest(text)}" for name, text in values.items() if not is_secret_name(name.split()[0])
    )
    return [source.name, *named]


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
