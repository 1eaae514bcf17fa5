"""Checks that a run's paths do not collide, and leases its outputs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import shlex
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from curator_exec import storage
from curator_exec._authoring.context import output_folders
from curator_exec._model.errors import SpecError
from curator_exec._model.paths import PathUse
from curator_exec._model.shard import Shard
from curator_exec._spec.spec import PipelineSpec
from curator_exec._worker.node_check import SharedPath

_RECOGNIZED_BY_BYTES = 64 << 10
_RAY_WORKING_DIRS = "/runtime_resources/working_dir_files/"


class _Use(NamedTuple):
    use: PathUse
    location: storage.Location
    real: str
    label: str
    stage: str


@attrs.frozen
class OwnedPaths:
    """The paths of a run that has passed the checks, and its leases on them.

    Attributes:
        shared: What the nodes must see of them.
    """

    _uses: Sequence[PathUse]
    _leases: Sequence[storage.Lease]
    shared: Sequence[SharedPath]

    def check(self) -> None:
        """Raise if a lease is lost. It is cheap enough to call before each poll."""
        for lease in self._leases:
            lease.check()

    @property
    def has_folder(self) -> bool:
        """Whether a stage writes a folder."""
        return any(use.kind == "folder" for use in self._uses)

    def inputs(self) -> tuple[str, ...]:
        """The paths that the readers were given."""
        return tuple(storage.shown(use.path) for use in self._of_readers())

    def input_files(self) -> dict[str, str]:
        """The readers' files, with their versions."""
        return {
            storage.shown(file): use.files[file] if isinstance(use.files, Mapping) else ""
            for use in self._of_readers()
            for file in use.files or ()
        }

    def _of_readers(self) -> Iterator[PathUse]:
        return filter(_is_of_reader, self._uses)


def _is_of_reader(use: PathUse) -> bool:
    return (use.kind, use.argument) == ("input", "path") and use.files is not None


@contextlib.contextmanager
def naming_outputs(spec: PipelineSpec) -> Iterator[None]:
    """Makes `run_outputs` answer. It cannot use `declared_paths`, for which the readers must list their input."""
    folders = (
        folder for each in spec.with_hooks for folder in getattr(each.stage, "_output_folders", tuple)()
    )
    token = output_folders.set(tuple(folder.resolved() for folder in folders))
    try:
        yield
    finally:
        output_folders.reset(token)


@contextlib.contextmanager
def own_paths(spec: PipelineSpec, *others: PathUse, shard: Shard | None = None) -> Iterator[OwnedPaths]:
    """Refuse a run whose paths collide, then keep other runs out of the outputs until the block ends.

    `others` are the run's own, such as the report. Call it after `preflight`.
    """
    with naming_outputs(spec):
        uses = _checked(spec, others)
    with contextlib.ExitStack() as stack:
        outputs = [declared for declared in uses if declared.use.kind in ("folder", "file")]
        held = [
            (output, lease) for output in outputs if (lease := stack.enter_context(_leased(output, shard)))
        ]
        for declared in uses:
            if declared.use.guard:
                stack.enter_context(declared.use.guard())
        leases = [lease for _, lease in held]
        yield OwnedPaths([declared.use for declared in uses], leases, list(_shared(uses, held)))
        for lease in leases:  # The guards publish next.
            lease.confirm()


def _shared(uses: Sequence[_Use], held: Sequence[tuple[_Use, storage.Lease]]) -> Iterator[SharedPath]:
    """Each reader's first and last file, and each output folder. The driver writes single files itself."""
    for source in (declared for declared in uses if _is_of_reader(declared.use)):
        files = list(source.use.files or ())
        for file in dict.fromkeys(files[:1] + files[-1:]):
            yield SharedPath(label=source.label, stage=source.stage, file=source.location.at(os.fspath(file)))
    for output, lease in held:
        if output.use.kind == "folder":
            place, token = lease.proof
            yield SharedPath(label=output.label, stage=output.stage, file=place, token=token)


def _checked(spec: PipelineSpec, others: Iterable[PathUse]) -> list[_Use]:
    others = [*(spec.dropped_writer.stage.declared_paths() if spec.dropped_writer else ()), *others]
    named = [(use, spec.name_as_written(s.name)) for s in spec.stages for use in s.stage.declared_paths()]
    uses = []
    for use, stage in (*named, *((use, "") for use in others)):
        owner = stage and f" of stage {stage!r}"
        location = storage.locate(
            use.path, use.storage_options, private=use.private, owner=use.argument + owner
        )
        label = f"{use.argument}={storage.shown(use.path)!r}{owner}"
        uses.append(_Use(use, location, location.resolved(), label, stage))
    outputs = [declared for declared in uses if declared.use.kind != "input"]
    problems = [
        _in_rays_cache(outputs),
        *(_same_path(*pair) for pair in itertools.combinations(outputs, 2)),
        *(_nested(*pair) for pair in itertools.permutations(outputs, 2)),
        *(_replaces_input(outputs, declared) for declared in uses if declared.use.kind == "input"),
    ]
    if any(problems):
        raise SpecError(*filter(None, problems))
    for use in (output.use for output in outputs):
        if use.recognize:
            side_file(use.path, use.argument, use.recognize, use.storage_options)
    return uses


