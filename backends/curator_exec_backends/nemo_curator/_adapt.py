"""Curator's stages in our pipelines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nemo_curator.core.utils import ignore_ray_head_node
from nemo_curator.stages import base

from curator_exec import CompositeStage, ProcessingStage, SpecError
from curator_exec_backends.nemo_curator._documents import DocumentBoundary
from curator_exec_backends.nemo_curator._settings import SettingsMapper
from curator_exec_backends.nemo_curator._stage import CuratorStage, name_of, wrap


class _Composite(CompositeStage):
    def __init__(self, name: str, children: Sequence[CuratorStage]) -> None:
        self._name, self._children = name, children

    def _default_name(self) -> str:
        return self._name

    def decompose(self) -> Sequence[CuratorStage]:
        return self._children


def adapt(stage: Any) -> ProcessingStage[Any, Any] | CompositeStage:
    """A NeMo Curator stage, source or composite as a stage for our `Pipeline`, with its settings mapped.

    It takes and returns our `DocumentBatch`. Curator's other kinds of task pass as they are.

    Settings are mapped as `Executor` describes. Rows are converted through Arrow, so a field must have one type in a
    batch, and an absent key or a NaN comes back as null. A path becomes a `FileGroupTask`. `_metadata` is kept only
    within one adapted composite. Adding an input shifts the later tasks' ids, and with them the file names of Curator's
    writers. A preview leaves those writers out, but does run Curator's downloads.
    """
    if isinstance(stage, type) and issubclass(stage, base.ProcessingStage):
        raise SpecError(f"adapt: {stage.__name__} is a class: pass an instance, {stage.__name__}(...)")
    if not isinstance(stage, base.ProcessingStage):
        raise SpecError(
            f"adapt: {stage!r:.80} is not a NeMo Curator stage. Our own stages need no adapting, and one of "
            "Curator's filters or modifiers goes inside ScoreFilter(...) or Modify(...)"
        )
    mapper = SettingsMapper({}, ignore_head_node=ignore_ray_head_node())
    wrapped = wrap([stage], DocumentBoundary(), mapper)
    return _Composite(name_of(stage), wrapped) if isinstance(stage, base.CompositeStage) else wrapped[0]
