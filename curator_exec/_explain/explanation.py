"""What a pipeline would do on each backend, worked out without starting anything."""

from __future__ import annotations

import copy
import json
import math
import os
from collections.abc import Iterator, Mapping, Set
from typing import Any

import attrs

from curator_exec._explain.text import as_text
from curator_exec._model.cluster import Cluster
from curator_exec._model.errors import BackendError, SpecError
from curator_exec._model.rules import FIELDS
from curator_exec._model.settings import Autoscale, Fixed, PerNode, Sizing
from curator_exec._planning.backend import Backend
from curator_exec._planning.fit import describe, fit_notes, shortfalls, worker_count
from curator_exec._planning.plan import Plan
from curator_exec._planning.registry import backend_names, find_backend
from curator_exec._spec.spec import PipelineSpec, StageSpec, StepSpec
from curator_exec._util import secrets

_FORMAT = 1
_HOLD_VARIABLES = ("env", "env_vars")  # The setting, and what Ray calls it.


class Explanation:
    """A pipeline's steps, whether they fit a cluster, and each backend's own settings. Print it."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = data

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data."""
        return copy.deepcopy(self._data)

    def to_json(self) -> str:
        """The same as JSON."""
        return json.dumps(self._data, indent=2)

    def __repr__(self) -> str:
        return as_text(self._data)


def explain(
    spec: PipelineSpec,
    backend: str | Backend | None,
    cluster: Cluster | str | os.PathLike[str] | None,
    *,
    configured: Backend | None = None,
) -> Explanation:
    """Explain `spec` for one backend or for all, among which `configured` replaces the one of its name."""
    if isinstance(cluster, str | os.PathLike):
        cluster = Cluster.load(cluster)
    elif not isinstance(cluster, Cluster | None):
        raise SpecError(f"cluster={cluster!r:.80}: use the path of a cluster file, or a Cluster")
    for stage in spec.stages:
        secrets.remember_stage(stage.stage)
    declared, has_address = cluster is not None, cluster is not None and len(cluster.at_most) > 1
    chosen = None if backend is None else find_backend(backend, has_address=has_address)
    cluster = cluster or (chosen and chosen.own_cluster()) or Cluster.this_machine()
    if chosen:
        backends = {chosen.name: _translation(chosen, spec, cluster, declared)}
    else:
        backends = {name: _attempt(name, configured, spec, cluster, declared) for name in backend_names()}
    lacking = shortfalls(spec, cluster.at_most)
    phases = [
        {
            "steps": [_step(step, spec, None if lacking else cluster) for step in phase.steps],
            "barrier": phase.barrier and phase.barrier.name,
        }
        for phase in spec.phases
    ]
    data = {
        "format": _FORMAT,
        "pipeline": spec.name,
        "cluster": {
            "nodes": describe(cluster.nodes),
            "spare": describe(cluster.spare) if cluster.spare else None,
        },
        "fits": not lacking,
        "shortfalls": lacking,
        "fit_notes": [f"stage {step.name!r} {text}" for step, text in fit_notes(spec, cluster)],
        "phases": phases,
        "backends": backends,
    }
    return Explanation(_plain(data))


def _attempt(
    name: str, configured: Backend | None, spec: PipelineSpec, cluster: Cluster, declared: bool
) -> dict[str, Any]:
    """A plug-in that is broken must not hide the others."""
    try:
        backend = configured if configured and configured.name == name else find_backend(name)
        return _translation(backend, spec, cluster, declared)
    except Exception as error:
        problem = str(error) if isinstance(error, BackendError) else f"translate failed: {error!r}"
        return {"missing": problem, "needs_fit": True, "scheduler": None, "reason": "", "steps": []}


def _translation(backend: Backend, spec: PipelineSpec, cluster: Cluster, declared: bool) -> dict[str, Any]:
    """A backend with a cluster of its own is planned for that, unless the user has `declared` one machine."""
    own = None if declared and len(cluster.at_most) == 1 else backend.own_cluster()
    plan = backend.translate(spec, own or cluster)
    found: dict[str, Any] = {
        "missing": backend.missing(),
        "needs_fit": not backend.single_process,
        "scheduler": plan.scheduler,
        "reason": plan.reason,
        "steps": list(_planned_steps(plan, plan.applied_to(spec), own or cluster)),
    }
    if own and own != cluster:
        found |= {"own_nodes": describe(own.nodes), "shortfalls": shortfalls(spec, own.at_most)}
    return found


def _planned_steps(plan: Plan, spec: PipelineSpec, cluster: Cluster) -> Iterator[dict[str, Any]]:
    for step, planned in zip(spec.steps, plan.steps, strict=True):
        native = planned.native
        if planned.WORKERS_ARE:
            count = worker_count(step, spec, cluster)
            native = {
                planned.WORKERS_ARE: {"min": count.minimum, "initial": count.initial, "max": count.maximum}
            } | native
        yield {"name": step.name, "native": native, "notes": list(map(attrs.asdict, planned.notes))}


def _step(step: StepSpec, spec: PipelineSpec, cluster: Cluster | None) -> dict[str, Any]:
    return {
        "index": step.index,
        "name": step.name,
        "boundary": step.boundary,
        "workers": cluster and attrs.asdict(worker_count(step, spec, cluster)),
        "stages": [_stage(stage) for stage in step.stages],
    }


def _stage(stage: StageSpec) -> dict[str, Any]:
    settings = stage.settings
    values = {key: value for key, value in attrs.asdict(settings, recurse=False).items() if key in FIELDS}
    del values["name"]
    values["resources"] = attrs.asdict(settings.resources)
    values["placement"] = attrs.asdict(settings.placement, recurse=False) | {
        "group": settings.placement.group_id
    }
    return {
        "name": stage.name,
        "type": type(stage.stage).__name__,
        "async": settings.is_async,
        "per_row": settings.per_row,
        "settings": _sizing(settings.sizing) | values,
    }


def _sizing(sizing: Sizing) -> dict[str, Any]:
    match sizing:
        case Fixed(count):
            return {"num_workers": count}
        case PerNode(count):
            return {"num_workers_per_node": count}
        case Autoscale(minimum, maximum, initial):
            return {"min_workers": minimum, "max_workers": maximum, "initial_workers": initial}
    return {}


def _plain(value: Any) -> Any:
    """`value` in the types that strict JSON has, and without what may be secret."""
    if isinstance(value, Mapping):
        return {
            str(key): _plain(
                secrets.shown_variables(item)
                if key in _HOLD_VARIABLES and isinstance(item, Mapping)
                else item
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | Set):
        return [_plain(item) for item in (sorted(value, key=str) if isinstance(value, Set) else value)]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return secrets.hidden(str(value))
