"""The driver's side of writing a folder: from a look at what it holds, to the swap that publishes the new files."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

import attrs

from curator_exec import RunInfo, SpecError, revoke_output, storage
from curator_exec.storage import Entry, Location
from curator_exec_stages._base import claims, manifest
from curator_exec_stages._base.conflicts import Earlier, Mode
from curator_exec_stages._base.manifest import Manifest, Written
from curator_exec_stages._base.messages import some
from curator_exec_stages._base.storage import digest
from curator_exec_stages._base.work_folder import WorkFolder, files_in

_PARTIAL = re.compile(r"\.curator-exec-[0-9a-f]+\.partial")


@attrs.frozen
class _Contents:
    """One look at an output folder.

    Attributes:
        present: Its files, by name.
        work: The files in its work folder, by relative path.
        staged: The path and the entry of each staged file, by id.
        begun: The name of each file that an unfinished run has written in place, by id.
        ours: The files in `present` that a writer made, and whose size is unchanged.
    """

    present: dict[str, Entry]
    work: dict[str, Entry]
    staged: dict[str, tuple[str, Entry]]
    begun: dict[str, str]
    ours: dict[str, Written]

    @classmethod
    def of(cls, work: WorkFolder, known: Manifest) -> _Contents:
        present, names = files_in(work.output), work.names()
        begun = [] if known.finished else [(n, Written(at, size)) for n, at, size in work.begun(names)]
        ours = {
            name: file
            for name, file in (*known.files.items(), *begun)
            if name in present and present[name].size == file.size
        }
        return cls(present, names, work.staged(names), {file.id: name for name, file in begun}, ours)


class Publication:
    """One run's hold on an output folder. Making it checks the folder, and lets the run's workers write.

    Attributes:
        in_place: Whether there is nothing to protect, so that files go straight to their final names.
        foreign: The files that no writer made, or that have been edited.
        generation: Tells the names of appended files from earlier ones.
        checkpoint: The id of the run's checkpoint, or "".
    """

    def __init__(
        self, folder: Location, run: RunInfo, mode: Mode, extensions: tuple[str, ...], *, dropped: bool
    ) -> None:
        self._folder, self._work, self._run_id = folder, WorkFolder(folder), run.run_id
        self._lease = storage.held_lease(folder / storage.FOLDER_LEASE)
        self._known = known = manifest.load(folder, upgrade=True) or Manifest()
        known.complete_swap(folder, self._lease)
        found = _Contents.of(self._work, known)
        self.checkpoint = _checkpoint_id(run)

        claimed, elsewhere = claims.claims_in(folder, run)
        vouched = {name for name, file in claimed.items() if self._is_in_place(name, file, found)}
        # A file that the checkpoint recorded is ours even if it was cut or changed. It is written again.
        ours = found.ours | {name: self._latest(name, claimed[name]) for name in vouched}
        self.foreign = frozenset(found.present.keys() - ours.keys())
        alike = sorted(name for name in self.foreign if name.endswith(extensions))
        # Manifests of formats 1 and 2 knew a checkpoint by its path.
        checkpoints = (self.checkpoint, *[digest(run.work_dir)] * run.resumed) if self.checkpoint else ()
        self._earlier = Earlier(
            folder=str(folder),
            mode=mode,
            run=attrs.evolve(run, claimed=frozenset(), notes={}),
            manifest=known,
            files=ours,
            vouched=vouched,
            checkpoints=checkpoints,
        )
        self._refuse_own_input(run, ours)
        self._earlier.check_start(alike)
        if alike:
            _warn(f"{run.stage}: {folder} holds files that it did not write, which stay: {some(alike)}")

        is_finished = known.finished and bool(ours or not known.files)
        self.in_place = not is_finished and (not alike or (bool(known.run_id) and not known.finished))
        appends = mode == "append" and is_finished and bool(ours)
        self.generation = known.generation + 1 if appends else 0
        self._next = Manifest(
            run_id=run.run_id,
            stage=run.stage,
            pipeline=run.pipeline,
            checkpoint=self.checkpoint,
            written_at=str(folder),
            inputs=list(run.inputs),
            sources={**(known.sources if appends else {}), self.checkpoint: run.sources},
            dropped=dropped,
        )
        self._staged: dict[str, str] = {}
        self._leftovers: dict[str, int] = {}
        self._is_sealed = False
        self._clear(found, self._intact(run, claimed, found), ours)
        for path in elsewhere:
            revoke_output(path)
        self._work.gate(run.run_id).write(b"open")  # An empty object would take two requests to look up.

    def _is_in_place(self, name: str, file: Written, found: _Contents) -> bool:
        listed = self._known.files.get(name)
        is_known = found.begun.get(file.id) == name or (listed is not None and listed.id == file.id)
        return is_known and name in found.present and file.id not in found.staged

    def _latest(self, name: str, file: Written) -> Written:
        """The manifest knows better than the claim, since the driver may have rewritten the file."""
        listed = self._known.files.get(name)
        return listed if listed and listed.id == file.id and (listed.checksum or not file.checksum) else file

    def _refuse_own_input(self, run: RunInfo, ours: Mapping[str, Written]) -> None:
        """The core has looked for input in the writer's format. Earlier output may have another, or partitions."""
        here, folders = f"{self._folder.resolved()}/", {}
        for source in run.sources if ours and run.inputs else ():
            folder, _, name = source.rpartition("/")
            if folder not in folders:
                folders[folder] = self._folder.at(folder or "/").resolved()
            if f"{folders[folder]}/{name}".removeprefix(here) in ours:
                raise SpecError(f"{self._folder} holds this run's input ({source}): write to another folder")

    def _intact(self, run: RunInfo, claimed: Mapping[str, Written], found: _Contents) -> dict[str, Written]:
        """The checkpoint's files that are still as they were written. The sources of the others are done again."""

        def is_intact(name: str) -> bool:
            file = claimed[name]
            if file.id in found.staged:
                path, entry = found.staged[file.id]
                return claims.is_intact(self._work.location / path, entry, file)
            return self._is_in_place(name, file, found) and claims.is_intact(
                self._folder / name, found.present[name], self._latest(name, file)
            )

        verdicts = dict(zip(claimed, self._folder.map(is_intact, claimed), strict=True))
        if damaged := sorted(name for name, intact in verdicts.items() if not intact):
            _warn(
                f"{run.stage}: finished files in {self._folder} are missing or changed, and are written again: "
                f"{some(damaged)}"
            )
        for name in damaged:
            revoke_output((self._folder / name).path)
        return {name: file for name, file in claimed.items() if verdicts[name]}

    def _clear(self, found: _Contents, intact: Mapping[str, Written], ours: Mapping[str, Written]) -> None:
        """Remove what unfinished runs left, except for what the checkpoint vouches for."""
        stale = {name: None for name in found.present if _PARTIAL.fullmatch(name)}
        if self.in_place:
            stale |= dict.fromkeys(
                name for name in ours if name not in intact or name not in self._earlier.vouched
            )
        self._folder.map(lambda name: (self._folder / name).remove(), stale)
        manifest.remove_empty_partitions(self._folder, stale)
        if self.in_place:
            files = {
                name: file for name, file in self._known.files.items() if name in ours and name not in stale
            }
            self._known = attrs.evolve(self._next, files=files)
            self._known.save(self._folder)
        self._work.keep_only(found.work, {file.id for file in intact.values()})

    def settle(self, run: RunInfo) -> dict[str, Location]:
        """Stop the workers' writes, and choose the files to publish. Returns where each of them is now."""
        self._confirm_lease()
        self._work.gate(self._run_id).remove()
        found = _Contents.of(self._work, self._known)
        new = {}
        for name, file in claims.claims_in(self._folder, run)[0].items():
            if file.id in found.staged:
                self._staged[name], entry = found.staged[file.id]
                new[name] = file._replace(size=entry.size)
            elif self._is_in_place(name, file, found) and claims.has_size(
                entry := found.present[name], latest := self._latest(name, file)
            ):
                new[name] = latest._replace(size=entry.size)
            else:
                raise FileNotFoundError(
                    f"{self._folder} lacks {name} as it was written. Every node must see the same folder, and "
                    "nothing may remove or change its files during a run"
                )
        ours = {
            name: found.present[name].size
            for name in {*found.ours, *self._earlier.files} & found.present.keys()
        }
        if in_the_way := sorted(self._staged.keys() & found.present.keys() - ours.keys()):
            raise FileExistsError(in_the_way_message(self._folder / in_the_way[0]))
        staying = attrs.evolve(self._earlier, run=run).staying(new)
        self._next.files = dict(sorted((staying | new).items()))
        if self.generation and self._next.files:
            self._next.generation = self.generation if self._staged else self._known.generation
        self._leftovers = ours
        return {name: self._where(name) for name in self._next.files}

    def _confirm_lease(self) -> None:
        """Raise if the folder is another run's now."""
        if self._lease:
            self._lease.confirm()

    def _where(self, name: str) -> Location:
        return self._work.location / self._staged[name] if name in self._staged else self._folder / name

    @property
    def files(self) -> Mapping[str, Written]:
        """After `settle`: the files that will be published."""
        return self._next.files

    def put(self, name: str, data: bytes) -> None:
        """After `settle`: publish other contents for one of the files."""
        place, file = self.stage(name, data), self._next.files[name]._replace(size=len(data))
        self._next.files[name] = claims.stamped(file, place, data) if file.checksum else file

    def stage(self, name: str, data: bytes) -> Location:
        """After `settle`: have the swap move `data` to `name`. Returns where it waits."""
        place = self._work.place_for(os.urandom(10).hex())
        place.in_place_of(self._folder / name).write(data, sync=bool(self.checkpoint))
        self._staged[name] = place.name
        return place

    def seal(self, partition_types: Mapping[str, str]) -> None:
        """The output is whole, and may be published if the rest of the run succeeds."""
        self._next.partition_types, self._is_sealed = dict(partition_types), True

    def end(self, *, succeeded: bool) -> None:
        """Publish the output of a run that succeeded. After any other run, remove what cannot be resumed."""
        self._confirm_lease()
        if succeeded and self._is_sealed:
            self._next.finished, self._next.moves = True, self._staged
            self._next.removals = {
                name: n for name, n in self._leftovers.items() if name not in self._next.files
            }
            self._next.save(self._folder)
            self._next.complete_swap(self._folder, self._lease)
            if not self._next.finished:
                raise FileNotFoundError(f"files were removed from {self._work.location} during the run")
            self._work.location.remove_tree()
            return
        self._work.gate(self._run_id).remove()
        found = _Contents.of(self._work, self._known)
        if self.in_place and not found.ours:
            (self._folder / manifest.MANIFEST).remove()
        if not (self.checkpoint and found.staged) and not (self.in_place and found.ours):
            self._work.location.remove_tree()


def in_the_way_message(file: Location) -> str:
    """Why `file` is not replaced."""
    return f"{file} is in the way: no writer made it, or it has been edited. Move it or write elsewhere"


def _checkpoint_id(run: RunInfo) -> str:
    """A name for the run's checkpoint, which it keeps when it is moved, and loses when it is deleted."""
    if not run.checkpointed:
        return ""
    file = storage.locate(run.work_dir, private=True) / "checkpoint-id.v1"
    try:
        return file.read().decode()
    except FileNotFoundError:
        file.write((made := os.urandom(8).hex()).encode(), sync=True)
        return made


def _warn(message: str) -> None:
    from loguru import logger

    logger.warning("{}", message)
