"""Reads a pipeline from a YAML file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from curator_exec._config.arguments import convert
from curator_exec._config.job import Job, cluster_sections, importable
from curator_exec._config.overrides import Override
from curator_exec._config.problems import Problems, errors_at
from curator_exec._config.values import Value
from curator_exec._config.yaml_stages import build_pipeline
from curator_exec._driver.options import RunOptions
from curator_exec._model.errors import suggest

OPTIONS: dict[str, Any] = {
    "address": str | None,
    "checkpoint_dir": str | None,
    "on_change": str | None,
    "key": Callable[[Any], object] | None,
    "shard": str | None,
    "keep_failed": str | None,
    "fuse": bool,
    "startup_timeout_s": float,
    "grace_s": float,
    "progress": bool,
    "report": str | None,
    "write_dropped": str | None,
    "verbose": bool,
}
_KEYS = ("name", "stages", "inputs", "backend", *OPTIONS)


@contextlib.contextmanager
def load_config(path: str, overrides: Sequence[Override]) -> Iterator[Job]:
    """The job in a YAML file. Inside the block, the modules beside the file can be imported."""
    from curator_exec._config.documents import read_document  # A script needs no YAML.

    document = read_document(path)
    if not isinstance(document.data, dict):
        raise document.refusal(
            "expected a pipeline: `name:`, and a list of `stages:` that each have a `type:`"
        )
    with importable(str(Path(path).resolve().parent), os.getcwd()):
        yield _job(document, path, overrides)


def read_option(key: str, value: Value) -> Any:
    """A run option's checked value, from a file or a flag."""
    option = convert(value, OPTIONS[key], key)
    # `keep_failed` is a file here and a switch in Python. Slurm's variables are absent outside the job.
    if key != "keep_failed" and (key, option) != ("shard", "slurm"):
        keywords: Any = {key: option}
        with errors_at(value.place):
            RunOptions.checked(keywords)
    is_path = option and key in ("checkpoint_dir", "keep_failed", "report", "write_dropped")
    return os.path.expanduser(option) if is_path else option


def _job(document: Value, path: str, overrides: Sequence[Override]) -> Job:
    values: dict[str, Value] = document.data
    sections = cluster_sections() if values.keys() - set(_KEYS) else ()
    name, options, backend, inputs = Path(path).stem, {}, None, None
    with Problems() as problems:
        for key, value in values.items():
            with problems.noted():
                if key in OPTIONS:
                    options[key] = read_option(key, value)
                elif key == "name":
                    name = (convert(value, str | None, key) or "").strip() or name
                elif key == "backend":
                    backend = _backend(value)
                elif key == "inputs":
                    if not isinstance(value.data, list):
                        raise value.refusal(
                            "inputs takes a list of tasks. Leave it out if the first stage reads"
                        )
                    inputs = value.plain
                elif key not in (*_KEYS, *sections) and not key.startswith("x-"):
                    raise value.refusal(f"unknown key {key!r}. {suggest(key, [*_KEYS, *sections])}")
        clusters = [key for key in values if key in sections or (key == "address" and options.get(key))]
        if len(clusters) > 1:
            problems.add(
                values[clusters[1]].refusal(f"{' and '.join(clusters)} each name a cluster: keep one")
            )
        pipeline = build_pipeline(name, values.get("stages", Value(None, document.place)), overrides)
    cluster = next(((key, values[key]) for key in clusters if key in sections), None)
    return Job(path=path, pipeline=pipeline, inputs=inputs, options=options, backend=backend, cluster=cluster)


def _backend(value: Value) -> tuple[Value, Mapping[str, Value]] | None:
    if value.data is None:
        return None
    options = dict(value.data) if isinstance(value.data, dict) else {"name": value}
    if not isinstance((name := options.pop("name", value)).data, str) or not name.data:
        raise value.refusal("backend takes a name, or a mapping with `name:` and that backend's options")
    return name, options
