"""A YAML file's pipeline, for use from Python."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Unpack

from curator_exec._config.job import importable
from curator_exec._config.loaded import LoadedPipeline
from curator_exec._config.yaml_job import load_config
from curator_exec._driver.options import RunKeywords
from curator_exec._model.errors import SpecError
from curator_exec._pipeline import Pipeline, Stream
from curator_exec._planning.registry import find_backend

if TYPE_CHECKING:
    from curator_exec._reporting.result import RunResult


class YamlPipeline(Pipeline):
    """Its stages can be changed like any pipeline's. What else the file says gives the defaults of its runs."""

    def __init__(self, path: str) -> None:
        with load_config(os.path.abspath(os.path.expanduser(path)), ()) as job:
            super().__init__(job.pipeline.name, job.pipeline.stages)
        self._job = job

    def run(self, inputs: Iterable[Any] | None = None, **options: Unpack[RunKeywords]) -> RunResult:
        with self._importable():
            return self._job.run(
                LoadedPipeline(self, self._job.path, ()), inputs, self._with_defaults(options)
            )

    def stream(self, inputs: Iterable[Any] | None = None, **options: Unpack[RunKeywords]) -> Stream:
        keywords = self._with_defaults(options)
        if (self._job.cluster and not keywords.get("address")) or isinstance(
            keywords.get("keep_failed"), str
        ):
            raise SpecError(f"{self._job.path} starts a cluster or names a file of failed tasks: use run()")
        return super().stream(self._job.inputs_or(inputs), **keywords)

    def preview(self, inputs: Iterable[Any] | None = None, rows: int = 1000) -> RunResult:
        with self._importable():
            return super().preview(self._job.inputs_or(inputs), rows)

    def _with_defaults(self, options: RunKeywords) -> Any:
        keywords = {**self._job.options, **options}
        if isinstance(backend := options.get("backend"), str | None):
            keywords["backend"] = self._job.find_backend(backend, has_address=bool(keywords.get("address")))
        else:
            keywords["backend"] = find_backend(backend)
        return keywords

    def _importable(self) -> contextlib.AbstractContextManager[None]:
        return importable(os.path.dirname(os.path.realpath(self._job.path)), os.getcwd())
