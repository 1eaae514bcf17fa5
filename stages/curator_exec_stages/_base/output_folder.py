"""A folder of atomically written files, and what happens to its earlier output."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Literal, get_args

import attrs

from curator_exec import (
    PathUse,
    RunInfo,
    SpecError,
    revoke_output,
)
from curator_exec.toolkit import checks
from curator_exec_stages._base import folder_files, manifest
from curator_exec_stages._base.claims import claim, claims_in, is_intact, stamp_of
from curator_exec_stages._base.conflicts import refuse_conflicts
from curator_exec_stages._base.folder_files import Entry
from curator_exec_stages._base.listing import inputs_of, some
from curator_exec_stages._base.manifest import Manifest
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.rollback import Rollback
from curator_exec_stages._base.storage import (
    Options,
    PathLike,
    absolute,
    atomic_write,
    checked_options,
    file_stem,
    is_url,
    shown,
)

Mode = Literal["overwrite", "append", "error"]


@attrs.define
class _Guard:
    """Whether the core will say how the run ended, and the run once it has begun to write."""

    held: bool = False
    run: RunInfo | None = None


class OutputFolder:
    """A folder that one stage writes files into. The stage passes on its four driver hooks.

    Only files that the folder's manifest lists, at the size it records, are ever replaced or removed.

    Args:
        mode: What to do with earlier output: replace it, add to it, or refuse to run.
        extensions: The endings of the files written. Other people's files with these get a warning.
        owner: The stage's class, for errors.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        mode: Mode = "overwrite",
        extensions: tuple[str, ...] = (),
        storage_options: Options = None,
        owner: str = "writer",
    ) -> None:
        refuse(owner, {"mode": mode}, mode=checks.one_of(*get_args(Mode)))
        self.path = absolute(path, owner)
        self.mode = mode
        self.options = checked_options(storage_options, owner)
        self._extensions = extensions
        self._rollback = Rollback(self.path, self.options)
        self._guard = _Guard()  # Shared with the run's copy.
        self._foreign: frozenset[str] = frozenset()
        self._previous: dict[str, int] = {}  # The files of the previous output that are still in place.
        self._stamps: dict[str, str] = {}
        self._generation = 0
        self._serial = 0
        self._checkpointed = False

    def preflight(self) -> None:
        """Refuse a path that cannot be a folder."""
        nearest = self.path
        while not is_url(nearest) and not os.path.exists(nearest):
            nearest = os.path.dirname(nearest)
        if folder_files.exists(nearest, self.options):
            raise SpecError(f"{shown(nearest)} is a file, but output goes into a folder: choose another path")
        if not is_url(nearest) and not os.access(nearest, os.W_OK):
            raise SpecError(f"cannot write to {shown(self.path)}: {nearest} is not writable")

    def declared_paths(self) -> Iterable[PathUse]:
        """The folder, with a guard that puts the previous output back if the run fails."""
        return [PathUse(self.path, "folder", extensions=self._extensions, guard=self._guarded)]

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if is_url(self.path):
                from curator_exec_stages._base.lease import lease

                stack.enter_context(lease(self.path, self.options))
            guard = self._guard
            guard.held, guard.run = True, None
            stack.callback(setattr, guard, "held", False)
            try:
                yield
            except GeneratorExit:  # The caller closed a stream, and may hold the paths of its files.
                raise
            except BaseException as failure:
                self._undo(failure)
                raise
            if guard.run:
                self._rollback.commit()

    def _undo(self, failure: BaseException) -> None:
        run = self._guard.run
        try:
            if run and manifest.load(self.path, self.options).run_id == run.run_id:
                self._rollback.roll_back(resumable=run.checkpointed)
        except Exception as error:  # The run's own failure is the one to raise.
            failure.add_note(f"Earlier output is still in {shown(self.path)}/{manifest.WORK}: {error}")

    def before_run(self, run: RunInfo) -> None:
        """Apply the mode to what the folder holds, and have the checkpoint redo files that are damaged."""
        try:
            self._begin(run)
        except OSError as error:  # An object store's errors do not say which path they are about.
            raise SpecError(f"cannot write to {shown(self.path)}: {error}") from error

    def _begin(self, run: RunInfo) -> None:
        old, present = manifest.load(self.path, self.options), self._entries()
        if old.previous:  # The writer may have finished, but its run was killed before it succeeded.
            old.complete = False
        claims = claims_in(self.path, run)
        ours = {
            name: old.written_in.get(name, 0)
            for name, size in old.files.items()
            if name in present and (size in (None, present[name].size) or name in claims)
        }
        self._foreign = frozenset(present.keys() - ours)
        last = old.undone if run.resumed and old.undone and old.undone.work_dir == run.work_dir else old
        alike = sorted(name for name in self._foreign if name.endswith(self._extensions))
        refuse_conflicts(self.path, self.mode, run, last, ours, alike)
        if alike:
            _warn(
                f"{run.stage}: {shown(self.path)} holds files that it did not write, which stay: {some(alike)}"
            )

        previous = _finished_part(old, ours, present) if old.complete else old.previous
        kept: dict[str, int] = {}
        self._generation = 0
        if self.mode == "append":
            continues = not last.complete or run.resumed
            kept = {name: old.written_in.get(name, 0) for name in last.kept} if continues else ours
            self._generation = last.generation + (bool(ours) and not continues)
        # Files that no checkpoint vouches for go now, so that a killed run leaves no old rows beside new.
        wanted = {**kept, **{name: made.serial for name, made in claims.items()}}
        wanted = {name: serial for name, serial in wanted.items() if name not in self._foreign}
        stamps = {name: made.stamp for name, made in claims.items() if made.stamp}
        for known in filter(None, (old.undone, old, previous)):
            stamps |= {n: stamp for n, stamp in known.stamps.items() if known.written_in[n] == wanted.get(n)}
        self._serial, self._checkpointed, self._stamps = old.next_serial(), run.checkpointed, {}
        record = Manifest(
            run_id=run.run_id,
            stage=run.stage,
            fingerprint=run.fingerprint,
            work_dir=run.work_dir,
            generation=self._generation,
            serial=self._serial,
            inputs=[shown(path) for listing in inputs_of(run) for path in listing.paths],
            kept=sorted(kept),
            stamps=stamps,
            previous=previous,
        )
        self._guard.run = attrs.evolve(run, claimed=frozenset())
        self._rollback.switch(record, ours, wanted, keep_all=False)
        in_previous = previous.written_in if previous else {}
        self._previous = {name: serial for name, serial in wanted.items() if in_previous.get(name) == serial}
        if claims:
            self._revoke_damaged(run, claims, stamps)

    def _revoke_damaged(self, run: RunInfo, names: Iterable[str], stamps: Mapping[str, str]) -> None:
        present, damaged = self._entries(), []

        def check(name: str) -> None:
            path = f"{self.path}/{name}"
            if name in self._foreign or not is_intact(
                path, present.get(name), stamps.get(name), self.options
            ):
                damaged.append(name)

        folder_files.for_each(self.path, check, list(names))
        for name in damaged:
            revoke_output(f"{self.path}/{name}")
        if damaged:
            _warn(
                f"{run.stage}: finished files in {shown(self.path)} are missing or changed, and are written again: "
                f"{some(sorted(damaged))}"
            )

    def path_for(self, name: str, extension: str, partition: str = "") -> str:
        """The path of the file for the data called `name`, which may be any text, in `key=value/` folders."""
        appended = f".append-{self._generation:04d}" if self._generation else ""
        return f"{self.path}/{partition}{file_stem(name)}{appended}{extension}"

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[IO[bytes]]:
        """In a worker: write and claim the file that `path_for` named."""
        name = path.removeprefix(f"{self.path}/")
        if name in self._foreign:
            raise FileExistsError(
                f"{shown(path)} is in the way: no writer made it, or it has been edited. Move it or write elsewhere"
            )
        self._save_previous(name)
        manifest.mark(self.path, name, self._serial, self.options)
        with self._writing(name) as file:
            yield file
        claim(path, self._serial, self._stamps.pop(name, None))

    def replace(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Between `settle` and `seal`: write one of our files again, atomically."""
        name = path.removeprefix(f"{self.path}/")
        self._save_previous(name)
        self._stamps.pop(name, None)
        return self._writing(name)

    def _save_previous(self, name: str) -> None:
        if name in self._previous:
            self._rollback.set_aside(name, self._previous[name])

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[IO[bytes]]:
        # Waiting for the disk and taking a checksum matter only when a checkpoint will vouch for the file.
        path, checksum = f"{self.path}/{name}", None
        scratch = f"{self.path}/{manifest.WORK}"
        with atomic_write(path, self.options, scratch=scratch, sync=self._checkpointed) as file:
            yield file
            if self._checkpointed:
                file.close()
                with open(file.name, "rb") as written:
                    checksum = folder_files.checksum(written)
        if checksum:
            self._stamps[name] = stamp_of(path, checksum, self.options)

    def settle(self, run: RunInfo) -> list[str]:
        """The first half of `after_run`: withdraw stale files, and return the paths of ours that remain."""
        record, present = manifest.load(self.path, self.options), self._entries()
        if record.run_id not in ("", run.run_id):
            raise RuntimeError(
                f"another run began writing to {shown(self.path)} during this one: give each its own"
            )
        claims = claims_in(self.path, run)
        if missing := sorted(claims.keys() - present.keys()):
            raise FileNotFoundError(
                f"{shown(self.path)} lacks files that were written: {some(missing)}. Every node must see the same "
                "folder, and nothing may remove its files during a run"
            )
        if replaced := sorted(n for n, made in claims.items() if made.serial != record.written_in.get(n)):
            raise RuntimeError(
                f"{shown(self.path)} holds files that were replaced after the checkpoint recorded them: "
                f"{some(replaced)}. Run again to redo them"
            )
        if run.failures and not (claims or run.rows_in) and record.previous and self.mode != "append":
            raise RuntimeError(
                f"{run.failures} task(s) failed and no row got this far, so the earlier output in "
                f"{shown(self.path)} is not replaced with nothing"
            )
        self._stamps = {name: made.stamp for name, made in claims.items() if made.stamp} | record.stamps
        ours, staying = record.files.keys() & present.keys(), claims.keys() | set(record.kept)
        stale = {name: record.written_in[name] for name in sorted(ours - staying)}
        self._rollback.withdraw(stale, keep=lambda name: self._previous.get(name) == stale[name])
        return [f"{self.path}/{name}" for name in sorted(ours & staying)]

    def seal(self) -> None:
        """The second half of `after_run`: record the finished output."""
        record, present = manifest.load(self.path, self.options), self._entries()
        record.files = {name: present[name].size for name in sorted(record.files) if name in present}
        record.written_in = {name: record.written_in[name] for name in record.files}
        record.stamps = {name: stamp for name, stamp in self._stamps.items() if name in record.files}
        record.complete = True
        record.save(self.path, self.options)
        if not self._guard.held:
            self._rollback.commit()

    def after_run(self, run: RunInfo) -> None:
        """Leave exactly this run's files, and those that it appended to."""
        self.settle(run)
        self.seal()

    def _entries(self) -> dict[str, Entry]:
        return folder_files.entries(self.path, self.options)


def _finished_part(old: Manifest, ours: Mapping[str, int], present: Mapping[str, Entry]) -> Manifest | None:
    """A finished run's manifest, for those of its files that are still there."""
    if not ours:
        return None
    files: dict[str, int | None] = {name: present[name].size for name in ours}
    stamps = {name: stamp for name, stamp in old.stamps.items() if name in ours}
    return attrs.evolve(old, files=files, written_in=dict(ours), stamps=stamps, previous=None, undone=None)


def _warn(message: str) -> None:
    from loguru import logger

    logger.warning("{}", message)
