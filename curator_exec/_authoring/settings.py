"""Reading the settings off a stage object, and writing changed ones onto a copy."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import attrs

from curator_exec._model import rules
from curator_exec._model.errors import SpecError, suggest
from curator_exec._model.settings import Placement, Settings
from curator_exec._util.row_calls import RowCalls

CHANGES = "_curator_changes"
ASYNC_CONCURRENCY = 32
_ENGINE_SPECS = ("ray_stage_spec", "xenna_stage_spec")
_REPLACEMENTS = {
    "num_workers": "def num_workers(self), or with_(num_workers=...)",
    "num_workers_per_node": "def num_workers_per_node(self), or with_(num_workers_per_node=...)",
    "min_workers": "min_workers",
    "max_workers": "max_workers",
    "initial_workers": "initial_workers",
    "max_calls_per_worker": "max_calls",
    "worker_max_lifetime_m": "max_calls",
    "worker_restart_interval_m": "max_calls",
    "is_fanout_stage": "fan_out (inferred when process yields)",
    "is_actor_stage": "nothing: every worker keeps its state",
    "num_run_attempts_python": "retries (attempts minus one)",
    "num_setup_attempts_python": "nothing: a failed setup is retried on a new worker",
    "max_setup_failure_percentage": "nothing: a failed setup is retried on a new worker",
    "reset_workers_on_failure": "nothing: a dead worker is always replaced",
    "ignore_failures": 'on_error="skip"',
    "slots_per_actor": "nothing: the depth follows the measured time of a task",
    "over_provision_factor": "min_workers",
    "ray_num_cpus": "Resources(cpus=...)",
    "ray_remote_args": "resources, labels, placement and env",
}


@attrs.frozen
class Constant:
    """Stands in for a sizing method on a copy made by `with_`."""

    value: Any

    def __call__(self) -> Any:
        return self.value


def method_only(field: str, value: object) -> str:
    """The message for a number assigned to a sizing method."""
    return (
        f"{field}={value!r}: this is a method. Write `def {field}(self): return {value!r}`, "
        f"or call .with_({field}={value!r})"
    )


def default_name(stage: Any) -> str:
    """What a stage is called when it has no `name`."""
    return str(stage._default_name())


def refuse(stage: Any, problems: list[str]) -> None:
    """Raise one `SpecError` that names `stage` in each of `problems`, if there are any."""
    if problems:
        name = getattr(stage, "name", None)
        shown = name if isinstance(name, str) and name.strip() else default_name(stage)
        raise SpecError(*(f"stage {shown!r}: {problem}" for problem in problems))


def read_settings(stage: Any) -> Settings:
    """The checked settings of a processing stage."""
    values, problems = _values(stage)
    refuse(stage, [*problems, *rules.problems_in(values), *_engine_spec_problems(stage)])
    resources, timeout, calls = values["resources"], values["timeout_s"], values["max_calls"]
    return Settings(
        name=values["name"] or default_name(stage),
        resources=resources.with_(custom={name: n for name, n in resources.custom.items() if n}),
        sizing=rules.sizing_of(values),
        batch_size=int(values["batch_size"]),
        max_calls=None if calls is None else int(calls),
        retries=int(values["retries"]),
        retry_backoff_s=float(values["retry_backoff_s"]),
        on_error=values["on_error"],
        max_failures=values["max_failures"],
        timeout_s=None if timeout is None else float(timeout),
        labels=dict(values["labels"] or {}),
        placement=values["placement"] or Placement(),
        env=dict(values["env"] or {}),
        fan_out=stage._yields() if values["fan_out"] is None else values["fan_out"],
        concurrency=int(values["concurrency"] or (ASYNC_CONCURRENCY if stage._is_async() else 1)),
        rate_limit=None if values["rate_limit"] is None else float(values["rate_limit"]),
        is_async=stage._is_async(),
        per_row=isinstance(stage, RowCalls),
    )


def merged_changes(stage: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    """All that a copy of `stage` must override for `changes` to hold. A new sizing kind replaces the old."""
    refuse(
        stage,
        [
            f"{k}={v!r} is no setting. {suggest(k, rules.FIELDS)}"
            for k, v in changes.items()
            if k not in rules.FIELDS
        ],
    )
    merged = {**getattr(stage, CHANGES, {}), **changes}
    if changes.keys() & set(rules.SIZING_FIELDS):
        current, _ = _values(stage)
        kinds = {rules.sizing_kind(f) for f in rules.SIZING_FIELDS if changes.get(f) is not None}
        for field in rules.SIZING_FIELDS:
            kept = current[field] if not kinds or rules.sizing_kind(field) in kinds else None
            merged[field] = changes.get(field, kept)
    return merged


def apply_changes(stage: Any, changes: Mapping[str, Any]) -> None:
    """Write `changes` onto `stage`, frozen or not, so that its own code reads them as attributes."""
    object.__setattr__(stage, CHANGES, dict(changes))
    for field, value in changes.items():
        try:
            object.__setattr__(stage, field, Constant(value) if field in rules.SIZING_METHODS else value)
        except AttributeError:
            if not isinstance(getattr(type(stage), field, None), property):
                raise  # A read-only property keeps its value; the pipeline still uses the change.


def _values(stage: Any) -> tuple[dict[str, Any], list[str]]:
    changes = getattr(stage, CHANGES, {})
    values, problems = {}, []
    for field in rules.FIELDS:
        value = getattr(stage, field)
        if field in changes and isinstance(getattr(type(stage), field, None), property):
            value = changes[field]
        elif field in rules.SIZING_METHODS:
            if not callable(value):
                problems.append(method_only(field, value))
            value = value() if callable(value) else None
        values[field] = value
    if not changes.keys() & set(rules.SIZING_FIELDS):
        _drop_inherited_sizing(stage, values)
    return values, problems


def _drop_inherited_sizing(stage: Any, values: dict[str, Any]) -> None:
    """Clear each sizing field that a class nearer to `stage` replaced with another kind."""
    depth = {f: _declared_at(stage, f) for f in rules.SIZING_FIELDS if values[f] is not None}
    for field, own in depth.items():
        if any(d < own and rules.sizing_kind(f) != rules.sizing_kind(field) for f, d in depth.items()):
            values[field] = None


def _declared_at(stage: Any, field: str) -> int:
    """How far up the class hierarchy `field` was set; a value set by `__init__` belongs to that class."""
    on_instance = field in vars(stage)
    classes = type(stage).__mro__
    for depth, cls in enumerate(classes):
        if field in inspect.get_annotations(cls) or field in vars(cls):
            if "_is_base" not in vars(cls):
                return depth
            break
    return next((d for d, cls in enumerate(classes) if on_instance and "__init__" in vars(cls)), 0)


def _engine_spec_problems(stage: Any) -> list[str]:
    problems = []
    for method in _ENGINE_SPECS:
        if (found := getattr(stage, method, None)) is None:
            continue
        try:
            keys = [str(getattr(key, "value", key)) for key in (found() if callable(found) else found)]
        except Exception:  # It may well call a base class that does not exist here.
            keys = []
        advice = "; ".join(
            f"for {key!r} use {_REPLACEMENTS.get(key, 'nothing: it has no equivalent')}"
            for key in keys or _REPLACEMENTS
        )
        problems.append(
            f"{method}() does not exist here, as settings hold on every backend. Remove it: {advice}"
        )
    return problems
