"""A batch's token ids and loss masks as flat arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._documents.arrays import list_items, row_of_item
from curator_exec_stages._documents.batch import DocumentBatch


def numbers_in_lists(batch: DocumentBatch, field: str, limit: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The numbers in all rows' lists, which must be from 0 to below `limit`, and the length of each list."""
    numbers, lengths = list_items(batch.array(field), field, batch.locate, whole=True)
    if len(numbers) and not 0 <= int(numbers.min()) <= int(numbers.max()) < limit:
        at = int(((numbers < 0) | (numbers >= limit)).argmax())
        raise ValueError(
            f"{batch.locate(row_of_item(lengths, at))}: the field {field!r} holds {numbers[at]}: "
            f"use whole numbers that are below {limit:,} and not negative"
        )
    return numbers, lengths


def mask_in(batch: DocumentBatch, field: str, lengths: NDArray[Any]) -> bytes:
    """A byte for each token, or nothing if no row has a mask."""
    values, own = numbers_in_lists(batch, field, 2)
    for row in np.flatnonzero((own > 0) & (own != lengths)).tolist():
        raise ValueError(f"{batch.locate(row)}: {field!r} has {own[row]} values for {lengths[row]} tokens")
    mask = np.ones(lengths.sum() if len(values) else 0, np.uint8)
    if len(values):
        mask[np.repeat(own > 0, lengths)] = values
    return mask.tobytes()
