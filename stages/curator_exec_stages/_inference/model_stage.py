"""The base of the stages that run a model on each row's text."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from curator_exec import PathUse, RunInfo
from curator_exec_stages._base.model_folder import ModelFolder, model_problems
from curator_exec_stages._base.text_stage import TextStage

if TYPE_CHECKING:
    from curator_exec_stages._inference.passes import Passes


@dataclasses.dataclass(kw_only=True, eq=False)
class ModelStage(TextStage):
    """Finds the model, and makes it part of the stage's identity. A subclass's `setup` sets `_passes`."""

    model: str | os.PathLike[str] = dataclasses.field(kw_only=False)
    revision: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._model = ModelFolder(self.model, self.revision)
        self.model = self._model.name
        self._passes: Passes | None = None

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from model_problems(self.model, self.revision)

    def params(self) -> Mapping[str, Any]:
        return {**super().params(), **self._model.params()}

    def declared_paths(self) -> Iterable[PathUse]:
        return self._model.declared_paths()

    def before_run(self, run: RunInfo) -> None:
        self._model.pin()

    def teardown(self) -> None:
        self._passes = None

    def _loaded(self) -> Passes:
        if self._passes is None:
            raise RuntimeError("the model is not loaded: run this stage in a pipeline, or call setup first")
        return self._passes
