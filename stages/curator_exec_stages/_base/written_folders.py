"""Decides which of the folders that pipelines wrote are a part of a reader's input."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Collection, Mapping

from curator_exec import SpecError
from curator_exec.storage import Location, shown
from curator_exec.toolkit import run_outputs
from curator_exec_stages._base.messages import some
from curator_exec_stages._base.published import Published
from curator_exec_stages._base.walking import is_below

_REMEDY = "Give the reader the one that you mean, or a list of both to read both"


def files_of(outputs: Mapping[str, Published]) -> set[str]:
    """The whole paths of the files that these folders' writers made."""
    return {f"{folder}/{name}" for folder, record in outputs.items() for name in record.files}


def set_aside(
    place: Location, base: str, outputs: Mapping[str, Published], data: Collection[str]
) -> dict[str, Published]:
    """The subfolders that hold no input: this run's own output, dropped rows, and what was made from `place`.

    The last two are the input where there is nothing else. Raises if the rest is unfinished or repeats rows.

    Args:
        outputs: The writers' folders in and around `base`.
        data: The files that would be read.
    """
    below = {folder: record for folder, record in outputs.items() if is_below(folder, base)}
    aside = {f: record for f, record in below.items() if place.at(f).resolved() in run_outputs()}
    dropped = {f: record for f, record in below.items() if record.dropped}
    if outputs.keys() - dropped.keys() or set(data) - files_of(dropped):
        aside |= dropped
    derived = {f: r for f, r in below.items() if not {shown(base), str(place)}.isdisjoint(r.inputs)}
    if set(data) - files_of(aside | derived):
        aside |= derived
    # Releases up to 0.2.0 did not mark dropped rows. A folder inside another of the same run holds such rows.
    runs_around = {record.run_id for folder, record in outputs.items() if folder not in below}
    aside |= {f: r for f, r in below.items() if r.dropped is None and r.run_id in runs_around}

    rest = {folder: record for folder, record in outputs.items() if folder not in aside}
    _refuse_unfinished({folder: record for folder, record in rest.items() if not record.finished})
    files = set(data) - files_of(aside)
    read = {f: r for f, r in rest.items() if f in below and not files.isdisjoint(files_of({f: r}))}
    for folder, record in read.items():
        _refuse_unmarked_drops(folder, record, rest)
        if folder not in derived:
            _refuse_repeats(place, base, folder, record, files)
    return aside


def _refuse_unfinished(unfinished: Mapping[str, Published]) -> None:
    """Raise unless there is none, or each shard of one array has finished in a folder of its own."""
    if not unfinished:
        return
    folders, (total, *other_totals) = some(map(shown, unfinished)), {r.shards for r in unfinished.values()}
    done = sorted(number for record in unfinished.values() for number in record.finished_shards)
    if total and not other_totals:
        if done == list(range(total)) and len(unfinished) == total > 1:
            return
        if missing := sorted(set(range(total)).difference(done)):
            raise SpecError(
                f"rows are missing in {folders}, since these of the {total} shards that write there have not "
                f"finished: {some(map(str, missing))}. Let them finish, or run them again"
            )
    raise SpecError(
        f"the run that writes {folders} has not finished, so rows are missing there. "
        "Let it finish, run it again, or remove that folder"
    )


def _refuse_unmarked_drops(folder: str, record: Published, outputs: Mapping[str, Published]) -> None:
    """An unmarked folder of dropped rows shows only in that a filter, not a writer, is named as its stage."""
    if record.dropped is not None or "writer" in record.stage.lower():
        return
    for other, sibling in outputs.items():
        if other != folder and sibling.run_id == record.run_id:
            raise SpecError(
                f"{shown(folder)} may hold the rows that {record.stage} dropped on the way to {shown(other)}. {_REMEDY}"
            )


def _refuse_repeats(place: Location, base: str, folder: str, record: Published, files: set[str]) -> None:
    """Raise if `folder` was made from other files that are read along with it."""
    for written in record.inputs:
        source = written
        if record.written_at not in ("", shown(folder)) and not _exists(place, written):
            source = _moved(written, record.written_at, shown(folder))
        if not is_below(f"{source}/", shown(base)):
            continue
        for file in files:
            path = shown(file)
            if not is_below(file, folder) and (
                is_below(f"{path}/", source) or fnmatch.fnmatchcase(path, source)
            ):
                raise SpecError(
                    f"{shown(folder)} was made from {source}, so reading both would give rows twice. {_REMEDY}"
                )


def _exists(place: Location, path: str) -> bool:
    """Whether `path` is still there. Another store is not asked, since the options are not meant for it."""
    return path.split("/")[:3] == place.path.split("/")[:3] and place.at(path).info() is not None


def _moved(source: str, old: str, new: str) -> str:
    """Where `source` is now, if it was moved together with the folder that was `old` and is `new`."""
    parts, old_parts = source.split("/"), old.split("/")
    shared = len(os.path.commonprefix([parts, old_parts]))  # noqa: RUF071
    return "/".join(new.split("/")[: shared - len(old_parts) or None] + parts[shared:])
