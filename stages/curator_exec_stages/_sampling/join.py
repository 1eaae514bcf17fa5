"""The stage that adds the fields of another table's matching rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs

from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.names import named_parts
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.rounds import Program, joined_if_small
from curator_exec_stages._base.exchange.stage import Advance, Emit, SetAside, Start, Step, Work
from curator_exec_stages._base.exchange.store import Store, size_of
from curator_exec_stages._base.fields import FieldError, require_present
from curator_exec_stages._base.keys import FIELDS, field_list, key_digests
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._documents.changed import base_and_changes
from curator_exec_stages._documents.paths import parse_path
from curator_exec_stages._documents.stores import ArrowRows
from curator_exec_stages._formats.reference import REFERENCE, Reference
from curator_exec_stages._formats.reference_steps import IndexReference, ListReference, StageWithReference

_KINDS = {str: "text", int: "numbers", float: "numbers"}


@attrs.frozen(kw_only=True, slots=False)
class Side(Part):
    """A batch of the input, or one of the other table, whose rows are in its `keys`.

    Attributes:
        kinds: For each field of the key: the kinds of value that it holds, each with a row that has only its place.
        added: The fields that its rows add.
    """

    kinds: tuple[dict[str, DocumentBatch], ...]
    added: tuple[str, ...] = ()


@attrs.define(slots=False)
class Join(StageWithReference):
    """Adds the fields of the matching rows of another table, which may be of any size. Rows stay in input order.

    A row that has several matches comes out once for each, in the other table's order. Keys are equal as JSON, and a
    null matches nothing. It is an error if a row lacks the key's field, or if one side's keys are all text and the
    other's all numbers, since nothing could match.

    Args:
        other: The other table: a path to JSONL, Parquet, CSV or WARC files, a list of paths, or a reader.
        on: The field that both sides share, or a list of fields.
        how: "left" keeps a row that has no match, with nulls in the added fields, and counts it as
            `rows_without_match`. "inner" drops it with the reason `no_match`. "anti" keeps only such rows, adds
            nothing, and drops the others with the reason `has_match`.
        prefix: Put before the name of every added field. Without it, a field that both sides have is an error.
        other_on: What the other table calls the fields of `on`, if that differs.
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `work_dir` or `other` is a URL.
    """

    other: Any
    on: str | Sequence[str]
    how: Literal["left", "inner", "anti"] = "left"
    prefix: str | None = attrs.field(default=None, kw_only=True)
    other_on: str | Sequence[str] | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        self._reference = Reference.of(self.other, self.storage_options, "other")

    def _problems(self) -> Iterator[str]:
        problems = checks.attribute_problems(
            self,
            other=REFERENCE,
            on=FIELDS,
            how=checks.one_of("left", "inner", "anti"),
            prefix=checks.optional(checks.TEXT),
            other_on=checks.optional(FIELDS),
        )
        if not problems and len(self._other_fields) != len(self._fields()):
            problems.append(f"other_on={self.other_on!r}: name as many fields as in on={self.on!r}")
        yield from problems
        yield from super()._problems()

    def _steps(self) -> Sequence[type[Step]]:
        return SetAside, ListReference, IndexReference, Start, Work, Advance, Emit

    def _fields(self) -> Sequence[str]:
        return field_list(self.on)

    @property
    def _other_fields(self) -> Sequence[str]:
        return field_list(self.other_on or self.on)

    def _outputs(self) -> Sequence[str] | None:
        return () if self.how == "anti" else None

    def _params(self) -> Mapping[str, Any]:
        other = self._reference and self._reference.params()
        return {"other": other, "on": self._fields(), "other_on": self._other_fields, "how": self.how}

    def _emit_params(self) -> Mapping[str, Any]:
        return {"prefix": self.prefix}

    def _index(self, store: Store, batch: DocumentBatch) -> Part:
        from curator_exec_stages._base.exchange.removal import hashed_entries, store_entries

        digests, kinds = _keys(batch, self._fields())
        keys = store_entries(store, hashed_entries(digests))
        rows, weight = store.save_rows(batch), sum(map(size_of, keys))
        return Side(rows=rows, size=len(batch), weight=weight, keys=keys, kinds=kinds)

    def _index_reference(self, store: Store, batch: DocumentBatch) -> Part:
        from curator_exec_stages._sampling.keyed_rows import store_keyed_rows

        digests, kinds = _keys(batch, self._other_fields)
        added = () if self.how == "anti" else _fields_beside(batch, self._other_fields)
        keys, weight = store_keyed_rows(store, batch if added else _places_only(batch), digests)
        return Side(rows="", size=len(batch), weight=weight, keys=keys, kinds=kinds, added=added)

    def _program(self, parts: Sequence[Side]) -> Program[list[Any]]:
        from curator_exec_stages._sampling.joining import match

        ours, others = [part for part in parts if part.rows], [part for part in parts if not part.rows]
        for at, field in enumerate(self._fields()):
            here, there = (
                {k: row for p in reversed(side) for k, row in p.kinds[at].items()} for side in (ours, others)
            )
            if len(here) == len(there) == 1 and {*here, *there} == set(_KINDS.values()):
                (kind, row), (other_kind, other_row) = *here.items(), *there.items()
                raise FieldError(
                    f"{row.locate(0)}: the field {field!r} holds {kind}, but the other table's key holds "
                    f"{other_kind} ({other_row.locate(0)}), so no row could match. "
                    "Convert the input's field first, as with MapRows"
                )
        added = tuple(dict.fromkeys(field for part in others for field in part.added))
        size = sum(part.weight for part in parts)
        return joined_if_small(size, len(parts), match, ours, others, added, self.how == "anti")

    def _emit(self, store: Store, task: Any) -> DocumentBatch | Iterator[DocumentBatch] | None:
        from curator_exec_stages._sampling.joining import with_matches, without_matches

        batch: DocumentBatch = store.load(task.rows)
        if self.how == "anti":
            return without_matches(store, task, batch)
        names = {field: f"{self.prefix or ''}{field}" for field in task.added}
        for at, row in enumerate(batch._store.view(tuple(names.values())) if names else ()):
            for name in (name for name in names.values() if name in row):
                advice = "Choose another prefix" if self.prefix else 'Pass a prefix, such as prefix="other_"'
                raise FieldError(
                    f"{batch.locate(at)}: the row has the field {name!r}, which the join adds too. {advice}"
                )
        return named_parts(
            batch.name, with_matches(store, task, batch, names, keep_unmatched=self.how == "left")
        )


def _keys(
    batch: DocumentBatch, fields: Sequence[str]
) -> tuple[list[bytes | None], tuple[dict[str, DocumentBatch], ...]]:
    """The digest of each row's key, or None if a part of it is null; and the value of `Side.kinds`."""
    require_present(batch, fields)
    digests, kinds = key_digests(batch, fields), []
    for field in fields:
        types = list(map(type, batch.column(field)))
        digests = [
            None if kind is type(None) else digest for digest, kind in zip(digests, types, strict=True)
        ]
        found = (kind for kind in dict.fromkeys(types) if kind is not type(None))
        kinds.append({_KINDS.get(kind, ""): _places_only(batch.take([types.index(kind)])) for kind in found})
    return digests, tuple(kinds)


def _places_only(batch: DocumentBatch) -> DocumentBatch:
    return batch.select([])


def _fields_beside(batch: DocumentBatch, key: Sequence[str]) -> tuple[str, ...]:
    """The top-level fields of `batch`, less those that hold nothing but the key."""
    base, changes = base_and_changes(batch._store)
    stored = base.table.schema.names if isinstance(base, ArrowRows) else itertools.chain(*base.exact_dicts())
    roots = {root for field in key for root in parse_path(field).roots}
    only_key = batch.select(key) if roots - set(key) else None
    return tuple(
        field
        for field in dict.fromkeys([*stored, *changes])
        if field not in key
        and not (only_key and field in roots and only_key.column(field) == batch.column(field))
    )
