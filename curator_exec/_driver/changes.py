"""A pipeline's identity, and what a checkpoint must do about the ways in which it has changed."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from curator_exec import storage
from curator_exec._driver.hooks import blamed_on
from curator_exec._identity import older
from curator_exec._identity.stage import RESULTS_VERSION, Change, Record, StageIdentity
from curator_exec._model.errors import SpecError
from curator_exec._spec.spec import BarrierSpec, PipelineSpec, StageSpec
from curator_exec._util.identity import describe, digest

_FORMAT = 3
_ALLOWED = {None: ("code",), "keep": ("code", "argument"), "redo": ("code", "argument", "stages")}


class Verdict(NamedTuple):
    """The first phase whose work is void, if any is, and what to tell the user."""

    first_void: int | None
    notes: list[str]


def fingerprint(spec: PipelineSpec) -> str:
    """A digest of every stage's name, class and `params()`. Writers' manifests hold it, so it must stay the same."""
    described = []
    for stage in spec.stages:
        with blamed_on(stage.name, "params"):
            params = {str(name): older.argument_text(value) for name, value in stage.stage.params().items()}
        described.append({older.TITLE: _title(stage)} | params)
    return digest(json.dumps(described, sort_keys=True))


class PipelineIdentity:
    """All that a pipeline's results depend on. Make it after `preflight`, and then call `compare` once.

    Args:
        own_paths: What the run itself writes, such as its checkpoint and its report. A None is passed over.
    """

    def __init__(self, spec: PipelineSpec, own_paths: Iterable[str | os.PathLike[str] | None] = ()) -> None:
        self._spec, self._identities = spec, list[StageIdentity]()
        written = [
            use.path
            for stage in spec.with_hooks
            for use in stage.stage.declared_paths()
            if use.kind != "input"
        ]
        outputs = [storage.locate(path).resolved() for path in (*own_paths, *written) if path]
        for position, stage in enumerate(spec.stages):
            with blamed_on(stage.name, "params"):
                identity = StageIdentity(
                    stage.stage, outputs, reads_files=position > 0 or not spec.has_source
                )
            if identity.unseen_arguments:
                raise SpecError(
                    f"stage {stage.name!r}: a checkpoint cannot tell whether it has changed, as "
                    f"{identity.unseen_arguments[0]}. Define params() to return the values that decide its results"
                )
            self._identities.append(identity)

    def record(self, *, ended: bool = False) -> dict[str, Any]:
        """What a checkpoint stores: at the start of a run, and with `ended` once more at its end."""
        if ended:
            for identity in self._identities:
                identity.note_written()
        return {
            "format": _FORMAT,
            "titles": list(map(_title, self._spec.stages)),
            "write_dropped": self._dropped_to(),
            "stages": [attrs.asdict(identity.record) for identity in self._identities],
        }

    def compare(
        self,
        stored: Mapping[str, Any] | None,
        *,
        on_change: str | None,
        folder: object,
        last_active: float | None = None,
        holds_work: bool = True,
    ) -> Verdict:
        """What becomes of the work of the pipeline that `stored` records. Raises if `on_change` forbids a change.

        Args:
            stored: An earlier `record`, or the columns of a checkpoint of format 1 or 2.
            last_active: The time at which the earlier run last wrote to the checkpoint.
        """
        is_current = stored and stored["format"] == _FORMAT
        records = dict(zip(stored["titles"], stored["stages"], strict=True)) if stored and is_current else {}
        for stage, identity in zip(self._spec.stages, self._identities, strict=True):
            before = records.get(_title(stage))
            identity.look_at_files(before and Record(**before), last_active)
        if stored is None or not holds_work:
            return Verdict(None if stored is None else 0, list(self._warnings()))
        found = list(self._changes(stored, last_active))
        if refused := [change for _, change in found if change.kind not in _ALLOWED[on_change]]:
            keep = ', or on_change="keep" to accept the old work' * all(c.kind != "stages" for c in refused)
            raise SpecError(
                f"the checkpoint {folder} holds the work of another pipeline: {'; '.join(c.text for c in refused)}. "
                f'Undo the change, or pass on_change="redo" to do again what it affects{keep} (--on-change)'
            )
        if not found:
            return Verdict(None, [])
        texts = "; ".join(change.text for _, change in found)
        if on_change == "keep":
            return Verdict(None, [f"{texts}: the old work is kept"])
        note = f'{texts}: what that affects is done again (on_change="keep" would keep it)'
        return Verdict(min(phase for phase, _ in found), [note])

    def _dropped_to(self) -> str | None:
        writer = self._spec.dropped_writer
        return digest(describe(writer.stage.params())) if writer else None

    def _warnings(self) -> Iterator[str]:
        """Said before the first run, as after a crash it would be too late."""
        for stage, identity in zip(self._spec.stages, self._identities, strict=True):
            for why in identity.unseen:
                yield f"a resumed run will have to do the work of stage {stage.name!r} again: {why}"

    def _changes(self, stored: Mapping[str, Any], last_active: float | None) -> Iterator[tuple[int, Change]]:
        """Each difference, with the first phase that it affects."""
        phases = [
            number
            for number, phase in enumerate(self._spec.phases)
            for _ in range(sum(len(step.stages) for step in phase.steps) + bool(phase.barrier))
        ]
        is_current = stored["format"] == _FORMAT
        were = stored["titles"] if is_current else [params[older.TITLE] for params in stored["params"]]
        are = list(map(_title, self._spec.stages))
        same = next(
            (n for n, (a, b) in enumerate(zip(were, are, strict=False)) if a != b), min(len(were), len(are))
        )
        for at, identity in enumerate(self._identities[:same]):
            found = (
                identity.changes(Record(**stored["stages"][at]), are[at])
                if is_current
                else older.changes(identity, stored, at, are[at], last_active)
            )
            unseen = (Change("code", f"stage {are[at]} counts as changed: {why}") for why in identity.unseen)
            yield from ((phases[at], change) for change in (*found, *unseen))
        if self._dropped_to() not in (None, stored.get("write_dropped")):
            yield (
                0,
                Change("argument", "its dropped rows were not kept in the folder that write_dropped names"),
            )
        if were != are:
            text = f"its stages were {', '.join(were)} and now are {', '.join(are)}"
            # A stage whose results changed in an upgrade may stand for other steps now. Its work is void anyway.
            is_upgrade = not is_current and any(
                RESULTS_VERSION in i.record.code for i in self._identities[:same]
            )
            yield phases[min(same, len(phases) - 1)], Change("code" if is_upgrade else "stages", text)


def _title(stage: StageSpec | BarrierSpec) -> str:
    return f"{stage.name!r} ({type(stage.stage).__name__})"
