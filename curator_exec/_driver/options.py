"""The options of one run, and the rules about them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Literal, TypedDict

import attrs

from curator_exec._authoring.stage import Stage
from curator_exec._model.errors import SpecError, suggest
from curator_exec._model.shard import Shard, parse_shard
from curator_exec._planning.backend import Backend
from curator_exec._util import checks

Path = str | os.PathLike[str]


class RunKeywords(TypedDict, total=False):
    """The keywords of `Pipeline.run` and `Pipeline.stream`."""

    backend: str | Backend | None
    address: str | None
    checkpoint_dir: Path | None
    on_change: Literal["keep", "redo"] | None
    key: Callable[[Any], object] | None
    shard: tuple[int, int] | str | None
    collect: bool
    keep_failed: bool
    fuse: bool
    startup_timeout_s: float
    grace_s: float
    progress: bool | None
    report: Path | None
    write_dropped: Path | Stage | None
    verbose: bool


_SECONDS = checks.Rule(checks.number(0, infinite=True).test, "a number of seconds")
_RULES = {
    "address": checks.Rule(lambda v: v is None or isinstance(v, str), '"HOST:PORT" or "auto"'),
    "on_change": checks.optional(checks.one_of("keep", "redo")),
    "write_dropped": checks.optional(
        checks.Rule(
            lambda v: checks.PATH.test(v) or isinstance(v, Stage), "a folder, or a writer such as JsonlWriter"
        )
    ),
    "key": checks.optional(checks.FUNCTION),
    "progress": checks.optional(checks.FLAG),
    **dict.fromkeys(("checkpoint_dir", "report"), checks.optional(checks.PATH)),
    **dict.fromkeys(("collect", "keep_failed", "fuse", "verbose"), checks.FLAG),
    **dict.fromkeys(("startup_timeout_s", "grace_s"), _SECONDS),
}


@attrs.frozen(kw_only=True)
class RunOptions:
    """`RunKeywords` with their defaults. `Pipeline.run` says what each means."""

    backend: str | Backend | None = None
    address: str | None = None
    checkpoint_dir: Path | None = None
    on_change: Literal["keep", "redo"] | None = None
    key: Callable[[Any], object] | None = None
    shard: Shard | None = attrs.field(default=None, converter=parse_shard)
    collect: bool = True
    keep_failed: bool = False
    fuse: bool = True
    startup_timeout_s: float = 300
    grace_s: float = 60
    progress: bool | None = None
    report: Path | None = None
    write_dropped: Path | Stage | None = None
    verbose: bool = False

    @classmethod
    def checked(cls, keywords: RunKeywords) -> RunOptions:
        """The options, or one `SpecError` with all that is wrong with them."""
        fields = attrs.fields_dict(cls)
        unknown = [
            f"{n}={v!r} is no option of a run. {suggest(n, fields)}"
            for n, v in keywords.items()
            if n not in fields
        ]
        if problems := [*unknown, *checks.problems(keywords, _RULES)]:
            raise SpecError(*problems)
        return cls(**keywords)
