"""A pipeline from a file: it applies `--set`, names the file in errors, and compiles once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from curator_exec._authoring.composite import Member, Parent
from curator_exec._authoring.stage import Stage
from curator_exec._config.overrides import Override, with_settings
from curator_exec._config.problems import errors_at
from curator_exec._model.paths import PathUse
from curator_exec._pipeline import Pipeline

if TYPE_CHECKING:
    from curator_exec._spec.spec import PipelineSpec


class LoadedPipeline(Pipeline):
    """`pipeline`, as defined at `place`. `arguments` has those of a YAML file's stages, for suggestions."""

    def __init__(
        self,
        pipeline: Pipeline,
        place: str,
        overrides: Sequence[Override],
        arguments: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        super().__init__(pipeline.name, pipeline.stages)
        self._place, self._overrides, self._arguments = place, overrides, arguments
        self._specs: dict[tuple[bool, bool], PipelineSpec] = {}

    def compile_for(self, options: Mapping[str, object], *, has_inputs: bool) -> PipelineSpec:
        """The spec that a run with these options will use."""
        follows_sources = bool(options.get("checkpoint_dir") or options.get("shard"))
        return self._compile(bool(options.get("fuse", True)), follows_sources and not has_inputs)

    def declare(self, *paths: PathUse) -> None:
        """Add files of the command's own to those that a run checks against its stages' paths."""
        self._paths = (*self._paths, *paths)

    def _expand(self, swap: Callable[[Parent], Stage] | None = None) -> list[Member]:
        with errors_at(self._place):
            members = super()._expand(swap)
        return with_settings(members, self._overrides, self._arguments)

    def _compile(self, fuse: bool, split_source: bool) -> PipelineSpec:
        from curator_exec._spec.compiler import compile_members

        if (fuse, split_source) not in self._specs:
            members = self._expand()
            with errors_at(self._place):
                self._specs[fuse, split_source] = compile_members(
                    self.name, members, fuse=fuse, split_source=split_source
                )
        return self._specs[fuse, split_source]
