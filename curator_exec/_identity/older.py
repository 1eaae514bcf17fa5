"""Compares a stage with what a checkpoint of format 1 or 2 recorded of it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from curator_exec import storage
from curator_exec._identity.stage import (
    PYTHON,
    RESULTS_VERSION,
    SLACK_S,
    Change,
    StageIdentity,
    changed_argument,
    changed_code,
    modification_times,
)
from curator_exec._identity.walk import without_details
from curator_exec._model.rules import FIELDS
from curator_exec._util import secrets
from curator_exec._util.identity import UnstableError, describe, digest

TITLE = ""


def argument_text(value: Any, *, lambdas: bool = True) -> str:
    """An argument as those formats hold it."""
    try:
        text = describe(value, lambdas=lambdas)
    except UnstableError:
        text = type(value).__qualname__
    return text if len(text) <= 1000 else f"{text[:100]}... ({digest(text)})"


def changes(
    now: StageIdentity, stored: Mapping[str, Any], position: int, label: str, last_active: float | None
) -> Iterator[Change]:
    """How the stage at `position` differs.

    Whatever those formats left out counts as changed, with two exceptions. A file is the same if it has not been
    written since the checkpoint was. And format 1 holds no code at all, so its code is taken to be the same.
    """
    recorded = (stored["arguments"] or stored["params"])[position]
    unproved = [RESULTS_VERSION] if RESULTS_VERSION in now.record.code else []
    for name in sorted((recorded.keys() | now.values.keys()) - {TITLE, *FIELDS}):
        held = now.values.get(name)
        text = held and argument_text(held.value, lambdas=not stored["arguments"])
        if text == recorded.get(name) or now.comes_from_upgrade(name, recorded):
            continue
        if name.startswith(("_", "env[")) and name not in recorded:
            unproved += [] if text in ("None", "[]", "{}") else [name]
        else:
            yield changed_argument(label, name, _shown(name, recorded), now.record.shown.get(name))
    if stored["code"]:
        old = stored["code"][position]
        edited = [name for name, texts in now.walk.code.items() if _differs(texts, old.get(name))]
        edited += [PYTHON] * (old.get(PYTHON) != now.record.code.get(PYTHON))
        unproved += sorted(edited)
    yield from changed_code(label, unproved, bool(stored["code"]) and PYTHON in stored["code"][position])
    if last_active is not None:
        newer = (name for name, place in now.places().items() if _is_newer(place, last_active))
        yield from now.changed_files(sorted(newer), label)


def _is_newer(place: storage.Location, last_active: float) -> bool:
    """A folder may be the stage's output, which a killed run went on filling after its last record."""
    if not (times := modification_times(place)) or not (entry := place.info()):
        return False
    return max(times) > last_active + SLACK_S * entry.is_folder


def _differs(texts: list[str], recorded: str | None) -> bool:
    plain = set(map(without_details, texts))
    if recorded is None:  # Format 2 left out the containers that the code fills.
        return not plain <= {"", "[]", "{}"}
    return digest("\n".join(sorted(plain))) != recorded


def _shown(name: str, recorded: Mapping[str, str]) -> str | None:
    try:
        return recorded[name] if secrets.is_harmless(name, json.loads(recorded[name])) else None
    except (KeyError, ValueError):
        return None