def _in_rays_cache(outputs: Iterable[_Use]) -> str | None:
    """`ray job submit --working-dir` starts the driver in a copy of that folder, so relative paths lead there."""
    names, flags = [], []
    for output in (output for output in outputs if _RAY_WORKING_DIRS in output.real):
        argument, path = output.use.argument, output.real.partition(_RAY_WORKING_DIRS)[2].partition("/")[2]
        names.append(f"{argument}={path!r}" + (output.stage and f" of stage {output.stage!r}"))
        if output.stage:
            flags += ["--set", f"{output.stage}.{argument}=/mnt/shared/{path}"]
        else:
            flags += [f"--{argument.replace('_', '-')}", f"/mnt/shared/{path}"]
    if not names:
        return None
    return (
        f"{', '.join(names)} would be written into Ray's copy of the job's --working-dir. That is a cache on "
        "one node, which Ray may delete. Use URLs, or absolute paths that every node sees, as in: "
        f"ray job submit --working-dir . -- curator-exec run pipeline.yaml {shlex.join(flags)}"
    )


def _same_path(first: _Use, second: _Use) -> str | None:
    kinds = {first.use.kind, second.use.kind}
    if first.real != second.real or kinds == {"shared"}:
        return None
    if kinds == {"shared", "folder"} and not _same_format(first.use, second.use):
        return None
    return (
        f"{first.label} and {second.label} both write to {storage.shown(first.real)}: give each its own path"
    )


def _nested(outer: _Use, inner: _Use) -> str | None:
    if not inner.real.startswith(f"{outer.real}/"):
        return None
    if outer.use.kind == "file":
        return f"{outer.label} is a file, but {inner.label} needs it as a folder: choose another path"
    # Readers pass over hidden files, and over folders that start with an underscore and are no partition.
    *folders, name = inner.real[len(outer.real) + 1 :].split("/")
    folders += [] if inner.use.kind == "file" else [name]
    if any(p.startswith(".") for p in (*folders, name)) or any(
        p[0] == "_" and "=" not in p for p in folders if p
    ):
        return None
    if outer.use.kind == "folder" and _same_format(outer.use, inner.use):
        return (
            f"{inner.label} lies inside {outer.label}, so whoever reads that folder would take it for output: "
            "choose a path outside it"
        )
    return None


def _same_format(folder: PathUse, other: PathUse) -> bool:
    endings = (other.path.lower(),) if other.kind == "file" else other.extensions
    return any(ending.endswith(folder.extensions) for ending in endings)


def _replaces_input(outputs: list[_Use], source: _Use) -> str | None:
    files = {output.real: output for output in outputs if output.use.kind == "file"}
    folders = {output.real: output for output in outputs if output.use.kind == "folder"}
    if not files and not folders:
        return None
    resolve = functools.cache(lambda folder: source.location.at(folder).resolved())  # Many files share one.
    for file in [source.location.path] if source.use.files is None else source.use.files:
        for folder, _, name in (path.rpartition("/") for path in _names_of(os.fspath(file), resolve)):
            if output := files.get(f"{folder}/{name}"):
                return (
                    f"{output.label} is among this run's input ({storage.shown(file)}): choose another path"
                )
            if (output := folders.get(folder)) and name.lower().endswith(output.use.extensions):
                return (
                    f"{output.label} holds this run's input ({storage.shown(file)}): write to another folder"
                )
    return None


def _names_of(file: str, resolve: Callable[[str], str]) -> Iterator[str]:
    """Where `file` is, and what it leads to if it is a link."""
    folder, name = os.path.split(file)
    yield f"{resolve(folder)}/{name}"
    if os.path.islink(file):
        yield resolve(file)


def side_file(
    path: str | os.PathLike[str],
    argument: str,
    recognize: Callable[[bytes], bool],
    options: object = None,
    *,
    private: bool = False,
) -> storage.Location:
    """Where to write a file such as a report. Raises `SpecError` if that would fail, or replace other data.

    Args:
        recognize: As in `PathUse`.
    """
    file = storage.locate(path, options, private=private, owner=argument)
    label = f"{argument}={storage.shown(os.fspath(path))!r}"
    try:
        file = file.followed()
        if (found := file.info()) and found.is_folder:
            raise SpecError(f"{label} is a folder: name a file")
        if found and found.problem:
            raise SpecError(f"{label} {found.problem}")
        file.parent.check_writable()
        if found and found.size and not recognize(file.read(0, min(found.size, _RECOGNIZED_BY_BYTES))):
            raise SpecError(
                f"{label} would replace a file that holds other data: choose another path, or remove that file"
            )
    except OSError as error:
        raise SpecError(f"{label} cannot be written: {error.strerror or error}") from None
    return file


@contextlib.contextmanager
def _leased(output: _Use, shard: Shard | None) -> Iterator[storage.Lease | None]:
    """The block leaves no file or folder of its own."""
    if output.use.kind == "folder":
        file = storage.folder_lease(output.location, shard if output.use.takes_shards else None)
    elif (found := output.location.info()) and found.problem and os.path.exists(found.path):
        yield None  # A device or a pipe, such as /dev/stdout.
        return
    else:
        target = output.location.followed()
        file = target.parent / f"{storage.FOLDER_LEASE}-{zlib.crc32(os.fsencode(target.name)):08x}"
    missing, folder = [], file.parent
    while folder.local and not folder.info():
        missing.append(folder)
        folder = folder.parent
    try:
        with storage.lease(file, what=output.label) as lease:
            yield lease
    finally:
        for folder in missing:
            folder.remove_if_empty()
