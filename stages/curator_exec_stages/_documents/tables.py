"""A store's rows as an Arrow table or a pandas frame."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from curator_exec_stages._documents.changed import base_and_changes
from curator_exec_stages._documents.mixed import MixedRows
from curator_exec_stages._documents.stores import ArrowRows, Store


def to_arrow(store: Store, locate: Callable[[int], str]) -> Any:
    """As `DocumentBatch.to_arrow`."""
    from curator_exec_stages._documents import arrow, arrow_edits

    base, changes = base_and_changes(store)
    table = base.table if isinstance(base, ArrowRows) else None
    if isinstance(base, MixedRows) and _arrow_tables(base) is not None:
        table = arrow.interleaved([to_arrow(*located) for located in base.locators(locate)], base.order)
    if table is None:
        return arrow.table_of(store.exact_dicts(), locate)
    return arrow_edits.with_columns(table, changes, locate) if changes else table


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


def _arrow_tables(store: Store) -> list[Any] | None:
    """The tables that hold the rows, or None if some rows are in another form."""
    base, _ = base_and_changes(store)
    if not isinstance(base, MixedRows):
        return [base.table] if isinstance(base, ArrowRows) else None
    found = list(map(_arrow_tables, base.parts))
    return None if None in found else [table for tables in found for table in tables or ()]
