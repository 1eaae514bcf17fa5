"""The records of a checkpoint, in format 3. Its state is what they give when they are applied in order.

A phase is a number, which is fractional for the rounds of a barrier that repeats. Tasks are stored by
`curator_exec.persistence`.
"""

from __future__ import annotations

import msgspec

FORMAT = 3


class Written(msgspec.Struct, tag="written"):
    """The first record of each write.

    Attributes:
        time: In seconds since the epoch.
        needs: The number of the last earlier write that must not be missing.
    """

    format: int
    time: float
    needs: int = 0


class Bound(msgspec.Struct, tag="pipeline"):
    """The pipeline that uses the checkpoint from here on. `identity` is JSON."""

    identity: str


class Finished(msgspec.Struct, tag="finished"):
    """Sources that have ended without a failure.

    Attributes:
        outputs: For each key: the tasks that it gave, each after the rest of its id. None if they were not kept.
        claims: The position of a key, a stage, and what that stage claimed for that source.
        counts: For each key: its stages' counts, as `_worker.stored_counts` packs them. Older formats had none.
    """

    phase: float
    keys: list[str]
    outputs: list[bytes | None]
    claims: list[tuple[int, str, bytes]]
    counts: list[bytes | None] = []


class Forgotten(msgspec.Struct, tag="forgotten"):
    """Sources that are finished no longer, each as its phase and its key."""

    sources: list[tuple[float, str]]


class Regrouped(msgspec.Struct, tag="regrouped"):
    """What a phase's barrier made of the sources that have this digest."""

    phase: float
    digest: str
    outputs: bytes
    counts: bytes | None = None


class Voided(msgspec.Struct, tag="voided"):
    """The work from this phase's barrier onwards is void. With `whole_phase`, so are the phase's sources."""

    phase: float
    whole_phase: bool


Record = Written | Bound | Finished | Forgotten | Regrouped | Voided
