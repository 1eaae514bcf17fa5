"""A stage's identity, and how two of them differ."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import attrs

from curator_exec import storage
from curator_exec._authoring.stage import RunnableStage, Stage
from curator_exec._identity import files
from curator_exec._identity.state import Held, is_library_stage, is_ours, state_of
from curator_exec._identity.walk import Walk
from curator_exec._model.errors import SpecError
from curator_exec._util import secrets
from curator_exec._util.identity import describe, digest

PYTHON = "the version of Python"
RESULTS_VERSION = "how curator-exec computes its results"
_UNTRACKED = "curator_exec.toolkit.untracked(...)"
_UNSEEN = "unseen"
_MOST_ITEMS_SHOWN = 50
_SCALARS = str, os.PathLike, int, float
SLACK_S = 60  # A run goes on for a moment after its last record, and two machines' clocks differ.


class Change(NamedTuple):
    """One difference. A change of `kind` "argument" is likely a mistake, so a checkpoint asks before it redoes the work."""

    kind: Literal["stages", "argument", "code"]
    text: str


@attrs.define(kw_only=True)
class Record:
    """What is stored of a stage's identity. Every value but those in `shown` is a digest.

    Attributes:
        arguments: The values that the stage holds, and the variables of its `env`.
        shown: Those of them that are known to be harmless, as text for messages.
        code: The user's functions and classes, and the values that they capture.
        files: The files and folders that the stage names or declares, as they were before the run.
        written: Those among its paths that a run created or filled. They are its output, and do not count.
        ended: Whether the run lived to bring `written` up to date.
    """

    arguments: dict[str, str]
    shown: dict[str, str]
    code: dict[str, str]
    files: dict[str, str]
    written: list[str] = attrs.field(factory=list)
    ended: bool = False


class StageIdentity:
    """All that a stage's results depend on, as it is now. Make it after `preflight`, and then call `look_at_files`.

    Args:
        outputs: The resolved paths that the run is known to write.
        reads_files: False leaves out the files. A source stage runs again anyway, and each source has its own key.

    Attributes:
        unseen: A sentence, with the remedy, for each thing that cannot be seen into.
        unseen_arguments: The same, for those among the stage's `params()`.
    """

    def __init__(
        self, stage: RunnableStage, outputs: Iterable[str] = (), *, reads_files: bool = True
    ) -> None:
        self.stage, self.walk = stage, Walk()
        self.values = dict(_values(stage))
        for part in _with_parts(stage):
            if not is_ours(type(part)):
                self.walk.argument(type(part).__name__, type(part))
        arguments = {
            name: digest(self.walk.argument(name, held.value, names_files=held.is_users))
            for name, held in self.values.items()
        }
        code = {name: digest("\n".join(texts)) for name, texts in self.walk.code.items()}
        code |= {PYTHON: sys.implementation.cache_tag} if code else {}
        for part in _with_parts(stage):
            if version := getattr(part, "_results_version", None):
                code[RESULTS_VERSION] = str(version)
        self.unseen = [_unseen_object(name, kind) for name, kind in self.walk.unseen.items()]
        self.unseen_arguments = [
            f"{name} holds {kind}" for name, kind in self.walk.unseen.items() if name in stage.params()
        ]
        self._outputs = [*outputs, *files.untracked_paths()]
        self._reads_files = reads_files
        self._declared = dict(self._declared_inputs()) if reads_files else {}
        shown = {name: text for name, held in self.values.items() if (text := _shown(name, held))}
        self.record = Record(arguments=arguments, shown=shown, code=code, files={})

    @property
    def digest(self) -> str:
        """One digest of everything."""
        return digest(self.code_digest + describe(self.record.files))

    @property
    def code_digest(self) -> str:
        """One digest of everything but the files."""
        return digest(describe([self.record.arguments, self.record.code]))

    def places(self) -> dict[str, storage.Location]:
        """The paths that count, by name. Some may not exist."""
        named = files.places_named(self.walk.strings, self.walk.folders) if self._reads_files else {}
        return {n: p for n, p in (named | self._declared).items() if not files.is_within(p, self._outputs)}

    def look_at_files(self, before: Record | None, last_active: float | None = None) -> None:
        """Digest the files, except those that earlier runs wrote. `before` is the record of the last of them.

        A run that was killed could not note what it wrote, so that is known by its time: `last_active` is when the
        run was last seen.
        """
        written = self.record.written
        if before:
            written += (name for name in before.written if name not in self._declared)
            if not before.ended and last_active is not None:
                for name, place in self._filled_since(before):
                    which = min if before.files.get(name, files.EMPTY) == files.EMPTY else max
                    if which(modification_times(place), default=0) < last_active + SLACK_S:
                        written.append(name)
        for name, place in sorted(self.places().items()):
            try:
                if name not in written and (found := files.contents_digest(place, self._outputs)):
                    self.record.files[name] = found
                elif name in self._declared:
                    raise OSError("it is not on the driver's machine")
            except (OSError, SpecError) as error:
                cause = secrets.hidden(str(getattr(error, "strerror", None) or error))
                self.unseen.append(
                    f"{name} cannot be looked into, as {cause}. If its contents stay the same or do not matter, "
                    f"wrap the path in {_UNTRACKED}"
                )
                self.record.files[name] = _UNSEEN

    def note_written(self) -> None:
        """The run has ended. Note which of the paths it wrote."""
        self.record.written += [name for name, _ in self._filled_since(self.record)]
        self.record.ended = True

    def changes(self, before: Record, label: str) -> Iterator[Change]:
        """How the stage differs from the one that `before` recorded. `label` names it in the texts."""
        now = self.record
        for name in _differing(before.arguments, now.arguments):
            if not self.comes_from_upgrade(name, before.arguments):
                was, is_now = (r.shown.get(name) if name in r.arguments else "absent" for r in (before, now))
                yield changed_argument(label, name, was, is_now)
        yield from changed_code(
            label, _differing(before.code, now.code), PYTHON in before.code.keys() & now.code
        )
        yield from self.changed_files(_differing(before.files, now.files), label)

    def changed_files(self, names: Iterable[str], label: str) -> Iterator[Change]:
        """The changes that these paths stand for, unless the run writes them."""
        for name in names:
            if self._is_output(name) or name in self.record.written:
                continue
            if name in self._declared:
                yield Change("code", f"{name}, which stage {label} reads, has changed")
            else:
                remedy = f"if the stage only writes there, wrap the path in {_UNTRACKED}"
                yield Change("code", f"{name}, which stage {label} names, has changed ({remedy})")

    def comes_from_upgrade(self, name: str, recorded: Collection[str]) -> bool:
        """Whether an argument is on one side only because the stage's class has gained or lost it."""
        parts = list(_with_parts(self.stage))
        if name not in self.values:
            return not name.startswith("env[") and all(is_ours(type(part)) for part in parts)
        if name in recorded or name.startswith("env["):
            return False
        value, is_users = self.values[name]
        for cls in (cls for part in parts for cls in type(part).__mro__ if "__init__" in vars(cls)):
            if parameter := inspect.signature(vars(cls)["__init__"]).parameters.get(name):
                return _is_default(value, parameter.default)
        return not is_users

    def _is_output(self, name: str) -> bool:
        place = files.located(name)
        return bool(place and files.is_within(place, self._outputs))

    def _filled_since(self, record: Record) -> Iterator[tuple[str, storage.Location]]:
        """The undeclared paths that are taken for output, by how they have changed since `record` was made.

        They were absent or empty and are not now, or they are folders that changed while a writer ran. Any other
        change may be the user's, who edits a block list while the run is going.
        """
        for name, place in self.places().items():
            was = record.files.get(name)
            if name in self._declared or name in self.record.written:
                continue
            with contextlib.suppress(OSError, SpecError):
                if (entry := place.info()) is None:
                    continue
                if was == files.EMPTY:
                    is_filled = bool(place.list() if entry.is_folder else entry.size)
                else:
                    is_writers = self.walk.claims_outputs and entry.is_folder
                    is_filled = was is None or (
                        is_writers and was != files.contents_digest(place, self._outputs)
                    )
                if is_filled:
                    yield name, place

    def _declared_inputs(self) -> Iterator[tuple[str, storage.Location]]:
        for use in self.stage.declared_paths():
            options = getattr(use, "storage_options", None)
            if use.kind != "input":
                self._outputs.append(storage.locate(use.path, options).resolved())
            elif use.files is None or not is_library_stage(self.stage):  # The library tracks what it lists.
                for path in [use.path] if use.files is None else use.files:
                    yield storage.shown(path), storage.locate(path, options)


