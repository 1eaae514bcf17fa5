"""Decides what a run may do to the files that its output folder already holds. These rules touch no file."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Set
from typing import Literal

import attrs

from curator_exec import RunInfo, SpecError
from curator_exec_stages._base.manifest import Manifest, Written
from curator_exec_stages._base.messages import some
from curator_exec_stages._base.storage import digest

Mode = Literal["update", "overwrite", "append", "error"]


def no_rows_error(folder: str, failures: int) -> RuntimeError:
    """Why a run that wrote no rows does not publish that."""
    failed = f" ({failures} task(s) failed)" if failures else ""
    return RuntimeError(
        f"no row got this far{failed}, so the earlier output in {folder} is not replaced with nothing. "
        "If no rows are the right result, remove that folder first"
    )


@attrs.frozen(kw_only=True)
class Earlier:
    """The output that a run finds in its folder.

    Attributes:
        files: The files there that a writer made, and that nobody has edited.
        vouched: Those of them that the run's checkpoint has recorded.
        checkpoints: The ids under which the run's checkpoint is known, the current one first. Empty without one.
    """

    folder: str
    mode: Mode
    run: RunInfo
    manifest: Manifest
    files: Mapping[str, Written]
    vouched: Set[str]
    checkpoints: tuple[str, ...]

    def check_start(self, alike: Collection[str]) -> None:
        """Raise `SpecError` if the run may not begin. `alike` are other people's files in the writer's format."""
        manifest, run = self.manifest, self.run
        held = sorted({*self.files, *alike})
        if self.mode == "error" and held and not self.vouched and manifest.checkpoint not in self.checkpoints:
            raise SpecError(
                f'{self.folder} already holds {some(held)}: use mode="overwrite" or mode="append"'
            )
        if not self.files or self.mode == "overwrite":
            return
        if manifest.shares and not manifest.finished and (gone := self._gone(self._all_sources())):
            raise SpecError(
                f"{self.folder} holds what some shards of an unfinished array made of {some(gone, 3)}, which this "
                'run does not read. Run the other shards first, give the writer mode="overwrite" to replace that '
                "output, or write to another folder"
            )
        if self.mode == "append":
            before = self._own_sources() if manifest.finished else {}
            if changed := [
                name for name, version in before.items() if run.sources.get(name, version) != version
            ]:
                raise SpecError(
                    f"the rows of {some(changed, 3)} were appended to {self.folder}, and it has changed since. To "
                    "append it again, use a new checkpoint_dir and leave out the other inputs that were appended. "
                    'To replace all that the folder holds, use mode="overwrite"'
                )
        elif manifest.pipeline not in (None, run.pipeline):
            raise self._refusal(f"the output of the pipeline {manifest.pipeline!r}")
        elif manifest.finished and manifest.generation:
            raise self._refusal("rows that were appended")
        elif manifest.pipeline is None:
            is_alike = not (manifest.inputs or run.inputs) or set(manifest.inputs) & set(run.inputs)
            if not is_alike and not self._is_resumed:
                raise self._refusal(f"output that was made from {some(manifest.inputs, 3) or 'other inputs'}")
        elif run.inputs or not self._is_resumed:
            gone = self._gone(self._all_sources())
            # Leaving out the input that made a run fail costs no finished work.
            if gone and (manifest.finished or len(gone) == len(self._all_sources())):
                sources = some(gone, 3) if manifest.inputs else "other inputs"
                raise self._refusal(f"output that was made from {sources}, which this run does not read")

    def staying(self, new: Mapping[str, Written]) -> dict[str, Written]:
        """The earlier files that stay beside the run's `new` ones. Raises if rows would be lost or repeated."""
        if not self.manifest.finished:
            return {}
        others = {name: file for name, file in self.files.items() if name not in new}
        staying = self._appended(others) if self.mode == "append" else {}
        if others and not new and not staying and (not self.manifest.dropped or self.run.failures):
            raise no_rows_error(self.folder, self.run.failures)
        # The start of the run could not show that these were made of the same sources.
        is_doubtful = self.manifest.pipeline is None or self._gone(self._all_sources())
        if others and is_doubtful and self.mode in ("update", "error"):
            raise self._refusal(f"{some(sorted(others), 3)}, which this run did not write again")
        return staying

    def _appended(self, others: Mapping[str, Written]) -> dict[str, Written]:
        """All stay, except for files whose sources the run's checkpoint has had done again."""
        before = self._own_sources()
        gone = set(map(digest, self._gone(before)))
        staying = {}
        for name, file in others.items():
            origins = set(file.origins.split())
            if file.checkpoint not in self.checkpoints and name not in self.vouched:
                staying[name] = file
            elif before and self.run.inputs and (not gone or (origins and not origins & gone)):
                continue
            elif (
                (len(gone) == len(before) or (origins and origins <= gone))
                if before and self.run.inputs
                else name in self.vouched and not self.run.follows_barrier
            ):
                staying[name] = file._replace(checkpoint="", origins="")
            else:
                raise RuntimeError(
                    f"{name} in {self.folder} may hold both rows that this run has made again and rows of inputs "
                    "that are gone, so nothing was appended. To append only the new inputs, leave out the others "
                    'and use a new checkpoint_dir. To replace all that the folder holds, use mode="overwrite"'
                )
        return staying

    @property
    def _is_resumed(self) -> bool:
        """Whether the checkpoint knows the files as its own."""
        if self.manifest.finished:
            return len(self.vouched) == len(self.files)
        return bool(self.vouched) or self.manifest.checkpoint in self.checkpoints

    def _own_sources(self) -> Mapping[str, str]:
        return self.manifest.sources.get(self.checkpoints[0], {}) if self.checkpoints else {}

    def _all_sources(self) -> set[str]:
        return {name for sources in self.manifest.sources.values() for name in sources}

    def _gone(self, sources: Collection[str]) -> list[str]:
        """Those that the run lacks. A source that was moved along with the folder is still the same."""
        gone = [name for name in sources if name not in self.run.sources]
        if gone and self.run.inputs and self.manifest.written_at not in ("", self.folder):
            now = {os.path.relpath(name, self.folder) for name in self.run.sources}
            gone = [name for name in gone if os.path.relpath(name, self.manifest.written_at) not in now]
        return sorted(gone)

    def _refusal(self, held: str) -> SpecError:
        how = ", as in write_dropped=JsonlWriter(path, mode=...)" if self.manifest.dropped else ""
        return SpecError(
            f'{self.folder} holds {held}. Give the writer mode="append" to keep that or mode="overwrite" to '
            f"replace it{how}, or write to another folder"
        )
