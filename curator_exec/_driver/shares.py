"""Which sources a shard takes, and how it shows that all shards divided the same ones."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from curator_exec._model.errors import SpecError
from curator_exec._model.routes import Source
from curator_exec._model.shard import Shard
from curator_exec._spec.spec import PipelineSpec


def check_divisible(spec: PipelineSpec, inputs: Iterable[object] | None, shard: Shard) -> None:
    """Refuse a run whose shards would together give other results than one whole run."""
    given = f"shard={shard.number}/{shard.total}"
    if barrier := next((phase.barrier for phase in spec.phases if phase.barrier), None):
        raise SpecError(
            f"{given}: stage {spec.name_as_written(barrier.name)!r} has a barrier, so it needs all the sources in "
            "one run. Run the stages before it in shards, and the rest as a pipeline that reads their output"
        )
    if isinstance(inputs, set | frozenset):
        raise SpecError(f"{given}: inputs is a set, whose order differs between runs: use sorted(inputs)")


class Shares:
    """Every shard meets all the sources, so it can keep a digest of each shard's share.

    Attributes:
        are_compared: Whether a writer needs the digests. Otherwise, sources need no identity.
    """

    def __init__(self, shard: Shard, *, are_compared: bool) -> None:
        self._shard, self.are_compared = shard, are_compared
        self._sums: dict[int, int] = {}  # Sums, since the sources of several branches come in any order.

    def meet(self, source: Source, identity: str | None) -> bool:
        """Note a source, and say whether it is in this run's share."""
        if self.are_compared:
            number = self._shard.number_for(source)
            digest = hashlib.blake2b(str(identity).encode(), digest_size=16).digest()
            self._sums[number] = self._sums.get(number, 0) + int.from_bytes(digest)
        return self._shard.takes(source)

    def digests(self) -> tuple[str, ...]:
        """The value of `RunInfo.shares`."""
        numbers = range(self._shard.total if self.are_compared else 0)
        return tuple(f"{self._sums[number]:x}" if number in self._sums else "" for number in numbers)
