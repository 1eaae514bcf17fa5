"""Runs each phase as one serving pipeline of cosmos-xenna, with a stage for each step."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import TYPE_CHECKING

from curator_exec.backend import Node, PoolLayout, StepSpec
from curator_exec_backends._ray.backend import NativeBackend
from curator_exec_backends._ray.engine_plan import EnginePlan
from curator_exec_backends._ray.native import NativeScheduler
from curator_exec_backends.xenna.translate import translate

if TYPE_CHECKING:
    from curator_exec_backends._ray.execution import Execution, Launch

__all__ = ["XennaBackend"]

_VERSION = "0.5.12"  # `pipeline`, `pool` and `autoscaler` each use a private part of this release.


class _Xenna(NativeScheduler):
    name = "Xenna"
    latency_s = 0.06

    def translate(
        self, steps: Sequence[StepSpec], pools: Sequence[PoolLayout], nodes: Sequence[Node]
    ) -> Sequence[EnginePlan]:
        return translate(steps, pools, nodes)

    def load(self) -> None:
        from curator_exec_backends.xenna.importing import import_quietly

        import_quietly()

    def launch(self, launch: Launch) -> Execution:
        self.load()
        from curator_exec_backends.xenna.pipeline import PipelineExecution

        return PipelineExecution(launch)


class XennaBackend(NativeBackend):
    """The backend "xenna", which lets cosmos-xenna schedule the work. Its options are those of `RayActorPoolBackend`.

    It needs the `xenna` extra. Xenna's own status tables and most of its metrics are not available.
    """

    name = "xenna"
    _scheduler = _Xenna()

    def missing(self) -> str | None:
        try:
            found = metadata.version("cosmos-xenna")
        except metadata.PackageNotFoundError:
            found = None
        if found == _VERSION:
            return None
        python = "" if sys.version_info >= (3, 12) else ", in an environment with Python 3.12 or later"
        has = f" (this one has {found})" if found else ""
        if found and importlib.util.find_spec("nemo_curator"):
            return (
                f"the backend 'xenna' needs cosmos-xenna {_VERSION}{has}, and NeMo Curator pins an older one. "
                "Use the backend 'ray_actor_pool' or 'ray_data', or install curator-exec[xenna] first and then "
                f"nemo-curator with --no-deps{python}"
            )
        return (
            f"the backend 'xenna' needs cosmos-xenna {_VERSION}{has}: install curator-exec[xenna], "
            f'as with pip install ".[xenna]" in its folder{python}'
        )
