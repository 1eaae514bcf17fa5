"""Stages that stand for other stages, and their expansion into a flat list."""

from __future__ import annotations

import abc
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import attrs

from curator_exec._authoring import settings
from curator_exec._authoring.stage import ProcessingStage, Stage
from curator_exec._model.errors import suggest
from curator_exec._model.routes import MOST_BRANCHES, NO_INPUT

_DEEPEST = 50


class CompositeStage(Stage):
    """A stage that stands for a sequence of other stages. Define `decompose`."""

    _is_base = True
    _tuning: tuple[tuple[str, Mapping[str, Any]], ...] = ()

    @abc.abstractmethod
    def decompose(self) -> Sequence[Stage]:
        """The stages that this one stands for. They may be composites too."""

    def with_(self, children: Mapping[str, Mapping[str, Any]] | None = None, /, **changes: Any) -> Self:
        """A copy with changed children, as in `with_({"child": {"num_workers": 2}})`, or another `name`."""
        fix = "a composite's settings belong to its children: write with_({{'child': {{{!r}: {!r}}}}})"
        problems = [f"{k}={v!r}: {fix.format(k, v)}" for k, v in changes.items() if k != "name"]
        if children is not None and not (
            isinstance(children, Mapping) and all(isinstance(v, Mapping) for v in children.values())
        ):
            problems.append(f"with_({children!r}): map each child's name to its settings")
        settings.refuse(self, problems)
        tuning = (*self._tuning, *((name, dict(values)) for name, values in (children or {}).items()))
        changed = self._changed({**getattr(self, settings.CHANGES, {}), **changes, "_tuning": tuning})
        expand([changed])
        return changed


class Branch(CompositeStage):
    """Sends every task down every branch, each with its own copy, and merges the outputs.

    Outputs come in input order, then branch order. A branch's stages are named `BRANCH.NAME`.

    Branches nest, and one `Branch` has up to 1,000. A task that one branch skips still goes down the others. A
    checkpoint counts a source as finished when all its branches are. Without inputs, a `Branch` that comes first merges
    the sources of its branches.

    After a barrier inside a branch, the outputs come branch by branch. All branches wait at that barrier, and the
    driver holds what the others have put out by then.

    Args:
        branches: Each branch's name and stages. With a filter at the head of each, the tasks are routed.
            A branch without stages passes its copy on.
    """

    def __init__(self, branches: Mapping[str, Sequence[Stage]]) -> None:
        if not isinstance(branches, Mapping) or not 0 < len(branches) <= MOST_BRANCHES:
            fix = f'map 1 to {MOST_BRANCHES:,} names to lists of stages, as in {{"a": [...], "b": [...]}}'
            settings.refuse(self, [f"branches={branches!r:.80}: {fix}"])
        self.branches = {
            name: list(stages) if isinstance(stages, Iterable) and not isinstance(stages, str) else [stages]
            for name, stages in branches.items()
        }
        problems = []
        for name, stages in self.branches.items():
            if not (isinstance(name, str) and name.strip()):
                problems.append(f"branch {name!r}: name it with text that is not empty")
            problems += (f"branch {name!r}: {why}" for why in map(why_not_a_stage, stages) if why)
        settings.refuse(self, problems)

    def __repr__(self) -> str:
        return f"Branch({self.branches!r})"

    def decompose(self) -> Sequence[Stage]:
        return [self]  # A sequence cannot say what goes where, so `expand` reads `branches` itself.


class Fork(ProcessingStage[Any, Any]):
    """The first step of a `Branch`. Its outputs are numbered from `first_marker`, which the compiler sets."""

    first_marker = 0
    fan_out = False  # Fused with its branches, it makes copies that never leave the worker.

    def __init__(self, branch: Branch) -> None:
        self._label, self.branches = name_of(branch), list(branch.branches)

    def params(self) -> Mapping[str, Any]:
        return {"branches": self.branches}

    def outputs(self) -> Sequence[str]:
        return ()

    def process(self, task: Any) -> Iterator[Any]:
        for left in reversed(range(len(self.branches))):  # The original goes last, as a branch may change it.
            yield NO_INPUT if task is None else copy.deepcopy(task) if left else task

    def _default_name(self) -> str:
        return self._label


@attrs.frozen(eq=False)
class Parent:
    """One use of a composite. The same object may stand in a pipeline twice."""

    stage: CompositeStage


@attrs.frozen(eq=False)
class Arm:
    """One branch of one use of a `Branch`."""

    fork: Parent
    position: int
    name: str


@attrs.frozen
class Member:
    """A stage that is no composite, with the composites and the branches around it, outermost first."""

    stage: Any
    parents: tuple[Parent, ...] = ()
    arms: tuple[Arm, ...] = ()

    @property
    def prefix(self) -> str:
        """What its branches put before its name."""
        return "".join(f"{arm.name}." for arm in self.arms)

    @property
    def label(self) -> str:
        """What it is called before the compiler numbers repeats."""
        return self.prefix + name_of(self.stage) if isinstance(self.stage, Stage) else ""


def name_of(stage: Stage) -> str:
    """A stage's own name, given or not."""
    return stage.name or settings.default_name(stage)


def why_not_a_stage(item: object) -> str | None:
    """What to do about an object that was given as a stage and is none."""
    if isinstance(item, Stage):
        return None
    if isinstance(item, type) and issubclass(item, Stage):
        return f"{item.__name__} is a class: pass an instance, {item.__name__}()"
    if callable(item):
        return f"{getattr(item, '__name__', item)!r} is not a stage: decorate it with @stage"
    return f"{item!r} is not a stage: subclass ProcessingStage, or use @stage on a function"


def expand(
    stages: Iterable[Any], swap: Callable[[Parent], Stage] | None = None, depth: int = 0
) -> list[Member]:
    """`stages` with every composite replaced by its tuned children. `swap` may replace a composite first."""
    flat = []
    for given in stages:
        parent = Parent(given)
        stage = swap(parent) if swap and isinstance(given, CompositeStage) else given
        if not isinstance(stage, CompositeStage):
            flat.append(Member(stage, () if stage is given else (parent,)))
            continue
        if depth == _DEEPEST:
            settings.refuse(stage, [f"composites nest more than {depth} deep: does one contain itself?"])
        if isinstance(stage, Branch):
            children = list(_branches(stage, parent, swap, depth + 1))
        else:
            children = expand(stage.decompose(), swap, depth + 1)
        for name, changes in stage._tuning:
            if name not in (names := [child.label for child in children]):
                settings.refuse(stage, [f"it has no child {name!r}. {suggest(name, names)}"])
            children = [
                attrs.evolve(c, stage=c.stage.with_(**changes)) if c.label == name else c for c in children
            ]
        flat += [attrs.evolve(child, parents=(parent, *child.parents)) for child in children]
    return flat


def _branches(
    branch: Branch, parent: Parent, swap: Callable[[Parent], Stage] | None, depth: int
) -> Iterator[Member]:
    yield Member(Fork(branch))
    for position, (name, stages) in enumerate(branch.branches.items()):
        arm = Arm(parent, position, name)
        yield from (attrs.evolve(child, arms=(arm, *child.arms)) for child in expand(stages, swap, depth))
