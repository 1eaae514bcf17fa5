"""The reducer of `LimitPerKey`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from curator_exec_stages._base.exchange.runs import Table
from curator_exec_stages._base.exchange.sorting import ranked


def beyond_first(pieces: Iterable[Table], limit: int) -> Iterator[dict[str, Any]]:
    """The rows that come after the first `limit` of their key. The first has the rank 1."""
    for table, before, _ in ranked(pieces, "low"):
        over = before >= limit
        yield {"row": table.fields["row"][over], "rank": before[over] + 1}
