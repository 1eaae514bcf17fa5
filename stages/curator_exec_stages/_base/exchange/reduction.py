"""What a `ReducingStage` tells its jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple


class Reduction(NamedTuple):
    """What is done with each range of keys.

    Attributes:
        reducer: Gets the pieces that `sorting.read_sorted` gives, and then `arguments`. A key's records may go on in
            the next piece, which `sorting.ranked` takes care of. It yields answers as columns by name, of which "row"
            is the number of the row that each is for. Checkpoints store it, so list it in `_stored_names`.
        order: The fields by which the records of one key are sorted, before their rows' input order.
    """

    reducer: Callable[..., Iterable[Mapping[str, Any]]]
    arguments: tuple[Any, ...] = ()
    order: tuple[str, ...] = ()
