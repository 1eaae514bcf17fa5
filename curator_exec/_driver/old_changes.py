"""Describes a pipeline for its checkpoint, and says how it differs from the one whose work that holds."""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from curator_exec._driver.hooks import blamed_on
from curator_exec._model.errors import SpecError
from curator_exec._model.rules import FIELDS
from curator_exec._spec.spec import BarrierSpec, PipelineSpec, StageSpec
from curator_exec._util.identity import UnstableError, describe, digest

_TITLE = ""
_PYTHON = "the version of Python"


@attrs.frozen
class Description:
    """A mapping for each stage in each list. Format 1 checkpoints hold only `params`.

    Attributes:
        params: Its name and class, under the key "", and its parameters as text.
        arguments: Its parameters again, with every lambda alike: a lambda's body counts as code.
        code: Digests of the user's code in it.
    """

    params: Sequence[Mapping[str, str]]
    arguments: Sequence[Mapping[str, str]] | None = None
    code: Sequence[Mapping[str, str]] | None = None

    @property
    def fingerprint(self) -> str:
        """A digest of every stage's class and parameters."""
        return digest(json.dumps(self.params, sort_keys=True))


@attrs.frozen
class Change:
    """One difference, and the first phase that it affects."""

    phase: int
    kind: str = attrs.field(validator=attrs.validators.in_(("stages", "argument", "code")))
    text: str


def describe_pipeline(spec: PipelineSpec, *, exact: bool) -> Description:
    """With `exact`, code is described too, and a parameter that has no stable identity is refused."""
    params, arguments, code = [], [], []
    for stage in spec.stages:
        with blamed_on(stage.name, "params"):
            values = {str(name): value for name, value in stage.stage.params().items()}
        title = {_TITLE: f"{stage.name!r} ({type(stage.stage).__name__})"}
        params.append(title | {name: _text(stage, name, value, exact) for name, value in values.items()})
        if exact:
            from curator_exec._util.code import code_digests

            arguments.append({n: _text(stage, n, value, exact, lambdas=False) for n, value in values.items()})
            digests = code_digests(stage.stage, ignore=FIELDS)
            code.append(digests and digests | {_PYTHON: sys.implementation.cache_tag})
    return Description(params, arguments, code)


def changes(before: Description, now: Description, spec: PipelineSpec) -> Iterator[Change]:
    """How `now`, which describes `spec`, differs from `before`."""
    phases = [
        number
        for number, phase in enumerate(spec.phases)
        for _ in range(sum(len(step.stages) for step in phase.steps) + bool(phase.barrier))
    ]
    titles = [[stage[_TITLE] for stage in description.params] for description in (before, now)]
    for at, stage in enumerate(spec.stages):
        if titles[0][at : at + 1] != titles[1][at : at + 1]:
            break
        old, new = before.params[at], now.params[at]
        compared = (
            (before.arguments[at], now.arguments[at]) if before.arguments and now.arguments else (old, new)
        )
        for name in sorted(_differing(*compared) - set(FIELDS)):
            if name in old or new[name] != _default(stage, name):  # Or else an upgrade has added it.
                was, is_now = (values.get(name, "absent")[:200] for values in (old, new))
                yield Change(
                    phases[at], "argument", f"in stage {new[_TITLE]}, {name} was {was} and now is {is_now}"
                )
        if before.code and now.code and (edited := _differing(before.code[at], now.code[at])):
            names = (
                [_PYTHON]
                if _PYTHON in edited and before.code[at] and now.code[at]
                else sorted(edited - {_PYTHON})
            )
            yield Change(
                phases[at], "code", f"the code of stage {stage.name!r} has changed ({', '.join(names[:5])})"
            )
    if titles[0] != titles[1]:
        same = next(
            (n for n, (a, b) in enumerate(zip(*titles, strict=False)) if a != b), min(map(len, titles))
        )
        phase = phases[same] if same < len(phases) else phases[-1]
        yield Change(
            phase, "stages", f"its stages were {', '.join(titles[0])} and now are {', '.join(titles[1])}"
        )


def phase_to_redo(found: Sequence[Change], on_change: str | None, folder: object) -> int | None:
    """The first phase whose work is void, if any is. Raises if `on_change` does not allow these changes."""
    allowed = {None: ("code",), "keep": ("code", "argument"), "redo": ("code", "argument", "stages")}[
        on_change
    ]
    if refused := [change for change in found if change.kind not in allowed]:
        keep = (
            "" if any(c.kind == "stages" for c in refused) else ', or on_change="keep" to accept the old work'
        )
        raise SpecError(
            f"the checkpoint {folder} holds the work of another pipeline: {'; '.join(c.text for c in refused)}. "
            f'Undo the change, or pass on_change="redo" to do again what it affects{keep} (--on-change)'
        )
    return None if on_change == "keep" else min((change.phase for change in found), default=None)


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> set[str]:
    return {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}


def _text(stage: StageSpec | BarrierSpec, name: str, value: Any, exact: bool, *, lambdas: bool = True) -> str:
    try:
        text = describe(value, lambdas=lambdas)
    except UnstableError as error:
        if exact:
            raise SpecError(
                f"stage {stage.name!r}: a checkpoint cannot tell whether {name} has changed: {error}. "
                "Define params() to return the values that decide the stage's results"
            ) from None
        text = type(value).__qualname__
    return text if len(text) <= 1000 else f"{text[:100]}... ({digest(text)})"


def _default(stage: StageSpec | BarrierSpec, name: str) -> str | None:
    parameter = inspect.signature(type(stage.stage).__init__).parameters.get(name)
    if parameter is None or parameter.default is parameter.empty:
        return None
    return _text(stage, name, parameter.default, exact=False)
