"""The stage that calls a function on each group of rows."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from curator_exec import count
from curator_exec.toolkit import checks, is_async
from curator_exec_stages._base.exchange.names import named_parts
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.rounds import Program, joined_if_small
from curator_exec_stages._base.exchange.stage import GlobalStage
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._base.fields import require_present, require_values
from curator_exec_stages._base.keys import FIELDS, field_list, key_digests
from curator_exec_stages._base.options import function_named
from curator_exec_stages._documents.batch import DocumentBatch, with_rows
from curator_exec_stages._documents.values import copied

Row = dict[str, Any]

_FUNCTION = checks.Rule(lambda v: callable(v) and not is_async(v), "a function that is not async")


@attrs.define(slots=False)
class GroupBy(GlobalStage):
    """Calls a function on all the rows of each value of `field`. Groups come out in the order of their first rows.

    The rows of a group that gives nothing are dropped with the reason `no_output`. Otherwise each result stands for
    the row that it has most in common with, whose file, line and exact values it keeps, and the group's other rows
    are dropped with the reason `merged`. If only `fn` has changed, a resumed run does not group the rows again.
    Groups are shared among workers by where their first rows are, so a few large groups may all go to one worker.

    Args:
        field: A field or a list of fields. Their values may be of any JSON type. A row without a value is an error.
        fn: Takes a group as a list of dicts, in input order. It returns a row, a list of rows or None, or yields
            rows. It may be given by name, as in "module:function".
        max_group_megabytes: A group must fit in one worker's memory, where it takes a few times its size. A group
            that is larger than this is refused by its value, before `fn` is first called.
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `work_dir` is a URL.
    """

    field: str | Sequence[str]
    fn: Callable[[list[Row]], Any] | str
    max_group_megabytes: float = attrs.field(default=256, kw_only=True)

    def __attrs_post_init__(self) -> None:
        self.fn = function_named(f"stage {self._label!r}", "fn", self.fn)
        super().__attrs_post_init__()

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(
            self, field=FIELDS, fn=_FUNCTION, max_group_megabytes=checks.POSITIVE
        )
        yield from super()._problems()

    def _fields(self) -> Sequence[str]:
        return field_list(self.field)

    def _outputs(self) -> None:
        return None

    def _params(self) -> Mapping[str, Any]:
        return {"field": self._fields()}

    def _emit_params(self) -> Mapping[str, Any]:
        return {"fn": self.fn}

    def _index(self, store: Store, batch: DocumentBatch) -> Part:
        from curator_exec_stages._sampling.keyed_rows import store_keyed_rows

        require_present(batch, self._fields())
        digests = key_digests(batch, self.field, blank=(None,))
        require_values(batch, self._fields()[0], digests, "Give such rows a value, or drop them first")
        keys, weight = store_keyed_rows(store, batch, digests)
        return Part(rows=keys[0] if keys else "", size=len(batch), weight=weight, keys=keys)

    def _program(self, parts: Sequence[Part]) -> Program[list[Any]]:
        from curator_exec_stages._sampling.grouping import group

        weight = sum(part.weight for part in parts)
        found = yield from joined_if_small(weight, len(parts), group, parts, self._fields())
        return self._checked(*found)

    def _checked(self, tasks: list[Any], largest: Any) -> list[Any]:
        if largest and largest.weight > self.max_group_megabytes * 1e6:
            raise ValueError(
                f"the group of {largest.value}, which starts at {largest.place}, has {largest.rows:,} rows and takes "
                f"{largest.weight / 1e6:,.4g} MB, which is more than max_group_megabytes={self.max_group_megabytes:g}. "
                "Put LimitPerKey first, group by more fields, or raise that limit if a worker has the memory"
            )
        return tasks

    def _emit(self, store: Store, task: Any) -> DocumentBatch | Iterator[DocumentBatch] | None:
        from curator_exec_stages._sampling.grouping import whole_groups

        batches = itertools.starmap(self._reduced, whole_groups(store, task.share))
        return named_parts(task.name, filter(len, batches))

    def _reduced(self, batch: DocumentBatch, starts: Sequence[int]) -> DocumentBatch:
        rows, results, sources = batch.to_pylist(), [], []
        reasons: list[str | None] = ["no_output"] * len(rows)
        for start, stop in itertools.pairwise([*starts, len(rows)]):
            group = _Group(rows[start:stop])
            try:
                found = [(group.source_of(row), copied(dict(row))) for row in self._call(rows[start:stop])]
            except Exception as error:
                where = f"in the group that starts at {batch.locate(start)}"
                raise RuntimeError(f"{where}: {type(error).__name__}: {error}") from error
            if found:
                reasons[start:stop] = ["merged"] * (stop - start)
            for at, row in found:
                reasons[start + at] = None
                sources.append(start + at)
                results.append(row)
        count("groups", len(starts))
        batch.drop_rows(reasons)
        return with_rows(batch.take(sources), results)

    def _call(self, rows: list[Row]) -> Iterator[Mapping[str, Any]]:
        assert callable(self.fn)
        result = self.fn(rows)
        for row in result if isinstance(result, Iterator | list | tuple) else [result]:
            if isinstance(row, Mapping):
                yield row
            elif row is not None:
                raise TypeError(
                    f"the function gave a {type(row).__name__}: return a dict, return None to drop the group, "
                    "or yield several dicts"
                )


class _Group:
    """Tells which of a group's rows a result was made of, by the very objects that they share."""

    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows
        self._positions = {id(row): at for at, row in enumerate(rows)}
        self._owners: dict[int, int | None] = {}

    def source_of(self, result: Mapping[str, Any]) -> int:
        if id(result) in self._positions:
            return self._positions[id(result)]
        for at, row in () if self._owners else enumerate(self._rows):
            for value in row.values():
                self._owners[id(value)] = at if self._owners.get(id(value), at) == at else None
        owners = (self._owners.get(id(value)) for value in result.values())
        votes = Counter(owner for owner in owners if owner is not None)
        return max(votes, key=votes.__getitem__, default=0)
