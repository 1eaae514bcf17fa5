"""Reads an output folder's manifest, in any of its formats."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping

import attrs

from curator_exec import SpecError, storage
from curator_exec.storage import Location
from curator_exec_stages._base.manifest import MANIFEST, VERSION, Manifest, Written


def load_manifest(folder: Location, *, upgrade: bool = False) -> Manifest | None:
    """The folder's manifest, if it has one.

    Args:
        upgrade: The caller holds the lease, so a folder in an older format may be rearranged.
    """
    try:
        fields = {**json.loads((folder / MANIFEST).read())}
        if (version := fields.pop("version", None)) not in (1, 2, VERSION):
            raise ValueError(
                f"its format is version {version}, and this release reads up to version {VERSION}"
            )
        if "files" not in fields:
            raise ValueError(f"its format is version {version}, but it lists no files")
        if version == VERSION:
            fields["files"] = {name: Written(*row) for name, row in fields["files"].items()}
            return Manifest(**fields)
        from curator_exec_stages._base import old_manifests

        return old_manifests.upgraded(fields, folder) if upgrade else old_manifests.described(fields)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SpecError(
            f"{folder / MANIFEST} cannot be read ({error}): remove that output or use another folder"
        ) from None


@attrs.frozen(kw_only=True)
class Published:
    """What a reader needs to know about a writer's folder. Most attributes are those of `Manifest`.

    Attributes:
        finished: Whether the folder holds a finished run's files, whole. A later run that failed, or that is
            still at work, does not change that.
        finished_shards: The numbers of the shards whose files it holds, whole.
        completed_swap: Whether files have just been moved, so that an earlier listing is out of date.
    """

    finished: bool
    files: frozenset[str]
    dropped: bool | None
    inputs: tuple[str, ...]
    written_at: str
    run_id: str
    stage: str
    partition_types: Mapping[str, str]
    shards: int
    finished_shards: frozenset[int]
    completed_swap: bool


def published(folder: Location) -> Published | None:
    """What a writer has published in `folder`, or None if it is no writer's. Completes a swap that was cut short."""
    if (found := load_manifest(folder)) is None:
        return None
    if was_swapping := bool(found.moves or found.removals):
        # If its run is still at it, or if this user may not write here, the folder is not finished.
        with contextlib.suppress(SpecError, OSError), storage.lease(storage.folder_lease(folder)) as lease:
            found = load_manifest(folder) or found
            found.complete_swap(folder, lease)
    is_swapping = bool(found.moves or found.removals)
    return Published(
        finished=found.finished and not is_swapping,
        files=frozenset(found.files),
        dropped=found.dropped,
        inputs=tuple(found.inputs),
        written_at=found.written_at,
        run_id=found.run_id,
        stage=found.stage,
        partition_types=found.partition_types,
        shards=found.shards,
        finished_shards=frozenset(() if is_swapping else map(int, found.shares)),
        completed_swap=was_swapping and not is_swapping,
    )
