"""The store for the rows that a function made of other rows. What it left alone keeps its exact value and type."""

from __future__ import annotations

from typing import Any

from curator_exec_stages._documents.changed import arrays_in, as_list, base_and_changes, with_changes
from curator_exec_stages._documents.mixed import MixedRows
from curator_exec_stages._documents.samples import SampleRows
from curator_exec_stages._documents.stores import ArrowRows, DictRows, Store
from curator_exec_stages._documents.values import exact_floats, holds_float, same, with_exact_floats

Row = dict[str, Any]


def mapped(sources: Store, rows: list[Row]) -> Store:
    """A store of `rows`, which nobody else may hold. Each was made of the row at its position in `sources`."""
    if not rows:
        return sources
    kept = {
        field: array
        for field, array in arrays_in(sources).items()
        if same([row.get(field, ...) for row in rows], as_list(array))
    }
    if kept:  # A null holds the place of each.
        rows = [row | dict.fromkeys(kept) for row in rows]
    return with_changes(_remade(sources, rows), kept)


def _remade(sources: Store, rows: list[Row]) -> Store:
    base, _ = base_and_changes(sources)
    if isinstance(base, MixedRows):
        by_part: list[dict[int, Row]] = [{} for _ in base.parts]
        for (part, at), row in zip(base.order, rows, strict=True):
            by_part[part][at] = row
        parts = zip(base.parts, by_part, strict=True)
        return MixedRows(
            [mapped(part, [own[at] for at in range(len(own))]) for part, own in parts], base.order
        )
    if isinstance(base, SampleRows):
        return SampleRows(DictRows(_remade(base.values, rows).exact_dicts()), base.originals)
    if isinstance(base, ArrowRows) and (fields := _columns(rows)):
        return _as_table(base, rows, fields)
    rows, chosen = list(rows), [at for at, row in enumerate(rows) if holds_float(row)]
    for at, old in zip(chosen, sources.take(chosen).exact_dicts(), strict=True):
        if known := exact_floats(old, {}):
            rows[at] = with_exact_floats(rows[at], old, known)
    return DictRows(rows)


def _columns(rows: list[Row]) -> list[str]:
    """The fields of `rows`, or none if they cannot be the columns of a table."""
    from curator_exec_stages._documents.arrow import column_names

    try:
        return column_names(rows, str)
    except ValueError:
        return []


def _as_table(sources: ArrowRows, rows: list[Row], fields: list[str]) -> Store:
    """Columns keep their Arrow types where these hold the new values. The others stay Python values."""
    from curator_exec_stages._documents.arrow_edits import remade_table

    table, others = remade_table(sources.table, {field: [row.get(field) for row in rows] for field in fields})
    whole = with_changes(ArrowRows(table), others)
    shapes: dict[frozenset[str], list[int]] = {}
    for at, row in enumerate(rows):
        shapes.setdefault(frozenset(row), []).append(at)
    if len(shapes) == 1:
        return whole
    # A table has every field in every row, so rows with other fields go into other tables.
    parts = [whole.take(chosen).select(list(rows[chosen[0]]), ()) for chosen in shapes.values()]
    order = {at: (part, row) for part, chosen in enumerate(shapes.values()) for row, at in enumerate(chosen)}
    return MixedRows(parts, [order[at] for at in range(len(rows))])
