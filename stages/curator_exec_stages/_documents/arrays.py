"""Converts between NumPy and Arrow arrays, without copies or Python numbers.

`pyarrow.array` and `to_numpy` would do some of this, but they import pandas, which takes longer than a batch does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray


def from_numpy(numbers: NDArray[Any]) -> Any:
    """A one-dimensional array of numbers as an Arrow array."""
    data = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, data])


def to_numpy(array: Any) -> NDArray[Any]:
    """An Arrow array of numbers, without nulls, as a NumPy array that must not be changed."""
    return np.from_dlpack(array)


def list_array(items: NDArray[Any], lengths: ArrayLike, present: ArrayLike | None = None) -> Any:
    """A column of lists, cut from `items` by `lengths`. A row that is not `present` is null, and has the length 0."""
    is_large = len(items) >= 1 << 31
    starts = np.append(0, np.cumsum(lengths)).astype(np.int64 if is_large else np.int32)
    valid = (
        None if present is None else pa.py_buffer(np.packbits(np.asarray(present, bool), bitorder="little"))
    )
    values = from_numpy(items)
    kind = pa.large_list(values.type) if is_large else pa.list_(values.type)
    return pa.Array.from_buffers(kind, len(starts) - 1, [valid, pa.py_buffer(starts)], children=[values])


def list_items(
    array: Any, field: str, locate: Callable[[int], str], *, whole: bool = False
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The numbers in a column of lists, end to end, and the length of each list. A null has the length 0.

    Anything but lists of numbers, or of `whole` numbers, raises a ValueError that names the row.
    """
    if array.null_count == len(array):
        return np.empty(0, np.int64), np.zeros(len(array), np.int64)
    if not hasattr(array, "value_parent_indices"):
        row = array.is_valid().to_pylist().index(True)
    else:
        items, lengths = array.flatten(), _lengths(array)
        if not len(items):
            return np.empty(0, np.int64), lengths
        fits = pa.types.is_integer(items.type) or (pa.types.is_floating(items.type) and not whole)
        if fits and not items.null_count:
            return to_numpy(items), lengths
        values = enumerate(items.to_pylist())
        first = next((at for at, value in values if not _is_number(value, whole)), 0)
        row = row_of_item(lengths, first)
    raise ValueError(f"{locate(row)}: the field {field!r} must hold a list of {'whole ' * whole}numbers")


def row_of_item(lengths: NDArray[np.int64], item: int) -> int:
    """The list that holds the item at this position among all items."""
    return int(np.searchsorted(np.cumsum(lengths), item, "right"))


def _lengths(lists: Any) -> NDArray[np.int64]:
    found = lists.value_lengths()
    lengths = np.zeros(len(lists), np.int64)
    lengths[to_numpy(found.is_valid().cast(pa.uint8())).view(bool)] = to_numpy(found.drop_null())
    return lengths


def _is_number(value: object, whole: bool) -> bool:
    return type(value) is int or (type(value) is float and (value.is_integer() or not whole))
