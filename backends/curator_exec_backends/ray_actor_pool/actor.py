"""The pool's actor."""

from __future__ import annotations

from collections.abc import Iterator

from curator_exec.backend import Payload, Result, Work
from curator_exec_backends._ray import resident


class CuratorWorker:
    """Stored payloads arrive as top-level arguments, so Ray brings them straight from node to node."""

    def process(self, work: Work, *stored: Payload) -> Iterator[Result | Payload]:
        """The result, then each payload. The driver owns these objects, so they outlive this actor."""
        result, to_store = resident.process(work, stored)
        yield result
        for payload in to_store:  # noqa: UP028 (Ray calls `send`, which a list's iterator lacks)
            yield payload
