"""The driver's side of writing a folder: from a look at what it holds, to the swap that publishes the new files."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

import attrs

from curator_exec import RunInfo, SpecError, revoke_output, storage
from curator_exec.storage import Location
from curator_exec.toolkit import Shard
from curator_exec_stages._base import claims, manifest
from curator_exec_stages._base.conflicts import Earlier, Mode
from curator_exec_stages._base.manifest import Manifest, Written
from curator_exec_stages._base.messages import some
from curator_exec_stages._base.published import load_manifest
from curator_exec_stages._base.storage import digest
from curator_exec_stages._base.work_folder import Contents, WorkFolder, id_in, shard_of

_PARTIAL = re.compile(r"\.curator-exec-[0-9a-f]+\.partial")


class Publication:
    """One run's hold on an output folder. Making it checks the folder, and lets the run's workers write.

    Attributes:
        in_place: Whether there is nothing to protect, so that files go straight to their final names.
        foreign: The files that no writer made, or that have been edited.
        generation: Tells the names of appended files from earlier ones.
        checkpoint: The id of the run's checkpoint, or "".
        prefix: What the ids of the run and of its files begin with.
        is_complete: After `settle`: whether the folder will be finished. A shard may leave it to another.
    """

    is_complete = True
    _turn_lease: storage.Lease | None = None

    def __init__(
        self, folder: Location, run: RunInfo, mode: Mode, extensions: tuple[str, ...], *, dropped: bool
    ) -> None:
        self.prefix = f"{run.shard.label}-" if run.shard else ""
        self._folder, self._work, self._run_id = folder, WorkFolder(folder), self.prefix + run.run_id
        self._lease = storage.held_lease(storage.folder_lease(folder, run.shard))
        self._known = known = load_manifest(folder, upgrade=True) or Manifest()
        self._complete_swap(known)
        found = Contents.of(self._work, known)
        _refuse_other_shards(folder, found, run.shard)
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
        self._check_start(alike)
        if alike:
            warn(f"{run.stage}: {folder} holds files that it did not write, which stay: {some(alike)}")

        is_finished = known.finished and bool(ours or not known.files)
        has_others = bool(alike) and (known.finished or not known.run_id)
        self.in_place = not (is_finished or has_others or self._has_published())
        appends = mode == "append" and is_finished and bool(ours)
        self.generation = known.generation + 1 if appends else 0
        # Shards all have the same sources, so one list does for an array.
        maker = f"shards-{self.generation}" if run.shard else self.checkpoint
        self._next = Manifest(
            run_id=run.run_id,
            stage=run.stage,
            pipeline=run.pipeline,
            checkpoint=self.checkpoint,
            written_at=str(folder),
            inputs=list(run.inputs),
            sources={**(known.sources if appends else {}), maker: run.sources},
            dropped=dropped,
            shards=run.shard.total if run.shard else 0,
        )
        self._staged: dict[str, str] = {}
        self._is_sealed = False
        self._clear(found, self._intact(run, claimed, found), ours)
        for path in elsewhere:
            revoke_output(path)
        self._work.gate(self._run_id).write(b"open")  # An empty object would take two requests to look up.

    def _check_start(self, alike: list[str]) -> None:
        self._earlier.check_start(alike)

    def _has_published(self) -> bool:
        """Whether the folder, although it is not finished, holds finished files that this run will replace."""
        return bool(self._known.shares) and not self._known.finished

    def _is_own(self, file_id: str) -> bool:
        """False for the files of other shards."""
        return file_id.startswith(self.prefix)

    def _is_in_place(self, name: str, file: Written, found: Contents) -> bool:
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

    def _intact(self, run: RunInfo, claimed: Mapping[str, Written], found: Contents) -> dict[str, Written]:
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
            warn(
                f"{run.stage}: finished files in {self._folder} are missing or changed, and are written again: "
                f"{some(damaged)}"
            )
        for name in damaged:
            revoke_output((self._folder / name).path)
        return {name: file for name, file in claimed.items() if verdicts[name]}

    def _clear(self, found: Contents, intact: Mapping[str, Written], ours: Mapping[str, Written]) -> None:
        """Remove what unfinished runs left, except for what the checkpoint vouches for."""
        # A partial file that a shard finds may be one that another shard is writing.
        stale = {name for name in found.present if _PARTIAL.fullmatch(name) and not self.prefix}
        if self.in_place:
            kept = intact.keys() & self._earlier.vouched
            stale |= {name for name, file in ours.items() if self._is_own(file.id) and name not in kept}
        self._folder.map(lambda name: (self._folder / name).remove(), stale)
        manifest.remove_empty_partitions(self._folder, stale)
        if self.in_place:
            known = self._known
            files = {name: file for name, file in known.files.items() if name in ours and name not in stale}
            self._known = attrs.evolve(self._next, files=files)
            if not known.finished and known.shards == self._next.shards:  # Other shards may have published.
                self._known.shares, self._known.partition_types = known.shares, known.partition_types
            self._known.save(self._folder)
        ids = {file.id for file in intact.values()}
        self._work.remove(path for path in found.work if self._is_own(at := id_in(path)) and at not in ids)

    def settle(self, run: RunInfo) -> dict[str, Location]:
        """Stop the workers' writes, and choose the files to publish. Returns where each of them is now."""
        self._confirm_leases()
        self._work.gate(self._run_id).remove()
        found = Contents.of(self._work, self._known)
        new = self._located(claims.claims_in(self._folder, run)[0], found)
        self._next.files = files = dict(sorted(self._choose(run, found, new).items()))
        self._staged = {name: found.staged[f.id][0] for name, f in files.items() if f.id in found.staged}
        ours = {
            name: file
            for name, file in {**self._earlier.files, **found.ours}.items()
            if name in found.present
        }
        if in_the_way := sorted(self._staged.keys() & found.present.keys() - ours.keys()):
            raise FileExistsError(in_the_way_message(self._folder / in_the_way[0]))
        if self.generation and files:
            self._next.generation = self.generation if self._staged else self._known.generation
        self._next.removals = {
            name: found.present[name].size
            for name, file in ours.items()
            if name not in files and (self.is_complete or self._is_own(file.id))
        }
        return {name: self._where(name) for name in files}

    def _located(self, written: Mapping[str, Written], found: Contents) -> dict[str, Written]:
        """The files as the manifest will list them. Raises unless each is staged or in place, and whole."""
        files = {}
        for name, file in written.items():
            entry = found.staged[file.id][1] if file.id in found.staged else None
            if self._is_in_place(name, file, found):
                entry, file = found.present[name], self._latest(name, file)
            if entry is None or not claims.has_size(entry, file):
                raise FileNotFoundError(
                    f"{self._folder} lacks {name} as it was written. Every node must see the same folder, and "
                    "nothing may remove or change its files during a run"
                )
            files[name] = file._replace(size=entry.size)
        return files

    def _choose(self, run: RunInfo, found: Contents, new: dict[str, Written]) -> dict[str, Written]:
        """All the files of the next manifest."""
        return attrs.evolve(self._earlier, run=run).staying(new) | new

    def _confirm_leases(self) -> None:
        """Raise if the folder is another run's now."""
        for lease in filter(None, (self._lease, self._turn_lease)):
            lease.confirm()

    def _complete_swap(self, saved: Manifest) -> None:
        saved.complete_swap(self._folder, self._turn_lease or self._lease)

    def _where(self, name: str) -> Location:
        return self._work.location / self._staged[name] if name in self._staged else self._folder / name

    @property
    def files(self) -> Mapping[str, Written]:
        """After `settle`: the files that will be published."""
        return self._next.files

    def put(self, name: str, data: bytes) -> None:
        """After `settle`: add a file to the output, or publish other contents for one."""
        if name in self.foreign and name not in self._next.files:
            raise FileExistsError(in_the_way_message(self._folder / name))
        place = self.stage(name, data)
        file = self._next.files.get(name, Written(id_in(place.name), 0))._replace(size=len(data))
        self._next.files[name] = claims.stamped(file, place, data) if file.checksum else file

    def stage(self, name: str, data: bytes) -> Location:
        """After `settle`: have the swap move `data` to `name`. Returns where it waits."""
        place = self._work.place_for(os.urandom(10).hex())
        place.in_place_of(self._folder / name).write(data, sync=bool(self.checkpoint))
        self._staged[name] = place.name
        self._next.removals.pop(name, None)
        return place

    def seal(self, partition_types: Mapping[str, str]) -> None:
        """The output is whole, and may be published if the rest of the run succeeds."""
        self._next.partition_types, self._is_sealed = dict(partition_types), True

    def end(self, *, succeeded: bool) -> None:
        """Publish the output of a run that succeeded. After any other run, remove what cannot be resumed."""
        self._confirm_leases()
        if succeeded and self._is_sealed:
            self._publish()
        else:
            self._work.gate(self._run_id).remove()
            self._give_up(Contents.of(self._work, self._known))

    def _publish(self) -> None:
        self._next.finished, self._next.moves = self.is_complete, self._staged
        self._next.save(self._folder)
        self._complete_swap(self._next)
        if self.is_complete and not self._next.finished:
            raise FileNotFoundError(f"files were removed from {self._work.location} during the run")
        self._clear_work()

    def _clear_work(self) -> None:
        self._work.location.remove_tree()

    def _give_up(self, found: Contents) -> None:
        if self.in_place and not found.ours:
            (self._folder / manifest.MANIFEST).remove()
        if not (self.checkpoint and found.staged) and not (self.in_place and found.ours):
            self._work.location.remove_tree()


def _refuse_other_shards(folder: Location, found: Contents, shard: Shard | None) -> None:
    """Raise if a live run writes the folder as a shard of another array. The leases of dead ones are removed."""
    for name in found.present:
        other = shard_of(name.removeprefix(f"{storage.FOLDER_LEASE}."))
        if (
            other
            and not (shard and shard.total == other.total)
            and storage.folder_lease(folder, other).name == name
        ):
            with storage.lease(folder / name, what=f"{folder}, as {other.label}"):
                pass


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


def warn(message: str) -> None:
    """Log a warning."""
    from loguru import logger

    logger.warning("{}", message)
