"""An index's folder: `index.json`, and the files in `data/` that it lists.

Data files are written once. A run copies its own there at its end, and they become part of the index when
`index.json` is replaced. That happens last, when the run's output has been published.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import msgspec

from curator_exec import CuratorError, PathUse, SpecError, storage
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._dedup.lasting.catalog import Batch, Run

_FORMAT = 1  # Raise it when the files change, or when a text would get other keys.
_CATALOG, _DATA, _ENDING = "index.json", "data", ".indexed"


class _Header(msgspec.Struct):
    format: int


class _Catalog(_Header):
    """`made_by` is the stage with the arguments that decide its keys."""

    made_by: str
    runs: list[Run]


@attrs.frozen
class StoreWithIndex(Store):
    """A run's work files, among which those of the index can be read too."""

    index: storage.Location

    def _file(self, name: str) -> storage.Location:
        return self.index / _DATA / name if name.endswith(_ENDING) else super()._file(name)

    def _error(self, name: str, fault: str) -> CuratorError:
        if not name.endswith(_ENDING):
            return super()._error(name, fault)
        return CuratorError(
            f"the index's file {self._file(name)} {fault}. Every node must see the index. If it is damaged, restore "
            "it from a copy, or run all its input again with a new index"
        )


class IndexFolder:
    """The driver's dealings with an index."""

    def __init__(self, location: storage.Location, made_by: str) -> None:
        self.location, self._made_by = location, made_by
        self._next: list[Run] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexFolder, (self.location, self._made_by)

    def declared_paths(self) -> Iterable[PathUse]:
        """The folder, with a guard that finishes what `add` began if the run succeeds."""
        yield PathUse(
            self.location.path,
            "folder",
            argument="index",
            storage_options=self.location.options,
            private=True,
            guard=self._guarded,
        )

    def runs(self) -> list[Run]:
        """What the index holds. Raises if it is not one that this stage can use."""
        file = self.location / _CATALOG
        try:
            if (found := self.location.info()) and not found.is_folder:
                raise SpecError(f"index={str(self.location)!r} is a file: use a folder")
            if not file.info():
                self._require_empty()
                return []
            data = file.read_trusted()
            if (version := msgspec.json.decode(data, type=_Header).format) != _FORMAT:
                raise SpecError(f"{file} has format {version}, and this release reads {_FORMAT}: upgrade it")
            catalog = msgspec.json.decode(data, type=_Catalog)
        except (OSError, msgspec.DecodeError) as error:
            raise SpecError(f"{file} cannot be read as a dedup index: {error}") from None
        if catalog.runs and catalog.made_by != self._made_by:
            raise SpecError(
                f"the index {self.location} was made by {catalog.made_by}, and its keys mean nothing to "
                f"{self._made_by}: use the same stage and arguments, or a new index"
            )
        return catalog.runs

    def copied(self, work: Store, batches: Sequence[Batch]) -> list[Batch]:
        """`batches`, with their files copied here from the work folder."""
        if not (self.location / _CATALOG).info():  # Data files without it mean that it was lost.
            self._write([])
        data = Store(self.location / _DATA)

        def copy(name: str) -> str:
            return name and data.write(name.partition(".")[2] + _ENDING, work.read(name), sync=True)

        return [Batch(b.size, b.sources, *data.map(copy, (b.keys, b.shingles, b.labels))) for b in batches]

    def replace_on_success(self, runs: list[Run]) -> None:
        """Make these the index's runs, if the run that is under way succeeds."""
        self._next = runs

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        self._next = None
        try:
            yield
            if self._next is not None:
                try:
                    self._write(self._next)
                except OSError as error:
                    raise CuratorError(f"the index {self.location} could not be updated: {error}") from error
        finally:
            with contextlib.suppress(OSError, CuratorError):  # The next run clears up instead.
                self._remove_unlisted()

    def _confirm_lease(self) -> None:
        """A run that was suspended must not undo the work of one that has taken over."""
        if lease := storage.held_lease(self.location / storage.FOLDER_LEASE):
            lease.confirm()

    def _write(self, runs: list[Run]) -> None:
        self._confirm_lease()
        catalog = _Catalog(_FORMAT, self._made_by, runs)
        (self.location / _CATALOG).write(msgspec.json.encode(catalog), sync=True)

    def _remove_unlisted(self) -> None:
        """The files of replaced sources, and those that a failed or killed run had copied."""
        listed = {name for run in self.runs() for batch in run.batches for name in batch.files}
        data = self.location / _DATA
        unlisted = [data / name for name in data.list() if name.endswith(_ENDING) and name not in listed]
        self._confirm_lease()
        data.map(lambda file: file.remove(), unlisted)

    def _require_empty(self) -> None:
        if names := sorted(name for name in self.location.list() if not name.startswith(".")):
            raise SpecError(
                f"index={str(self.location)!r} holds {names[0]!r} but no {_CATALOG}, so it is no dedup index: "
                "use a new or an empty folder"
            )
