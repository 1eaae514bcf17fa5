"""Applies the flag `--set STAGE.KEY=VALUE`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import attrs

from curator_exec._authoring.composite import Member, name_of
from curator_exec._authoring.stage import Stage
from curator_exec._config.problems import Problems
from curator_exec._config.tuning import tuned
from curator_exec._config.values import Value, scalar
from curator_exec._model.errors import SpecError, suggest
from curator_exec._model.rules import FIELDS


@attrs.frozen
class Override:
    """One `--set`. Stage names may hold dots, so `path` can be split only once they are known."""

    path: str
    value: Value

    @classmethod
    def parse(cls, text: str) -> Override:
        """VALUE is YAML if it starts with a bracket or a quote, and otherwise one scalar."""
        path, equals, value = (part.strip() for part in text.partition("="))
        place = f"--set {path}"
        if not equals or "." not in path or not all(path.split(".")):
            raise SpecError(f"--set {text}: use STAGE.KEY=VALUE, as in Embed.num_workers=2")
        if not value.startswith(("[", "{", "'", '"')):
            return cls(path, scalar(value, place))
        from curator_exec._config.documents import parse_document

        try:
            return cls(path, parse_document(value, place, numbered=False))
        except SpecError as error:
            raise SpecError(f"{error}. If the value is text, write \"{path}='{value}'\"") from None

    def key_for(self, stage: str) -> str | None:
        """The key that this would set, if it is meant for `stage`."""
        return self.path[len(stage) + 1 :].split(".")[0] if self.path.startswith(f"{stage}.") else None

    def names_setting(self, stage: str) -> bool:
        """Whether the path reads as STAGE.CHILD.SETTING."""
        return any(part in FIELDS for part in self.path[len(stage) + 1 :].split(".")[1:])

    def write(self, stage: str, values: dict[str, Value]) -> None:
        """Put the value into `values`, as deep as its path says."""
        key, _, inner = self.path[len(stage) + 1 :].partition(".")
        values[key] = self._within(values.get(key), inner, whole=key in ("env", "labels"))

    def _within(self, current: Value | None, path: str, *, whole: bool) -> Value:
        """`whole` keeps `path` in one piece, as the name of a label or a resource may hold dots."""
        if not path:
            return self.value
        key, _, inner = (path, "", "") if whole else path.partition(".")
        entries = dict(current.data) if current and isinstance(current.data, dict) else {}
        entries[key] = self._within(entries.get(key), inner, whole=key == "custom")
        return Value(entries, self.value.place)


def numbered(names: Iterable[str]) -> list[str]:
    """`names`, with repeats told apart as the compiler does: A, A_2, A_3."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return unique


def with_settings(
    members: list[Member], overrides: Sequence[Override], arguments: Mapping[str, Collection[str]] | None
) -> list[Member]:
    """`members` with the overrides of settings applied, those of one stage all at once.

    `arguments` has the constructor arguments of a YAML file's stages, for suggestions.
    """
    if not overrides or not all(isinstance(member.stage, Stage) for member in members):
        return members
    positions, composites = _names(members)
    sections: dict[int, dict[str, Value]] = {}
    changed = list(members)
    with Problems() as problems:
        for override in overrides:
            if names := [name for name in positions if override.key_for(name) in FIELDS]:
                name = max(names, key=len)
                override.write(name, sections.setdefault(positions[name], {}))
            else:
                problems.add(override.value.refusal(_why_not(override, positions, composites, arguments)))
        for at, values in sections.items():
            with problems.noted():
                changed[at] = attrs.evolve(
                    members[at], stage=tuned(members[at].stage, Value(values, "--set"))
                )
    return changed


def misspelt_arguments(
    overrides: Iterable[Override], arguments: Mapping[str, Collection[str]]
) -> Iterator[SpecError]:
    """Errors for overrides that match no argument. A misspelt one may be why a stage could not be built."""
    for override in overrides:
        if not set(override.path.split(".")) & set(FIELDS):
            yield override.value.refusal(_why_not(override, arguments, {}, arguments))


def _names(members: Sequence[Member]) -> tuple[dict[str, int], dict[str, Sequence[str]]]:
    """Each name for a position among the members, and the children of each composite."""
    from curator_exec._spec import naming

    names = naming.unique_names(members)
    positions = {name: position for position, name in enumerate(names)}
    composites = {
        group.name: group.stages for group in naming.groups(members, names) if group.kind == "composite"
    }
    aliases = {
        f"{composite}.{alias}": positions[child]
        for composite, children in composites.items()
        for child, alias in zip(
            children, numbered(name_of(members[positions[c]].stage) for c in children), strict=True
        )
    }
    return aliases | positions, dict(composites)


def _why_not(
    override: Override,
    stages: Collection[str],
    composites: Mapping[str, Sequence[str]],
    arguments: Mapping[str, Collection[str]] | None,
) -> str:
    known = {*stages, *composites, *(arguments or ())}
    name = max((name for name in known if override.key_for(name)), key=len, default=None)
    if name is None:
        parts = override.path.split(".")  # A branch's name is no stage, but starts the names of its stages.
        depth = 1 + sum(
            any(n.startswith(".".join(parts[:d]) + ".") for n in known) for d in range(1, len(parts))
        )
        given, choices = ".".join(parts[:depth]), {".".join(name.split(".")[:depth]) for name in known}
        return f"there is no stage {given!r}. {suggest(given, choices)}"
    key = override.key_for(name)
    if name in composites and key in FIELDS:
        return f"stage {name!r} is a composite: set {key} on one of {', '.join(composites[name])}"
    children = [child[len(name) + 1 :] for child in stages if child.startswith(f"{name}.")]
    keys = {*(FIELDS if name in stages else ()), *(arguments or {}).get(name, ()), *children}
    if arguments is None:
        return f"stage {name!r} has no setting {key!r}. {suggest(key, keys)} Arguments are set in the script"
    return f"stage {name!r} has no setting or argument {key!r}. {suggest(key, keys)}"
