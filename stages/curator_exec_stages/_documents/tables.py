"""A store's rows as an Arrow table or a pandas frame."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from curator_exec_stages._documents.changed import arrays_in, base_and_changes, with_changes
from curator_exec_stages._documents.mixed import MixedRows
from curator_exec_stages._documents.stores import ArrowRows, JsonRows, Store


def to_arrow(store: Store, locate: Callable[[int], str]) -> Any:
    """As `DocumentBatch.to_arrow`."""
    from curator_exec_stages._documents import arrow, arrow_edits

    base, changes = base_and_changes(store)
    table = base.table if isinstance(base, ArrowRows) else None
    if isinstance(base, JsonRows):
        table = base.table
    elif isinstance(base, MixedRows) and all(map(_has_types, base.parts)):
        with contextlib.suppress(ValueError):  # The field at fault may be one that has been replaced.
            table = arrow.interleaved([to_arrow(*located) for located in base.locators(locate)], base.order)
    if table is None:
        changes = arrays_in(store)
        others = with_changes(store, {field: [None] * len(store) for field in changes})
        table = arrow.table_of(others.exact_dicts(), locate)
    return arrow_edits.with_columns(table, changes, locate) if changes else table


def to_array(store: Store, field: str, locate: Callable[[int], str]) -> Any:
    """As `DocumentBatch.array`, for a top-level field."""
    from curator_exec_stages._documents import arrow

    column = base_and_changes(store)[1].get(field)
    if column is None and len(store):
        column = to_arrow(store.select([field], [field]), locate)[field]
    return arrow.unchunked(column) if hasattr(column, "type") else arrow.to_array(column or [], field, locate)


def to_pandas(store: Store, locate: Callable[[int], str]) -> Any:
    """As `DocumentBatch.to_pandas`."""
    import pandas as pd

    from curator_exec_stages._documents.arrow import check_width, holds_json

    tables = _arrow_tables(store)
    if tables is not None and not any(holds_json(kind) for table in tables for kind in table.schema.types):
        with contextlib.suppress(ValueError):  # A column of mixed kinds.
            return to_arrow(store, locate).to_pandas(integer_object_nulls=True)
    rows = store.dicts()
    check_width(rows, "the batch")
    columns = {}
    for field in dict.fromkeys(itertools.chain.from_iterable(rows)):
        values = [row.get(field) for row in rows]
        kinds = set(map(type, values))
        columns[field] = pd.Series(values, dtype=object if int in kinds and len(kinds) > 1 else None)
    return pd.DataFrame(columns, index=range(len(rows)))


def _has_types(store: Store) -> bool:
    """Whether some of the rows' values have Arrow types, which going through Python would lose."""
    base, _ = base_and_changes(store)
    if isinstance(base, MixedRows) and all(map(_has_types, base.parts)):
        return True
    return isinstance(base, ArrowRows) or bool(arrays_in(store))


def _arrow_tables(store: Store) -> list[Any] | None:
    """The tables that hold the rows, or None if some rows are in another form."""
    base, _ = base_and_changes(store)
    if not isinstance(base, MixedRows):
        return [base.table] if isinstance(base, ArrowRows) else None
    found = list(map(_arrow_tables, base.parts))
    return None if None in found else [table for tables in found for table in tables or ()]
