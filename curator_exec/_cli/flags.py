"""The command's flags and help text."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from curator_exec._config.values import Value, scalar
from curator_exec._model.errors import SpecError, suggest

_STATUSES = (
    "exit status: 0 finished, 1 failed, 2 wrong flag, file or pipeline, 3 finished with skipped tasks, "
    "130 Ctrl-C, 143 SIGTERM"
)


class _Parser(argparse.ArgumentParser):
    """Raises `SpecError`, and suggests a flag for one that it does not know."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise SpecError(f"{message}. See `{self.prog} --help`")

    def refuse_unknown(self, words: Sequence[str]) -> None:
        known = self._option_string_actions
        for word in words:
            flag = word.partition("=")[0]
            if word == "--":
                break
            if flag.startswith("--") and flag not in known:
                raise SpecError(f"`{self.prog}` has no flag {flag}. {suggest(flag, known)}")


class _Option(argparse.Action):
    """Keeps a run option as a `Value`, so that it is read by the same rules as in a file."""

    def __call__(self, parser: Any, namespace: Any, text: Any, flag: str | None = None) -> None:
        place = flag or ""
        value = scalar(self.const, place) if self.nargs == 0 else Value(text, place, text)
        namespace.options = {**namespace.options, self.dest: value}


class _Version(argparse.Action):
    """Looks the version up only when asked, as that is slow."""

    def __call__(self, parser: Any, namespace: Any, text: Any, flag: str | None = None) -> None:
        from importlib import metadata

        print(metadata.version("curator-exec"))
        parser.exit()


def parse_flags(words: Sequence[str]) -> argparse.Namespace:
    """The `command` and its flags. Run options are in `options`, by keyword."""
    parser = _Parser(prog="curator-exec", description="Run a data-curation pipeline on any backend.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, epilog: str | None = None) -> _Parser:
        added = commands.add_parser(name, help=text, description=text, epilog=epilog)
        added.set_defaults(options={})
        return added

    run = command("run", "run a pipeline", _STATUSES)
    _pipeline_flags(
        run,
        "by default CURATOR_EXEC_BACKEND, the file's backend, or auto: ray_data if a Ray cluster is given, "
        "and else multiprocess",
    )
    for flag, key, metavar, text in (
        (
            "--address",
            "address",
            "HOST:PORT",
            "the Ray cluster, or auto for this machine's; by default RAY_ADDRESS",
        ),
        (
            "--on-change",
            "on_change",
            "keep|redo",
            "if a stage differs from the checkpoint's: keep its work, or redo it",
        ),
        ("--key", "key", "MODULE:NAME", "a function that gives an input its identity in the checkpoint"),
        (
            "--shard",
            "shard",
            "I/N|slurm",
            "do share I of N of the sources, from 0, or this array task's share",
        ),
        ("--keep-failed", "keep_failed", "FILE", "pickle the skipped tasks into this file"),
        (
            "--startup-timeout",
            "startup_timeout_s",
            "SECONDS",
            "how long a stage may wait for resources (300)",
        ),
        ("--grace", "grace_s", "SECONDS", "how long a worker may take to tear down (60)"),
        ("--report", "report", "FILE", "write a .json or .html report, also if the run fails"),
        ("--write-dropped", "write_dropped", "FOLDER", "keep every dropped row here, with the reason"),
    ):
        run.add_argument(flag, dest=key, action=_Option, metavar=metavar, help=text)
    _switch(run, ["-q", "--quiet"], "progress", "false", "print no progress and no closing table")

    preview = command(
        "preview", "run a sample of the rows here, write nothing, and show what each stage does"
    )
    _file_flags(preview)
    preview.add_argument("--rows", type=int, default=1000, metavar="N", help="how many rows to take (1000)")

    explain = command("explain", "show the steps and each backend's own settings; start nothing")
    _pipeline_flags(explain, "by default all of them, side by side")
    explain.add_argument(
        "--cluster", metavar="FILE", help="plan for the nodes in this file, not this machine"
    )
    why = command(
        "why", "say which stage dropped some rows, and why", "exit status: 1 if no such row was dropped"
    )
    why.add_argument("folder", metavar="FOLDER", help="the folder that --write-dropped named")
    why.add_argument(
        "conditions",
        nargs="+",
        metavar="FIELD=VALUE",
        help="what the rows must all have; FIELD~=TEXT looks for a part of the value",
    )

    diff = command("diff", "compare two runs: changed arguments, and each stage's rows, drops and time")
    diff.add_argument("first", metavar="A.json", help="a report, as --report writes it")
    diff.add_argument("second", metavar="B.json", help="the report to compare it with")

    backends = command("backends", "list the installed backends")
    for lister in (explain, backends):
        lister.add_argument("--json", action="store_true", help="print JSON")

    if words and words[0] in commands.choices:
        commands.choices[words[0]].refuse_unknown(words[1:])
    elif words and not words[0].startswith("-"):
        raise SpecError(f"there is no command {words[0]!r}. {suggest(words[0], commands.choices)}")
    else:
        parser.refuse_unknown(words[:1])
    return parser.parse_args(words or ["--help"])


def _file_flags(parser: _Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="a YAML file, or script.py[:name]")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="STAGE.KEY=VALUE",
        help="change a stage's setting or, in a YAML pipeline, its argument; may be repeated",
    )
    _switch(parser, ["-v", "--verbose"], "verbose", "true", "show full tracebacks and the engine's log lines")


def _pipeline_flags(parser: _Parser, default_backend: str) -> None:
    _file_flags(parser)
    parser.add_argument("--backend", metavar="NAME", help=default_backend)
    parser.add_argument(
        "--checkpoint-dir",
        action=_Option,
        metavar="FOLDER",
        help="record finished work here, and resume from it",
    )
    _switch(parser, ["--no-fuse"], "fuse", "false", "give every stage its own workers")
    _switch(parser, ["--fuse"], "fuse", "true", "let neighbours share workers, whatever the file says")


def _switch(parser: _Parser, flags: Sequence[str], key: str, value: str, text: str) -> None:
    parser.add_argument(*flags, dest=key, action=_Option, nargs=0, const=value, help=text)
