"""A stage's identity, in the form that a cache needs."""

from __future__ import annotations

import contextlib
import json

import attrs

from curator_exec import storage
from curator_exec._authoring.stage import RunnableStage
from curator_exec._identity.stage import Record, StageIdentity
from curator_exec._model.errors import SpecError

_FORMAT = 1


class CacheIdentity:
    """Says which of a cache's entries belong to a stage as it is now. Make it on the driver, after `preflight`.

    Raises `SpecError` if the stage depends on something that cannot be seen into, as no entry could ever be reused.

    Args:
        cache: The cache's folder. A small record is kept in it for each version of the stage's code, from which a
            later run learns which files the stage writes, and which have changed.

    Attributes:
        version: A digest of all that the stage's results depend on. It belongs in the key of every entry.
        changes: A sentence for each file that has changed since the last run of the same code.
    """

    def __init__(self, stage: RunnableStage, name: str, cache: storage.Location) -> None:
        self._identity = identity = StageIdentity(stage, [cache.resolved()])
        self._file = cache / f"stages/{identity.code_digest}.json"
        before = self._stored()
        identity.look_at_files(before)
        if identity.unseen:
            raise SpecError(
                *(
                    f"stage {name!r} cannot tell when its cache_dir is out of date: {why}"
                    for why in identity.unseen
                )
            )
        self.version = identity.digest
        self.changes = [change.text for change in identity.changes(before, repr(name))] if before else []

    def __getstate__(self) -> dict[str, object]:
        """A stage that holds this is sent to workers, which need only the version."""
        return {"version": self.version}

    def save(self) -> None:
        """Call when the run has ended, in whatever way."""
        self._identity.note_written()
        self._file.write(
            json.dumps({"format": _FORMAT, "stage": attrs.asdict(self._identity.record)}).encode()
        )

    def _stored(self) -> Record | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            if (stored := json.loads(self._file.read()))["format"] == _FORMAT:
                return Record(**stored["stage"])
        return None