def fingerprint(value: object) -> str:
    """A digest of a value with the user's code in it, which is the same in any process. It does not look into files.

    Raises `SpecError` if a part of it cannot be seen into.
    """
    walk = Walk()
    text = walk.argument("the value", value, names_files=False)
    if walk.unseen:
        raise SpecError(*(_unseen_object(name, kind) for name, kind in walk.unseen.items()))
    return digest(text + describe(walk.code))


def changed_argument(label: str, name: str, was: str | None, is_now: str | None) -> Change:
    """The change of one argument. A value is None if it may be a secret."""
    how = f"was {was} and now is {is_now}" if was and is_now else "has changed"
    return Change("argument", f"in stage {label}, {name} {how}")


def changed_code(label: str, names: list[str], both_have_code: bool) -> Iterator[Change]:
    """The change that these differing parts of the code amount to. Another Python changes them all."""
    names = [PYTHON] if PYTHON in names and both_have_code else [name for name in names if name != PYTHON]
    if names:
        yield Change("code", f"the code of stage {label} has changed ({', '.join(names[:5])})")


def modification_times(place: storage.Location) -> list[float]:
    """When each local file at `place` was last written. A folder with no files gives its own time."""
    with contextlib.suppress(OSError):
        if place.local:
            paths = [entry.path for _, entry in files.files_at(place) or ()]
            return [os.stat(path).st_mtime for path in paths or [place.local]]
    return []


