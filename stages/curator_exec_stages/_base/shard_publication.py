"""How the shards of a job array write one folder. They work side by side, and take turns at its manifest.

A shard's files have ids that begin with its label. The manifest holds a digest of the sources that each shard had,
and the folder is finished once all of them agree with how the latest shard saw the sources divided.

A shard replaces its own files when it ends, with one exception. If the folder is finished and the sources are now
divided differently, doing so would leave rows missing or repeated. The shard's files then wait in the work folder,
with a record of them, and the last shard publishes all at once. Appended files wait in the same way.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping

import attrs

from curator_exec import CuratorError, RunInfo, SpecError, storage
from curator_exec.storage import Location
from curator_exec.toolkit import Shard
from curator_exec_stages._base.conflicts import Mode, no_rows_error
from curator_exec_stages._base.manifest import Manifest, Written
from curator_exec_stages._base.messages import some
from curator_exec_stages._base.publication import Publication, warn
from curator_exec_stages._base.published import load_manifest
from curator_exec_stages._base.storage import digest
from curator_exec_stages._base.work_folder import Contents, id_in, shard_of


class ShardPublication(Publication):
    """One shard's hold on an output folder."""

    def __init__(
        self, folder: Location, run: RunInfo, mode: Mode, extensions: tuple[str, ...], *, dropped: bool
    ) -> None:
        assert run.shard
        self._shard, self._turn = run.shard, contextlib.ExitStack()
        self._record: bytes | None = None  # Of this shard's files, if they must wait.
        self._publishing: set[int] = set()
        self._missing: list[int] = []
        self._have_all_run = False
        with self._turn:
            self._take_turn(folder)
            super().__init__(folder, run, mode, extensions, dropped=dropped)

    def _take_turn(self, folder: Location) -> None:
        self._turn_lease = self._turn.enter_context(storage.lease(storage.folder_lease(folder), wait=True))
        self._turn.callback(setattr, self, "_turn_lease", None)

    def _check_start(self, alike: list[str]) -> None:
        earlier = self._earlier
        if earlier.mode == "error" and not self._known.finished:
            own = {name: file for name, file in earlier.files.items() if self._is_own(file.id)}
            attrs.evolve(earlier, files=own).check_start(alike)
            earlier = attrs.evolve(earlier, mode="update")
        earlier.check_start(alike)
        if earlier.mode == "append" and self._known.finished and earlier.vouched:
            # Each shard has a checkpoint of its own, which knows nothing of a source that was in another share.
            appended = {name for sources in self._known.sources.values() for name in sources}
            if again := sorted(appended & earlier.run.sources.keys()):
                raise SpecError(
                    f"the rows of {some(again, 3)} were appended to {self._folder} already. Leave out the inputs "
                    "that were appended or, to append them again, use a new checkpoint_dir"
                )

    def _has_published(self) -> bool:
        return not self._known.finished and str(self._shard.number) in self._recorded_shares()

    def _recorded_shares(self) -> dict[str, str]:
        return self._known.shares if self._known.shards == self._shard.total else {}

    def settle(self, run: RunInfo) -> dict[str, Location]:
        """Returns all of the folder's files only to the shard that completes it, since that one reads them."""
        try:
            self._take_turn(self._folder)
            self._known = load_manifest(self._folder) or Manifest()
            self._complete_swap(self._known)
            places = super().settle(run)
        except BaseException:
            self._turn.close()
            raise
        return {
            name: at for name, at in places.items() if self.is_complete or self._is_own(self.files[name].id)
        }

    def _choose(self, run: RunInfo, found: Contents, new: dict[str, Written]) -> dict[str, Written]:
        known, (own, total) = self._known, self._shard
        shares = [digest(f"{run.pipeline}\n{share}") for share in run.shares]
        recorded = {} if self.generation else self._recorded_shares()
        earlier: dict[Shard | None, dict[str, Written]] = {}
        for name, file in known.files.items():
            earlier.setdefault(shard_of(file.id), {})[name] = file
        loses_all_rows = run.shares[own] and str(own) in recorded and self._shard in earlier and not new
        if loses_all_rows and (not known.dropped or run.failures):
            raise no_rows_error(str(self._folder), run.failures)

        waiting = dict(self._waiting_parts(found, shares))
        parts = {number: files for number, files in waiting.items() if files is not None} | {own: new}
        self._publishing = set(parts)
        for number in range(total):
            files = earlier.get(Shard(number, total), {})
            if recorded.get(str(number)) == shares[number] and files.keys() <= found.ours.keys():
                parts.setdefault(number, files)
        self._missing = sorted(set(range(total)) - parts.keys())
        self._have_all_run = set(self._missing) <= {*waiting, *map(int, () if known.finished else recorded)}
        self.is_complete = not self._missing
        if self._missing and known.finished:
            record = {"share": shares[own], "generation": self.generation, "files": new}
            self._record = json.dumps(record).encode()
            return {}

        files = _joined(parts, self._folder)
        self._next.shares = {} if self.generation else recorded | {str(n): shares[n] for n in parts}
        if self.is_complete:
            now = attrs.evolve(self._earlier, run=run, manifest=known, files=found.ours)
            return attrs.evolve(now, vouched=set(), checkpoints=()).staying(files) | files
        for shard, theirs in earlier.items():
            if (
                shard
                and shard.total == total
                and shard.number not in parts
                and not files.keys().isdisjoint(theirs)
            ):
                self._next.shares.pop(str(shard.number), None)  # It loses a file to this shard.
        return {name: file for name, file in known.files.items() if not self._is_own(file.id)} | files

    def _waiting_parts(
        self, found: Contents, shares: list[str]
    ) -> Iterator[tuple[int, dict[str, Written] | None]]:
        """Each other shard that waits, with its files. They are None if it saw other sources, or if some are gone."""
        numbers = [n for n in self._siblings() if _record_path(Shard(n, self._shard.total)) in found.work]
        paths = [self._work.location / _record_path(Shard(n, self._shard.total)) for n in numbers]
        for number, data in zip(numbers, self._folder.map(lambda path: path.read(), paths), strict=True):
            record, files = json.loads(data), None
            if (record["share"], record["generation"]) == (shares[number], self.generation):
                with contextlib.suppress(FileNotFoundError):
                    files = self._located(
                        {name: Written(*row) for name, row in record["files"].items()}, found
                    )
            yield number, files

    def _siblings(self) -> set[int]:
        return set(range(self._shard.total)) - {self._shard.number}

    def seal(self, partition_types: Mapping[str, str]) -> None:
        super().seal({**({} if self.is_complete else self._known.partition_types), **partition_types})

    def end(self, *, succeeded: bool) -> None:
        with self._turn:
            super().end(succeeded=succeeded)

    def _publish(self) -> None:
        if self._record:
            (self._work.location / _record_path(self._shard)).write(self._record, sync=True)
        else:
            super()._publish()
        if not (missing := some(map(str, self._missing))):
            return
        if self._have_all_run:
            raise CuratorError(
                f"this shard's files in {self._folder} are kept, but these shards had other sources or have lost "
                f"files: {missing}. Run them again. All shards must see the same sources in the same order"
            )
        fate = "keeps its earlier output" if self._record else "is not finished"
        warn(f"{self._folder} {fate} until these shards have run too: {missing}")

    def _clear_work(self) -> None:
        """The other shards may be at work, or have failed and be resumed."""
        needed = {Shard(number, self._shard.total) for number in self._siblings() - self._publishing}
        names = self._work.names()
        ids = {path: id_in(path) for path in names}
        gone = [
            p
            for p, at in ids.items()
            if (shard_of(at) not in needed if self.is_complete else self._is_own(at))
        ]
        if len(gone) < len(names):
            self._work.remove(gone)
        else:
            super()._clear_work()

    def _give_up(self, found: Contents) -> None:
        if not self.checkpoint:
            self._work.remove(path for at, (path, _) in found.staged.items() if self._is_own(at))


def _record_path(shard: Shard) -> str:
    return f"{shard.label}-waiting.v1.json"


def _joined(parts: Mapping[int, Mapping[str, Written]], folder: Location) -> dict[str, Written]:
    files: dict[str, Written] = {}
    for part in parts.values():
        if twice := files.keys() & part.keys():
            raise FileExistsError(
                f"two shards have written {folder / min(twice)}: give each batch its own name"
            )
        files |= part
    return files
