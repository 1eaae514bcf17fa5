"""The `curator-exec` command."""

from __future__ import annotations

import argparse
import contextlib
import enum
import json
import os
import re
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from curator_exec._cli.flags import parse_flags
from curator_exec._config.arguments import Signature
from curator_exec._config.job import Job
from curator_exec._config.overrides import Override
from curator_exec._config.problems import in_short
from curator_exec._config.yaml_job import load_config, read_option
from curator_exec._driver.interrupts import orderly_sigterm
from curator_exec._model.errors import (
    BackendError,
    CuratorError,
    SpecError,
    StageError,
    UnsupportedError,
    nearest,
)
from curator_exec._planning.registry import automatic_backend, backend_names, find_backend

_FRAMES_SHOWN = 3
_LINES_SHOWN = 25
_LONGEST_LINE = 1000


class Status(enum.IntEnum):
    """The command's exit status. SIGTERM brings its own, 143."""

    FINISHED = 0
    FAILED = 1
    REFUSED = 2
    SKIPPED = 3
    INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Carry out a command line, and return the exit status."""
    verbose = False
    try:
        flags = parse_flags(sys.argv[1:] if argv is None else argv)
        verbose = "verbose" in flags.options
        if command := {"backends": _backends, "why": _why, "diff": _diff}.get(flags.command):
            return command(flags)
        with contextlib.ExitStack() as stack:
            stack.enter_context(orderly_sigterm())
            with contextlib.redirect_stdout(sys.stderr if getattr(flags, "json", False) else sys.stdout):
                job = stack.enter_context(_load(flags.file, [Override.parse(text) for text in flags.set]))
            options = {**job.options, **{key: read_option(key, v) for key, v in flags.options.items()}}
            verbose = options.get("verbose", False)
            return {"run": _run, "preview": _preview, "explain": _explain}[flags.command](job, options, flags)
    except KeyboardInterrupt as interrupt:
        return getattr(interrupt, "code", Status.INTERRUPTED)
    except Exception as error:
        if verbose and (error.__cause__ or not isinstance(error, CuratorError)):
            traceback.print_exception(error.__cause__ if isinstance(error, CuratorError) else error)
        print(f"curator-exec: error: {error if verbose else _briefly(error)}", file=sys.stderr)
        return Status.REFUSED if isinstance(error, SpecError | UnsupportedError) else Status.FAILED


def _load(file: str, overrides: Sequence[Override]) -> contextlib.AbstractContextManager[Job]:
    script = re.fullmatch(r"(.*\.py)(?::(\w+))?", file, re.DOTALL)
    path = script[1] if script else file
    if not os.path.exists(path):
        folder, name = os.path.split(path)
        close = nearest(name, os.listdir(folder or ".") if os.path.isdir(folder or ".") else [])
        advice = f". Did you mean {os.path.join(folder, close)!r}?" if close else ""
        raise SpecError(f"{path}: there is no such file{advice}")
    if not script:
        return load_config(path, overrides)
    from curator_exec._config.script import load_script

    return load_script(path, script[2] or "pipeline", overrides)


def _run(job: Job, options: dict[str, Any], flags: argparse.Namespace) -> Status:
    backend = job.find_backend(flags.backend, has_address=bool(options.get("address")))
    options = {"progress": True, **options, "backend": backend, "collect": False}
    return Status.SKIPPED if job.run(job.pipeline, None, options).failures else Status.FINISHED


def _preview(job: Job, options: dict[str, Any], flags: argparse.Namespace) -> Status:
    result = job.pipeline.preview(job.inputs_or(None), flags.rows)
    return Status.SKIPPED if result.failures else Status.FINISHED


def _explain(job: Job, options: dict[str, Any], flags: argparse.Namespace) -> Status:
    from curator_exec._explain.explanation import explain
    from curator_exec._model.cluster import Cluster

    spec = job.pipeline.compile_for(options, has_inputs=job.inputs is not None)
    cluster = Cluster.load(flags.cluster) if flags.cluster else None
    has_address = bool(options.get("address") or (cluster and len(cluster.at_most) > 1))
    if flags.backend:
        explanation = explain(spec, job.find_backend(flags.backend, has_address=has_address), cluster)
    else:
        explanation = explain(spec, None, cluster, configured=job.own_backend(has_address=has_address))
    return _show(explanation.to_json() if flags.json else str(explanation))


def _why(flags: argparse.Namespace) -> Status:
    from curator_exec._cli.why import why

    is_found, text = why(flags.folder, flags.conditions)
    _show(text)
    return Status.FINISHED if is_found else Status.FAILED


def _diff(flags: argparse.Namespace) -> Status:
    from curator_exec._cli.diff import diff

    return _show(diff(flags.first, flags.second))


def _backends(flags: argparse.Namespace) -> Status:
    rows, lines = [], []
    width = max(map(len, backend_names()), default=0)
    for name in backend_names():
        try:
            backend = find_backend(name)
            missing, options = backend.missing(), list(Signature.of(type(backend)).hints)
        except BackendError as error:
            missing, options = str(error), []
        default = name == automatic_backend()
        rows.append({"name": name, "default": default, "missing": missing, "options": options})
        state = f"not ready: {missing}" if missing else "ready"
        lines.append(f"{name:{width}}  {state}{' (what auto, the default, is here)' * default}")
    return _show(json.dumps(rows, indent=2) if flags.json else "\n".join(lines))


def _show(text: str) -> Status:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has enough. Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return Status.FINISHED


def _briefly(error: Exception) -> str:
    """The message, the last frames of a worker's traceback, and how to see what was left out."""
    if isinstance(error, SpecError):
        return str(error)
    text = error.summary if isinstance(error, StageError) else in_short(error)
    lines = [line[:_LONGEST_LINE] for line in text.split("\n")[:_LINES_SHOWN]]
    is_cut = "\n".join(lines) != text or not isinstance(error, CuratorError)
    if isinstance(error, StageError):
        frames = re.findall(r'^  File ".*(?:\n    (?![ ~^]*$).*)?', error.traceback, re.MULTILINE)
        own = [frame for frame in frames if not re.match(r'  File "[^"]*/curator_exec(_stages)?/', frame)]
        lines += own[-_FRAMES_SHOWN:]
        is_cut |= len(frames) > len(own[-_FRAMES_SHOWN:])
    return "\n".join([*lines, *["--verbose shows this in full."] * is_cut])