def _with_parts(stage: Stage) -> Iterator[Stage]:
    """A part of one of the library's composites holds that composite, which may be a user's subclass."""
    yield stage
    if is_ours(type(stage)) and is_library_stage(stage):
        yield from (value for value in vars(stage).values() if isinstance(value, Stage))


def _values(stage: Stage) -> Iterator[tuple[str, Held]]:
    yield from state_of(stage).items()
    for part in _with_parts(stage):
        if part is not stage and not is_ours(type(part)):
            yield from ((name, held) for name, held in state_of(part).items() if held.is_users)
    for name, value in (getattr(stage, "env", None) or {}).items():
        # A variable such as HF_HOME or TMPDIR names a folder that libraries write to, so only a file is followed.
        yield f"env[{name!r}]", Held(value, is_users=not os.path.isdir(value))


def _shown(name: str, held: Held) -> str | None:
    """A value for messages, if it is known to be harmless. The library's stages take no secret as plain text."""
    if _is_plain(name, held.value, trusts_text=not held.is_users):
        text = describe(held.value)
        return text if len(text) <= 200 and "://" not in text and secrets.hidden(text) == text else None
    return None


def _is_plain(name: str, value: object, *, trusts_text: bool) -> bool:
    if isinstance(value, list | tuple | set | frozenset | Mapping) and len(value) <= _MOST_ITEMS_SHOWN:
        if isinstance(value, Mapping):  # Headers and options may hold keys, in the library too.
            return all(secrets.is_harmless(name, item) for pair in value.items() for item in pair)
        return all(
            isinstance(item, _SCALARS) and _is_plain(name, item, trusts_text=trusts_text) for item in value
        )
    is_text = trusts_text and isinstance(value, str | os.PathLike) and not secrets.is_secret_name(name)
    return is_text or secrets.is_harmless(name, value)


def _is_default(value: object, default: object) -> bool:
    if (
        isinstance(value, Mapping | list | tuple) and not value
    ):  # It may stand for None, or come from a factory.
        return not (isinstance(default, Collection) and default)
    return Walk().argument("", value) == Walk().argument("", default)


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def _unseen_object(name: str, kind: str) -> str:
    return (
        f"{name} holds {kind}, which cannot be seen into. Give its class a resume_key() method that returns what "
        f"decides the results or, if it decides nothing, wrap it in {_UNTRACKED}"
    )
