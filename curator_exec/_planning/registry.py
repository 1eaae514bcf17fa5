"""Finds backends by name, and refuses what the chosen one cannot do."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import sys
from typing import TYPE_CHECKING

from curator_exec._model.errors import BackendError, SpecError, UnsupportedError, suggest
from curator_exec._planning.backend import Backend

if TYPE_CHECKING:
    from curator_exec._model.cluster import Cluster
    from curator_exec._planning.plan import Plan
    from curator_exec._spec.spec import PipelineSpec

AUTO = "auto"
_GROUP = "curator_exec.backends"
_BUILT_IN = {  # Found without a search of the installed packages, which can take longer than a short run.
    "local": "curator_exec_backends.local:LocalBackend",
    "multiprocess": "curator_exec_backends.multiprocess:MultiprocessBackend",
}


def _registered() -> dict[str, str]:
    from importlib import metadata

    return {
        entry.name: f"{entry.module}:{entry.attr}" for entry in metadata.entry_points(group=_GROUP)
    } | _BUILT_IN


def backend_names() -> list[str]:
    """The names of all registered backends."""
    return sorted(_registered())


def automatic_backend(has_address: bool = False, on_ray: str = "ray_data") -> str:
    """What "auto" stands for: `on_ray` if there is a Ray cluster to use, and else "multiprocess"."""
    ray = sys.modules.get("ray")  # A process that has not imported Ray is not connected to it.
    has_cluster = has_address or os.environ.get("RAY_ADDRESS") or (ray and ray.is_initialized())
    return on_ray if has_cluster else "multiprocess"


def find_backend(
    choice: str | Backend | None, *, has_address: bool = False, on_ray: str = "ray_data"
) -> Backend:
    """The backend chosen by `choice`, `CURATOR_EXEC_BACKEND` or `automatic_backend`, in that order."""
    choice = choice or os.environ.get("CURATOR_EXEC_BACKEND") or AUTO
    if isinstance(choice, Backend):
        return choice
    if not isinstance(choice, str):
        raise SpecError(f"backend={choice!r}: use a backend's name or an instance of a Backend")
    if choice == AUTO:
        choice = automatic_backend(has_address, on_ray)
    entries = _BUILT_IN if choice in _BUILT_IN else _registered()
    if choice not in entries:
        raise SpecError(f"there is no backend {choice!r}. {suggest(choice, [AUTO, *entries])}")
    try:
        backend = pkgutil.resolve_name(entries[choice])()
    except Exception as error:
        raise BackendError(f"the backend {choice!r} could not be loaded: {error!r}") from error
    if not isinstance(backend, Backend):
        raise BackendError(f"the entry point {choice!r} names no subclass of curator_exec.backend.Backend")
    return backend


def _unsupported(backend: Backend, plan: Plan, spec: PipelineSpec) -> list[str]:
    problems: list[str] = []
    for step, planned in zip(spec.steps, plan.steps, strict=True):
        lacking = [f"{note.setting}: {note.text}" for note in planned.notes if note.kind == "unsupported"]
        problems += (
            f"stage {step.name!r}: the backend {backend.name!r} does not support {x}" for x in lacking
        )
    return problems


def refuse_unsupported(backend: Backend, plan: Plan, spec: PipelineSpec, cluster: Cluster) -> None:
    """Raise `UnsupportedError` if `plan` cannot honour a setting, and name the backends that can."""
    if not (problems := _unsupported(backend, plan, spec)):
        return
    able = []
    for name in backend_names():
        with contextlib.suppress(BackendError):
            other = find_backend(name)
            if not _unsupported(other, other.translate(spec, cluster), spec):
                able.append(name)
    raise UnsupportedError(
        "\n".join([*problems, f"Backends that can run this: {', '.join(able) or 'none'}."])
    )
